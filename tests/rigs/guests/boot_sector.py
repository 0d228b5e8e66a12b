"""A guest of 512 bytes, which boots at once, even in an emulated QEMU.

It writes numbered sectors through the BIOS, and prints a dot on the console
after each. A later boot first reads them again, with an ``o`` for each, and
continues at the first one that does not have its number.
"""

import pathlib
import tempfile

from tests.rigs.kernel import kernel_package

#: The sector that is written first.
FIRST = 200_000
_SOURCE = f"""
    .code16
    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %es
    cld
    mov $'^', %al
    call say
old:
    mov $0x4200, %ax
    call bios
    mov $0x8000, %di
    mov packet + 8, %ax
    mov $256, %cx
    repe scasw
    jne new
    mov $'o', %al
    call say
    incl packet + 8
    jmp old
new:
    mov packet + 8, %ax
    mov $0x8000, %di
    mov $256, %cx
    rep stosw
    mov $0x4300, %ax
    call bios
    mov $'.', %al
    call say
    incl packet + 8
    sti
    .rept PAUSES
    hlt
    .endr
    jmp new
bios:
    mov $0x80, %dl
    mov $packet, %si
    int $0x13
    jc failed
    ret
failed:
    mov $'!', %al
say:
    mov %al, %bl
    mov $0x3fd, %dx
busy:
    in %dx, %al
    test $0x20, %al
    jz busy
    mov %bl, %al
    mov $0x3f8, %dx
    out %al, %dx
    ret
packet:
    .word 16, 1, 0x8000, 0
    .quad {FIRST}
"""
_END = """
    # Nova refuses an image whose partition table is empty.
    .org 446
    .long 0x80, 0x83, 1, 2047
    .org 510
    .word 0xaa55
"""


def image(pauses=4):
    """:param pauses: ticks of the timer, 18 to a second, after each write."""
    return assemble(f'.set PAUSES, {pauses}\n{_SOURCE}')


def assemble(source):
    """Return the boot sector that has this code."""
    with tempfile.TemporaryDirectory() as scratch:
        run = kernel_package.run
        run('as', '--32', '-o', 'guest.o', input=source + _END, cwd=scratch)
        link = ('-melf_i386', '-Ttext=0x7c00', '-e0x7c00', '--oformat=binary')
        run('ld', *link, '-o', 'guest', 'guest.o', cwd=scratch)
        return pathlib.Path(scratch, 'guest').read_bytes()


def found(console):
    """Return how many sectors of earlier boots the last boot has found."""
    return console.rpartition('^')[2].count('o')


def written(console):
    """Return how many sectors have their numbers. No request may fail."""
    assert '!' not in console, 'A read or a write has failed'
    return found(console) + console.rpartition('^')[2].count('.')


def contents(count):
    """Return what the sectors from ``FIRST`` on hold after so many writes."""
    return b''.join(
        (sector % 65536).to_bytes(2, 'little') * 256
        for sector in range(FIRST, FIRST + count)
    )
