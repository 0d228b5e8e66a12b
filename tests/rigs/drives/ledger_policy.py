"""A third party's policy, which knows only the names in docs/api.rst.

A drive's first MiB is a ledger in JSON. Its volumes are partitions that only
the kernel is told of.
"""

import contextlib
import json
import os
import pathlib
import shutil
import subprocess
import uuid

from nova_serials.groups import backend
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.host import sysfs

_MAGIC = b'ledger\n'
_LEDGER_SIZE = 4096
_MIB = 1 << 20
_SECTOR = 512


def install(site):
    """Put this module in a directory, as pip would install its package."""
    info = site / 'ledger_policy-1.0.dist-info'
    info.mkdir(parents=True)
    shutil.copy(__file__, site)
    (info / 'METADATA').write_text('Name: ledger-policy\nVersion: 1.0\n')
    (info / 'entry_points.txt').write_text(
        '[nova_serials.group_backends]\n'
        'ledger = ledger_policy:Ledger\n'
        'image = ledger_policy:Image\n'
    )


def _read(path):
    with open(path, 'rb') as file:
        data = file.read(_LEDGER_SIZE)
    if data.startswith(_MAGIC):
        return json.loads(data[len(_MAGIC) :].rstrip(b'\0'))
    return None


def _write(path, data):
    with open(path, 'r+b') as file:
        file.write(data.ljust(_LEDGER_SIZE, b'\0'))
        file.flush()
        os.fsync(file.fileno())


def _mibs(start, size):
    return set(range(start // _MIB, (start + size) // _MIB))


def _extents(drive, mibs):
    found = []
    for first in sorted(mib for mib in mibs if mib - 1 not in mibs):
        end = first
        while end in mibs:
            end += 1
        found.append(extents.Extent(drive, first * _MIB, (end - first) * _MIB))
    return tuple(found)


class Ledger(backend.Backend):
    pooled = False
    policy = 'LEDGER'

    def __init__(self):
        super().__init__()
        self._drives = {}

    def scan(self, disks, names):
        groups = {}
        for disk in disks:
            if ledger := _read(disk.path):
                self._drives[ledger['id']] = disk, ledger
                groups.setdefault(ledger['group'], []).append(ledger['id'])
        return [
            model.Group(
                name,
                self.policy,
                self.pooled,
                drives=tuple(map(self._drive, ids)),
                volumes=tuple(v for id_ in ids for v in self._volumes(id_)),
            )
            for name, ids in groups.items()
        ]

    def _drive(self, id_):
        disk, ledger = self._drives[id_]
        usable = _mibs(_MIB, disk.size - _MIB)
        free = usable.difference(
            *(_mibs(e['start'], e['size']) for e in ledger['volumes'].values())
        )
        return model.Drive(
            id_,
            disk.path,
            size=len(usable) * _MIB,
            free=_extents(id_, free),
            clean=_extents(id_, set(ledger['clean'])),
        )

    def _volumes(self, id_):
        disk, ledger = self._drives[id_]
        for number, entry in ledger['volumes'].items():
            node = f'{disk.path}p{number}'
            yield model.Volume(
                name=entry['name'],
                group=ledger['group'],
                size=entry['size'],
                device=node if os.path.exists(node) else None,
                disks=(disk.path,),
                parts=(extents.Extent(id_, entry['start'], entry['size']),),
                state=entry['state'],
                exclusive=entry['exclusive'],
                id=number,
            )

    @contextlib.contextmanager
    def _changing(self, part):
        """Yield the ledger of a part's drive, and store it in one write."""
        disk, ledger = self._drives[part.drive]
        dirty = _mibs(part.start, part.size)
        ledger['clean'] = sorted(set(ledger['clean']) - dirty)
        yield ledger
        _write(disk.path, _MAGIC + json.dumps(ledger).encode())

    def claim(self, group, disk):
        ledger = {'id': str(uuid.uuid4()), 'group': group.name.lower()}
        ledger |= {'volumes': {}, 'clean': []}
        _write(disk.path, _MAGIC + json.dumps(ledger).encode())

    def repair(self, group):
        """Each change is one write, so a kill leaves nothing to repair."""

    def release(self, group, drive):
        _write(drive.disk, b'')

    def add(self, group, blueprint):
        (part,) = blueprint.parts
        with self._changing(part) as ledger:
            number = max(map(int, ledger['volumes']), default=0) + 1
            ledger['volumes'][number] = {
                'name': blueprint.name,
                'start': part.start,
                'size': blueprint.size,
                'state': blueprint.state,
                'exclusive': blueprint.exclusive,
            }

    def grow(self, volume, parts):
        (part,) = parts
        with self._changing(part) as ledger:
            ledger['volumes'][volume.id]['size'] += part.size
        if volume.device:
            self._tell_kernel('resizepart', volume, volume.size + part.size)

    def _tell_kernel(self, tool, volume, *sizes):
        sectors = [str(size // _SECTOR) for size in sizes]
        argv = [tool, volume.disks[0], volume.id, *sectors]
        subprocess.run(argv, check=True, capture_output=True)

    def activate(self, volume):
        node = f'{volume.disks[0]}p{volume.id}'
        if not os.path.exists(node):
            (part,) = volume.parts
            self._tell_kernel('addpart', volume, part.start, part.size)
        return node

    def _deactivate(self, volume):
        try:
            if volume.device:
                self._tell_kernel('delpart', volume)
        except subprocess.CalledProcessError:
            raise errors.Busy(f'{volume.name} is open; close it') from None

    def retire(self, volume):
        self._deactivate(volume)
        with self._changing(volume.parts[0]) as ledger:
            ledger['volumes'][volume.id]['state'] = model.ERASING

    @contextlib.contextmanager
    def open_for_erasing(self, volume):
        with open(self.activate(volume), 'r+b') as device:
            yield device.fileno()

    def remove(self, volume, erased):
        self._deactivate(volume)
        (part,) = volume.parts
        with self._changing(part) as ledger:
            del ledger['volumes'][volume.id]
            if erased:
                ledger['clean'] += _mibs(part.start, part.size)


class Image(Ledger):
    """The same in the file $LEDGER_IMAGE, for tests that are not root.

    Its volumes can be made, grown and listed, and have no device of their own.
    """

    policy = 'IMAGE'

    def scan(self, disks, names):
        if not names:
            return []
        image = pathlib.Path(os.environ['LEDGER_IMAGE'])
        disk = sysfs.Disk(os.path.relpath(image, '/dev'), image.stat().st_size)
        if not _read(image):
            ledger = {'id': 'image', 'group': names[0], 'volumes': {}}
            ledger['clean'] = sorted(_mibs(_MIB, disk.size - _MIB))
            _write(image, _MAGIC + json.dumps(ledger).encode())
        return super().scan([disk], names)

    def activate(self, volume):
        return volume.disks[0]
