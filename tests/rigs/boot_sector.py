"""A guest of 512 bytes, for a QEMU that is itself emulated.

Linux takes over ten minutes to boot there. This one writes numbered sectors
through the BIOS, and prints a dot on the console after each.
"""

import pathlib
import tempfile

from tests.rigs import kernel_package

#: The sector that is written first.
FIRST = 200_000
_SOURCE = f"""
    .code16
    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %es
    cld
next:
    mov packet + 8, %ax
    mov $0x8000, %di
    mov $256, %cx
    rep stosw
    mov $0x4300, %ax
    mov $0x80, %dl
    mov $packet, %si
    int $0x13
    mov $'.', %al
    jnc say
    mov $'!', %al
say:
    mov $0x3f8, %dx
    out %al, %dx
    incl packet + 8
    sti
    .rept 4
    hlt
    .endr
    jmp next
packet:
    .word 16, 1, 0x8000, 0
    .quad {FIRST}
    # Nova refuses an image whose partition table is empty.
    .org 446
    .long 0x80, 0x83, 1, 2047
    .org 510
    .word 0xaa55
"""


def image():
    with tempfile.TemporaryDirectory() as scratch:
        run = kernel_package.run
        run('as', '--32', '-o', 'guest.o', input=_SOURCE, cwd=scratch)
        link = ('-melf_i386', '-Ttext=0x7c00', '-e0x7c00', '--oformat=binary')
        run('ld', *link, '-o', 'guest', 'guest.o', cwd=scratch)
        return pathlib.Path(scratch, 'guest').read_bytes()


def written(console):
    """Return how many writes have ended. None may have failed."""
    assert '!' not in console, 'A write has failed'
    return console.count('.')


def contents(count):
    """Return what the sectors from ``FIRST`` on hold after so many writes."""
    return b''.join(
        (sector % 65536).to_bytes(2, 'little') * 256
        for sector in range(FIRST, FIRST + count)
    )
