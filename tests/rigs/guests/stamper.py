"""A guest of 512 bytes that stamps numbered blocks on all of its disks.

Once a second it writes the next number, with a random stamp, to each disk,
and then prints both. A later boot continues at the first number that any disk
lacks. So a lost write, a stale copy and a second running copy all show in the
same way: a number is acknowledged twice.

A key makes it read every block back and print it. It obeys the power button.
The BIOS shows a disk that is not for booting only if it is on IDE.
"""

import collections
import functools
import re
import struct

from tests.rigs.guests import boot_sector

#: The blocks lie within so many MiB of a disk's start.
SPAN_MIB = 34
_LINE = re.compile(rb'([bwrex])([0-9a-f]{4})([0-9a-f]{4})\r?\n')
_SOURCE = """
    .code16
    .set NUMBER, 0x8000
    .set STAMP, 0x8002
    .set MAGIC, 0x8004
    .set PM1_STATUS, 0x600
    .set BUTTON, 0x100
    xor %ax, %ax
    mov %ax, %ds
    mov $PM1_STATUS + 2, %dx
    mov $BUTTON, %ax
    out %ax, %dx
    xor %bp, %bp                # The next number.
scan:
    mov $check, %di
    call read_all
    cmpb $0, lacking
    jne 1f
    inc %bp
    jmp scan
1:  mov %bp, NUMBER
    mov $'b', %al
    call line
write:
    mov %bp, NUMBER
    rdtsc
    shr $4, %eax
    mov %ax, STAMP
    movl $0x706d7473, MAGIC
    mov $nothing, %di
    mov $0x43, %ch
    call on_all
    mov $0xa0, %al
    call flush
    mov $0xb0, %al
    call flush
    mov $'w', %al
    call line
    inc %bp
    mov $18, %cx                # The timer ticks 18 times a second.
rest:
    sti
    hlt
    mov $PM1_STATUS, %dx
    in %dx, %ax
    test $BUTTON, %ax
    jnz power_off
    loop rest
    mov $1, %ah
    int $0x16
    jz write
    xor %ax, %ax
    int $0x16
    mov %bp, %bx
    xor %bp, %bp
    mov $show, %di
1:  call read_all
    inc %bp
    cmp %bx, %bp
    jb 1b
    mov $'e', %al
    call line
    jmp write
power_off:
    mov $PM1_STATUS + 4, %dx
    mov $0x2000, %ax
    out %ax, %dx
1:  hlt
    jmp 1b

flush:                          # The BIOS never flushes. This is for IDE's
    mov $0x1f6, %dx             # drive %al; on virtio, QEMU does it unasked.
    out %al, %dx
    mov $0xf7, %dl
    mov $0xe7, %al
    out %al, %dx
1:  in %dx, %al
    test $0x80, %al
    jnz 1b
    ret

check:
    cmp %bp, NUMBER
    jne 1f
    cmpl $0x706d7473, MAGIC
    je nothing
1:  incb lacking
nothing:
    ret

read_all:
    mov $0x42, %ch
on_all:                         # Request %ch for block %bp; then call %di.
    imul $129, %bp, %ax
    movzwl %ax, %eax
    add $2048, %eax
    mov %eax, packet + 8
    xor %cl, %cl
1:  pusha
    mov %cl, %dl
    or $0x80, %dl
    mov %ch, %ah
    xor %al, %al
    mov $packet, %si
    int $0x13
    popa
    jc failed
    call *%di
    inc %cl
    cmp 0x475, %cl              # The BIOS's count of disks.
    jb 1b
    ret
failed:
    mov $'x', %al
    call line
    jmp power_off

show:
    mov $'r', %al
line:
    pusha
    call say
    mov NUMBER, %ebx
    rol $16, %ebx
    mov $8, %cx
1:  rol $4, %ebx
    mov %bl, %al
    and $15, %al
    add $'0', %al
    cmp $'9', %al
    jbe 2f
    add $39, %al
2:  call say
    loop 1b
    mov $10, %al
    call say
    popa
    ret
say:
    mov %al, %ah
    mov $0x3fd, %dx
1:  in %dx, %al
    test $0x20, %al
    jz 1b
    mov %ah, %al
    mov $0x3f8, %dx
    out %al, %dx
    ret
lacking:
    .byte 0
packet:
    .word 16, 1, NUMBER, 0
    .quad 0
"""


@functools.cache
def image():
    return boot_sector.assemble(_SOURCE)


def offset(number):
    return (2048 + 129 * number) * 512


def blocks(disk):
    """Return the number and stamp of each block in a disk's first bytes."""
    places = range(offset(0), len(disk) - 8, offset(1) - offset(0))
    found = (struct.unpack_from('<HH4s', disk, place) for place in places)
    return {
        (number, f'{stamp:04x}')
        for number, stamp, magic in found
        if magic == b'stmp'
    }


class Ledger:
    """What a guest has printed, on any number of consoles."""

    def __init__(self, consoles):
        """:param consoles: pairs of a place's name and the bytes."""
        self._consoles = len(consoles)
        self._lines = collections.defaultdict(list)
        for place, text in consoles:
            for kind, number, stamp in _LINE.findall(text):
                line = (int(number, 16), stamp.decode(), place)
                self._lines[kind.decode()].append(line)

    @property
    def writes(self):
        """The number, stamp and place of each acknowledged write."""
        return self._lines['w']

    @property
    def boots(self):
        return len(self._lines['b'])

    @property
    def failures(self):
        """The number, stamp and place of each request that has failed."""
        return self._lines['x']

    @property
    def readings(self):
        """How often the guest has read all of its blocks back."""
        return len(self._lines['e'])

    def check(self):
        """No request has failed, and no number was acknowledged twice."""
        assert not self.failures, f'A request failed: {self.failures}'
        first = {}
        for number, stamp, place in self.writes:
            assert number not in first, (
                f'Write {number} was acknowledged on {first[number]} and '
                f'again on {place}: a write was lost, or two copies ran'
            )
            first[number] = f'{place} ({stamp})'
        # A kill or a live migration can cut one line short.
        unseen = max(first, default=-1) + 1 - len(first)
        assert unseen <= self._consoles + self.boots, (
            f'The rig has missed {unseen} lines of the consoles'
        )

    def lost(self, earlier, disks):
        """Return the writes of an earlier ledger that were not read since."""
        found = collections.Counter(line[:2] for line in self._lines['r'])
        found.subtract(line[:2] for line in earlier._lines['r'])
        return [line for line in earlier.writes if found[line[:2]] != disks]
