"""The tiny guest, which loads its second disk on command: ``load.c``."""

import os
import re
import select
import tty

from tests.groupguests import rig
from tests.rigs.guests import churn

_SCRIPT = """#!/bin/sh
mount -r -t vfat /dev/vda /mnt
/mnt/load /dev/vdb </dev/console
"""


class Guest:
    """It is spoken to through its serial console, until ``close``."""

    def __init__(self, host, flavor):
        self.server = host.boot(
            host.upload(churn.image('load')), flavor, _SCRIPT
        )
        path = host.daemon.virsh('ttyconsole', self.server.id).strip()
        self._console = os.open(path, os.O_RDWR | os.O_NOCTTY)
        tty.setraw(self._console)

    def close(self):
        os.close(self._console)

    def wait_for_boot(self):
        rig.wait_for('the boot', lambda: 'LOAD END' in self.server.console())
        while select.select([self._console], [], [], 0.2)[0]:
            os.read(self._console, 1 << 16)

    def tell(self, *words):
        os.write(self._console, f'{" ".join(map(str, words))}\n'.encode())

    def answer(self):
        """Wait for it, and return the seconds that each write took."""
        text = ''
        while not (found := re.search('LOAD(.*) END', text)):
            assert select.select([self._console], [], [], 300)[0], text
            text += os.read(self._console, 1 << 16).decode()
        return [int(word) / 1e6 for word in found[1].split()]

    def ask(self, *words):
        self.tell(*words)
        return self.answer()
