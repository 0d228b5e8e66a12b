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


def _all_mibs(parts):
    return set().union(*(_mibs(part.start, part.size) for part in parts))


def _blank(id_, group):
    lists = {'volumes': {}, 'clean': [], 'owed': []}
    return {'id': id_, 'group': group, 'cordoned': False, **lists}


class Ledger(backend.Backend):
    pooled = False
    policy = 'LEDGER'

    def __init__(self):
        super().__init__()
        self._drives = {}

    def scan(self, disks, names):
        groups = {}
        for disk in disks:
            ledger = _read(disk.path)
            if ledger and self.trusts(
                ledger['id'], disk.path, ledger['group'], ledger['cordoned']
            ):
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
            clean=_extents(id_, free & set(ledger['clean'])),
            owed=_extents(
                id_, free & set(ledger['owed']) - set(ledger['clean'])
            ),
            cordoned=ledger['cordoned'],
        )

    def _volumes(self, id_):
        disk, ledger = self._drives[id_]
        for number, entry in ledger['volumes'].items():
            node = f'{disk.path}p{number}'
            erased = _mibs(entry['start'], entry['size']) & set(
                ledger['clean']
            )
            yield model.Volume(
                name=entry['name'],
                group=ledger['group'],
                size=entry['size'],
                device=node if os.path.exists(node) else None,
                disks=(disk.path,),
                parts=(extents.Extent(id_, entry['start'], entry['size']),),
                state=entry['state'],
                exclusive=entry['exclusive'],
                id=entry['id'],
                erased=_extents(id_, erased),
                rival=entry['rival'],
            )

    @contextlib.contextmanager
    def _changing(self, drive):
        """Yield a drive's ledger, and store it in one write."""
        disk, ledger = self._drives[drive]
        yield ledger
        _write(disk.path, _MAGIC + json.dumps(ledger).encode())

    def _number(self, volume):
        volumes = self._drives[volume.drives[0]][1]['volumes']
        return next(n for n in volumes if volumes[n]['id'] == volume.id)

    def _set(self, volume, **fields):
        with self._changing(volume.drives[0]) as ledger:
            ledger['volumes'][self._number(volume)].update(fields)

    def claim(self, group, disk):
        ledger = _blank(str(uuid.uuid4()), group.name.lower())
        _write(disk.path, _MAGIC + json.dumps(ledger).encode())

    def adopt(self, group, drives):
        for drive in drives:
            with self._changing(drive) as ledger:
                ledger['clean'] = []

    def cordon(self, group, drive, cordoned):
        with self._changing(drive.id) as ledger:
            ledger['cordoned'] = cordoned

    def repair(self, group):
        """Each change is one write, so a kill leaves nothing to repair."""

    def release(self, group, drive):
        _write(drive.disk, b'')

    def add(self, group, blueprint):
        (part,) = blueprint.parts
        with self._changing(part.drive) as ledger:
            if blueprint.state != model.ERASING:
                ledger['clean'] = sorted(
                    set(ledger['clean']) - _all_mibs([part])
                )
            number = max(map(int, ledger['volumes']), default=0) + 1
            ledger['volumes'][number] = {
                'id': uuid.uuid4().hex,
                'rival': '',
                'name': blueprint.name,
                'start': part.start,
                'size': blueprint.size,
                'state': blueprint.state,
                'exclusive': blueprint.exclusive,
            }

    def grow(self, volume, parts):
        (part,) = parts
        with self._changing(part.drive) as ledger:
            ledger['clean'] = sorted(set(ledger['clean']) - _all_mibs(parts))
            ledger['volumes'][self._number(volume)]['size'] += part.size
        if volume.device:
            self._tell_kernel('resizepart', volume, volume.size + part.size)

    def rename(self, volume, name):
        self._set(volume, name=name)

    def mark_rival(self, volume, rival):
        self._set(volume, rival=rival)

    def record_erased(self, volume, parts):
        with self._changing(volume.drives[0]) as ledger:
            ledger['clean'] = sorted(_all_mibs(parts).union(ledger['clean']))

    def record_owed(self, group, drive, parts):
        with self._changing(drive) as ledger:
            ledger['owed'] = sorted(_all_mibs(parts))

    def _tell_kernel(self, tool, volume, *sizes):
        sectors = [str(size // _SECTOR) for size in sizes]
        argv = [tool, volume.disks[0], self._number(volume), *sectors]
        subprocess.run(argv, check=True, capture_output=True)

    def activate(self, volume):
        node = f'{volume.disks[0]}p{self._number(volume)}'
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
        self._set(volume, state=model.ERASING)

    @contextlib.contextmanager
    def open_for_erasing(self, volume):
        with open(self.activate(volume), 'r+b') as device:
            yield device.fileno()

    def remove(self, volume, erased):
        self._deactivate(volume)
        with self._changing(volume.drives[0]) as ledger:
            del ledger['volumes'][self._number(volume)]
            if erased:
                clean = _all_mibs(volume.parts).union(ledger['clean'])
                ledger['clean'] = sorted(clean)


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
            ledger = _blank('image', names[0])
            ledger['clean'] = sorted(_mibs(_MIB, disk.size - _MIB))
            _write(image, _MAGIC + json.dumps(ledger).encode())
        return super().scan([disk], names)

    def trusts(self, drive, path, group, cordoned=False):
        """No tenant can write the file."""
        return True

    def activate(self, volume):
        return volume.disks[0]
