"""A guest's writes: numbered blocks, each of which can be checked later.

Write number ``n`` goes to a block that depends only on ``n``, so the number of
acknowledged writes says what every block must hold.
"""

import hashlib
import mmap
import os
import threading
import time

BLOCK = 4096
# Coprime to any number of blocks used here, so that every block is visited.
_STRIDE = 257


def content(number):
    stamp = number.to_bytes(8, 'big')
    return (stamp + hashlib.sha256(stamp).digest()[:24]) * (BLOCK // 32)


def write_forever(device, acknowledge, first=0):
    """Call ``acknowledge(count)`` after each write, until it returns false."""
    descriptor = os.open(device, os.O_RDWR | os.O_DIRECT | os.O_DSYNC)
    try:
        blocks = os.lseek(descriptor, 0, os.SEEK_END) // BLOCK
        number = first
        with mmap.mmap(-1, BLOCK) as buffer:
            while number == first or acknowledge(number):
                buffer[:] = content(number)
                offset = number * _STRIDE % blocks * BLOCK
                assert os.pwrite(descriptor, buffer, offset) == BLOCK
                number += 1
    finally:
        os.close(descriptor)


def read(device, offset=0, size=None):
    descriptor = os.open(device, os.O_RDONLY | os.O_DIRECT)
    try:
        size = size or os.lseek(descriptor, 0, os.SEEK_END) - offset
        with mmap.mmap(-1, size) as buffer:
            assert os.preadv(descriptor, [buffer], offset) == size
            return bytes(buffer)
    finally:
        os.close(descriptor)


def lost(data, acknowledged):
    """Return the acknowledged writes that neither stand nor were replaced."""
    blocks = len(data) // BLOCK
    missing = []
    for number in range(max(0, acknowledged - blocks), acknowledged):
        offset = number * _STRIDE % blocks * BLOCK
        block = data[offset : offset + BLOCK]
        found = int.from_bytes(block[:8], 'big')
        later = found >= number and (found - number) % blocks == 0
        if not later or block != content(found):
            missing.append(number)
    return missing


class Writer:
    """Writes from a thread, for the length of a ``with`` block."""

    def __init__(self, device, first=0, pause=0.04):
        self.device = device
        self.acknowledged = first
        self._pause = pause
        self._error = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def _acknowledge(self, count):
        self.acknowledged = count
        return not self._stop.wait(self._pause)

    def _run(self):
        try:
            write_forever(self.device, self._acknowledge, self.acknowledged)
        except BaseException as error:
            self._error = error

    def advance(self, writes=5):
        """Wait for so many more acknowledged writes."""
        goal, deadline = self.acknowledged + writes, time.monotonic() + 60
        while self.acknowledged < goal:
            assert self._error is None, f'A write failed: {self._error}'
            assert time.monotonic() < deadline, 'Writes have stopped'
            time.sleep(0.05)

    def lost(self):
        count = self.acknowledged
        return lost(read(self.device), count)

    def __enter__(self):
        self._thread.start()
        self.advance()
        return self

    def __exit__(self, kind, *exc_info):
        self._stop.set()
        self._thread.join(30)
        if kind is None:
            assert self._error is None, f'A write failed: {self._error}'
            assert self.lost() == []
