"""A guest of 512 bytes that writes flat out, and checks every write.

Round after round, it fills its slots with the round's number. It first reads
each slot, which must have the number before. Its console is as that of
``boot_sector``: a dot for each write, and ``!`` for a wrong one.
"""

from tests.rigs.guests import boot_sector

#: The size that its disk needs.
MIB = 20
_SOURCE = """
    .code16
    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %es
    mov %ax, %bp
    cld
    mov $'^', %al
    call say
round:
    movw $2048, packet + 8
slot:
    mov $0x4200, %ax
    call bios
    call span
    repe scasw
    jne failed
    call span
    inc %ax
    rep stosw
    mov $0x4300, %ax
    call bios
    mov $'.', %al
    call say
    addw $128, packet + 8
    cmpw $34816, packet + 8
    jb slot
    inc %bp
    jmp round
span:
    mov %bp, %ax
    mov $0x8000, %di
    mov $8192, %cx
    ret
bios:
    mov $0x80, %dl
    mov $packet, %si
    int $0x13
    jc failed
    ret
failed:
    mov $'!', %al
    call say
    cli
    hlt
say:
    mov $0x3f8, %dx
    out %al, %dx
    ret
packet:
    .word 16, 32, 0x8000, 0
    .quad 0
"""
#: The writes of one round.
ROUND = 256


def image():
    return boot_sector.assemble(_SOURCE)
