"""A Linux guest that reports each new size of its disks."""

import json
import pathlib
import re
import subprocess
import sys

from nova_serials.servers import disk_lists
from tests.groupguests import rig
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.guests import tiny_guest

# Each time that a disk has another size, it writes and reads back the last
# sector.
WATCH = """#!/bin/sh
(while :; do
  for disk in /sys/block/[sv]d?; do
    name=${disk##*/}; read -r size <$disk/size
    [ -e /run/$name.$size ] && continue
    : >/run/$name.$size
    last="dd bs=512 count=1 conv=sync,notrunc,fsync of=/dev/$name"
    echo "end$size" | $last seek=$((size - 1)) 2>/dev/null
    echo 3 >/proc/sys/vm/drop_caches
    end=$(dd if=/dev/$name bs=512 skip=$((size - 1)) count=1 2>/dev/null |
      tr -d '\\0')
    [ "$end" = "end$size" ] && echo "SEES $name $((size / 2048)) MiB"
  done
  sleep 0.2
done) &
"""


class Server(rig.Server):
    def __init__(self, host, flavor, **properties):
        image = host.upload(
            tiny_guest.image().read_bytes(),
            img_config_drive='mandatory',
            **properties,
        )
        super().__init__(host, host.boot(image, flavor, WATCH).id)
        self._host = host
        self.disks = self.boots()

    def boots(self):
        report = tiny_guest.wait_for_report(self.console, self._boot_ids)
        self._boot_ids.add(report.boot_id)
        return report.disks

    def boots_with(self, *mib):
        """Its disks have these sizes, and the data and serials of before."""
        assert [(d.size, d.serial, d.marker) for d in self.boots()] == [
            (size * MIB, disk.serial, disk.marker)
            for size, disk in zip(mib, self.disks, strict=True)
        ]

    def sees(self, name, mib):
        def said():
            this_boot = self.console().rpartition('TINY-GUEST-END')[2]
            return re.findall(rf'SEES {name} (\d+) MiB', this_boot)[-1:]

        rig.wait_for(f'{mib} MiB on {name}', lambda: said() == [str(mib)])

    def volume(self, disk):
        home = self._host.directory / 'instances' / self.id
        return disk_lists.load(str(home))[disk].name

    def run(self, *argv):
        program = pathlib.Path(sys.executable).with_name('nova-serials')
        argv = [program, *self._host.arguments(*argv)]
        return subprocess.run(argv, capture_output=True, text=True)

    def extend(self, disk, mib, *options):
        argv = ('volume', 'extend', self.volume(disk), f'--size={mib}M')
        done = self.run(*argv, '--format=json', *options)
        assert (done.returncode, done.stderr) == (0, '')
        assert json.loads(done.stdout)['size'] == mib * MIB


def flavor(host, group, kind, role='swap', **sizes):
    specs = {'disk_group:encrypted': str(kind == 'encrypted')}
    return host.flavor(specs | {f'disk_group:{role}': group}, **sizes)
