"""The serial contract, checked against all that a server has shown so far."""

import uuid

TAGS = {
    'disk': 'root',
    'disk.eph0': 'data',
    'disk.eph1': 'logs',
    'disk.swap': 'swap',
}


class Contract:
    """:param tags: the tag of each tagged local disk, by name."""

    def __init__(self, server, tags=TAGS, volume_tags=()):
        self.server = server
        self.tags = dict(tags)
        # The tag of each tagged volume, by its serial.
        self.volume_tags = dict(volume_tags)
        self._serials = {}
        self._targets = {}
        self.check()

    def check(self, names=None):
        """:param names: the local disks that the guest must have now."""
        disks = self.server.disks
        local = {
            name: disk
            for name, disk in disks.items()
            if name.startswith('disk') and 'config' not in name
        }
        assert names is None or set(local) == set(names), sorted(local)

        for name, disk in local.items():
            assert disk.serial, f'{name} has no serial'
            assert disk.serial == str(uuid.UUID(disk.serial))
            first = self._serials.setdefault(name, disk.serial)
            assert disk.serial == first, f'the serial of {name} changed'
            if name.startswith('disk.eph'):
                first = self._targets.setdefault(name, disk.target)
                assert disk.target == first, f'{name} moved'
        for name, bdms in self.server.cloud.made_from[self.server.id].items():
            assert len(bdms) == 1, f'{name} was made from another mapping'

        serials = [disk.serial for disk in disks.values() if disk.serial]
        assert len({serial[:20] for serial in serials}) == len(serials)
        assert len({disk.target for disk in disks.values()}) == len(disks)

        expected = [
            (tag, local[name].serial)
            for name, tag in self.tags.items()
            if name in local
        ] + [
            (tag, serial)
            for serial, tag in self.volume_tags.items()
            if serial in serials
        ]
        assert self.server.tagged == sorted(expected), self.server.tagged
