"""One raw file for each volume, in a marked directory.

The directory is the group's only member. Its mark lists the volumes, and
replacing the mark is the one step that makes a change. A file's size and
bytes decide nothing, because QEMU's user owns it while a guest runs.
"""

from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import dataclasses
import errno
import os
import pathlib
import re
import secrets
import stat
import uuid

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import policy
from nova_serials.groups import spec as specs
from nova_serials.groups.config import document
from nova_serials.groups.config import groupsfile
from nova_serials.host import documents
from nova_serials.host import folder as folders
from nova_serials.host import hardware
from nova_serials.host import mounts
from nova_serials.host import retry
from nova_serials.host import sysfs
from nova_serials.host import threads
from nova_serials.host.devices import blockio
from nova_serials.host.devices import usage

MARK = 'nova-serials.json'
_VERSION = 1
_DRAFT = re.compile(rf'{re.escape(MARK)}\.[0-9a-f]{{8}}')
_MAX_VOLUMES = 4096
_DEFAULT = '/opt/carina-hostpath'
_MAX_PATH_LENGTH = 1024
_WORDS = model.Words(
    'directory', 'marked directory', 'file or directory', '', 'Directories'
)
_AWAY = dataclasses.replace(
    _WORDS,
    if_lost='Do not replace it: it comes back when you fix its directory. The '
    '{problem}.',
)
# A server is asked for the figures, and a drive for the mark's bytes.
_QUESTION = (
    'stat -f -- "$1"; '
    f'exec dd "if=$1/{MARK}" iflag=direct,nofollow,nonblock bs=4K count=1'
)
# ZFS reserves nothing, and refuses unless a tenth more is free.
_NO_PREALLOCATION = ('zfs', 'ext2', 'ext3')
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# ZFS and btrfs give a deleted file's room back only after some seconds.
_FREEING_SECONDS = 10
# Nothing would keep two hosts from changing the mark at once.
_SHARED = re.compile(
    r'nfs4?|cifs|smb3|ceph|gfs2|ocfs2|lustre|gpfs|beegfs|9p|virtiofs'
    r'|fuse\.(glusterfs|ceph-fuse|sshfs)'
)
# Below this, ZFS's parity and block pointers outgrow what it reports.
_ZFS_RECORD = 128 << 10
_WAY_THROUGH = stat.S_IXGRP | stat.S_IXOTH


@dataclasses.dataclass(frozen=True)
class _Entry:
    id: str
    name: str
    state: str
    #: The format stores a size as ranges that no other volume has, by which
    #: an older process tells the volumes apart. They are no place on a drive.
    extents: tuple[tuple[int, int], ...] = ()

    @property
    def size(self) -> int:
        return sum(size for _, size in self.extents)

    @property
    def file(self) -> str:
        # A retired volume and its successor can have the same name.
        return f'{self.name}.{self.id}.raw'

    def retired(self) -> '_Entry':
        return dataclasses.replace(self, state=model.ERASING)


@dataclasses.dataclass(frozen=True)
class _Mark:
    id: str
    group: str
    cordoned: bool = False
    volumes: tuple[_Entry, ...] = ()

    def without(self, entry: _Entry) -> '_Mark':
        others = tuple(e for e in self.volumes if e.id != entry.id)
        return dataclasses.replace(self, volumes=others)

    def grown(self, entry: _Entry, more: int) -> _Entry:
        ends = (sum(each) for e in self.volumes for each in e.extents)
        ranges = (*entry.extents, (max(ends, default=0), more))
        return dataclasses.replace(entry, extents=ranges)

    def having(self, entry: _Entry) -> '_Mark':
        others = self.without(entry).volumes
        return dataclasses.replace(self, volumes=(*others, entry))


def _load(folder: folders.Folder) -> _Mark | None:
    if not folder.has(MARK):
        return None
    with folder.opened(MARK) as descriptor:
        status = os.fstat(descriptor)
        if not folders.is_only_roots(status):
            raise errors.Unavailable(
                f'has a {MARK} that users other than root can write; if it '
                'is your own, run "chown root" and "chmod 600" on it'
            )
        data = blockio.read(descriptor, 0, status.st_size)
    try:
        mark = documents.decode(data, _Mark, [_VERSION])
        for entry in mark.volumes:
            naming.check(entry.name)
            naming.check(entry.id)
            specs.check_size(entry.size)
            if entry.state not in (model.READY, model.ERASING):
                raise ValueError(entry.state)
    except documents.UnknownVersion as version:
        raise errors.Unavailable(
            f'has a mark in format {version}; upgrade nova-serials'
        ) from None
    except (ValueError, errors.InvalidRequest):
        raise errors.Unavailable(
            f'has a damaged {MARK}; restore that file'
        ) from None
    return mark


def _store(folder: folders.Folder, mark: _Mark) -> None:
    folder.replace(MARK, documents.encode(_VERSION, vars(mark)) + b'\n')


@dataclasses.dataclass(frozen=True)
class _Directory:
    """A marked directory, as it was read."""

    path: str
    mark: _Mark
    mount: mounts.Mount
    file_system: str
    read_only: bool
    #: Room that no volume gets, for the file system's metadata and the mark.
    margin: int
    #: The bytes that its file system had free.
    available: int
    #: Of each volume whose file is in order, by its id.
    files: Mapping[str, os.stat_result]
    #: Why a volume could take more than its size, and the fix.
    hazards: Sequence[str]

    @property
    def entries(self) -> list[_Entry]:
        """A retired volume is gone once its file is."""
        return [
            entry
            for entry in self.mark.volumes
            if entry.id in self.files or entry.state != model.ERASING
        ]

    @property
    def owed(self) -> int:
        """The bytes that guests may still write into their files' holes."""
        held = {id_: file.st_blocks * 512 for id_, file in self.files.items()}
        return sum(max(e.size - held.get(e.id, 0), 0) for e in self.entries)


def _read(path: str) -> _Directory | None:
    with folders.opened(path) as folder:
        mount = mounts.mount_of(path)
        if _SHARED.fullmatch(mount.kind):
            raise errors.Unavailable(
                f'is on {mount.kind}, which other hosts may share; use a '
                'local file system'
            )
        mark = _load(folder)
        if mark is None:
            return None
        # Guests write and discard meanwhile, so the lower figure counts.
        before = folder.available()
        found = {entry.id: folder.status(entry.file) for entry in mark.volumes}
        figures = os.fstatvfs(folder.descriptor)
        # btrfs may need two records, twice over, for each block of a file.
        one_in = 10 if mount.kind == 'btrfs' else 100
        return _Directory(
            path,
            mark,
            mount,
            mounts.room_of(path),
            bool(figures.f_flag & os.ST_RDONLY),
            max(figures.f_blocks * figures.f_frsize // one_in, 4 * model.MIB),
            min(before, folder.available()),
            {id_: status for id_, status in found.items() if status},
            tuple(_hazards(folder, mount, mark)),
        )


def _hazards(
    folder: folders.Folder, mount: mounts.Mount, mark: _Mark
) -> Iterator[str]:
    if mount.kind == 'zfs' and (
        os.fstatvfs(folder.descriptor).f_bsize < _ZFS_RECORD
    ):
        yield (
            'with small records a volume can outgrow its room; set '
            'recordsize=128K'
        )
    for entry in mark.volumes if mount.kind == 'btrfs' else ():
        # A file that is gone has a remark of its own.
        with contextlib.suppress(OSError), folder.opened(entry.file) as file:
            if entry.state == model.READY and not (
                folders.is_written_in_place(file)
            ):
                yield (
                    f'btrfs copies {entry.file} on write, so it can outgrow '
                    'its room; see "Directories" in the manual'
                )


def _unpromised(own: _Directory, every: Sequence[_Directory]) -> int:
    """Return the free bytes that no volume of any group may still need."""
    sharing = (d for d in every if d.file_system == own.file_system)
    return own.available - sum(directory.owed for directory in sharing)


def _remarks(directory: _Directory, unpromised: int) -> Iterator[str]:
    for hazard in directory.hazards:
        yield f'it takes no new volumes, because {hazard}'
    if unpromised < 0:
        yield (
            f'its volumes may need {-(unpromised // model.MIB)} MiB more '
            'than its file system has free; remove other data from it'
        )
    for entry in directory.entries:
        if entry.id not in directory.files:
            yield (
                f'{entry.file} is gone, or is a link or a special file; put '
                'the file back, or remove its other hard links'
            )
    if directory.mount.kind in mounts.NOT_PERSISTENT:
        yield (
            f'it is on {directory.mount.kind}, and is lost with a reboot or '
            'with this container; use a file system on a drive'
        )
    path = pathlib.Path(directory.path)
    for each in (path, *path.parents):
        status = each.stat()
        sticky = status.st_uid == 0 and status.st_mode & stat.S_ISVTX
        if not status.st_mode & stat.S_IXOTH:
            yield f'QEMU may not reach its files; run "chmod o+x {each}"'
        if not (sticky or folders.is_only_roots(status)):
            yield (
                f'a user who can write in {each} could put another directory '
                'in its place; let only root write there'
            )


def _group(directory: _Directory, unpromised: int) -> model.Group:
    mark, entries = directory.mark, directory.entries
    room = max(unpromised - directory.margin, 0) // model.MIB * model.MIB
    if directory.hazards:
        room = 0
    drive = model.Drive(
        mark.id,
        directory.path,
        sum(entry.size for entry in entries) + room,
        room=room,
        slots=max(_MAX_VOLUMES - len(entries), 0),
        problem='is mounted read-only' if directory.read_only else None,
        hardware=hardware.Hardware(directory.path),
        cordoned=mark.cordoned,
        file_system=directory.file_system,
        remarks=tuple(_remarks(directory, unpromised)),
    )
    by_age = sorted(entries, key=lambda entry: entry.extents)
    volumes = tuple(_volume(directory, entry) for entry in by_age)
    return model.Group(mark.group, 'HOST', True, (drive,), volumes)


def _volume(directory: _Directory, entry: _Entry) -> model.Volume:
    file = directory.files.get(entry.id)
    return model.Volume(
        entry.name,
        directory.mark.group,
        entry.size,
        os.path.join(directory.path, entry.file) if file else None,
        (directory.path,),
        (),
        entry.state if file else model.LOST,
        id=entry.id,
        medium=model.FILE,
        shares=((directory.mark.id, entry.size),),
    )


@contextlib.contextmanager
def _explaining(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise errors.NoSpace(
                f'The file system of {path} is full; remove other data from '
                'it, or delete a volume'
            ) from error
        if error.errno == errno.EFBIG:
            raise errors.NoSpace(
                f'The file system of {path} cannot hold so large a file; ask '
                'for less'
            ) from error
        raise errors.Unavailable(
            f'Cannot use {path}: {error.strerror}'
        ) from error


class DirectoryPolicy(policy.Policy):
    pooled = True
    absent = "lacks the group's mark; mount its file system"

    def __init__(self) -> None:
        super().__init__()
        #: By the name of its group.
        self._directories: dict[str, _Directory] = {}

    @classmethod
    def places_in(
        cls,
        entry: Mapping[str, document.Value],
        group: str,
        warn: Callable[[str], None],
    ) -> tuple[str, ...]:
        """As in Carina, it is the first of ``re``, and is not a pattern."""
        if (value := entry.get('re')) is None:
            return (_DEFAULT,)
        what, most = f're of group {group}', groupsfile.MAX_PATTERNS
        items = value.items(what, most) if value.is_list else [value]
        path = items[0].text(what) if items else ''
        if not path and not (value.is_list and items):
            return (_DEFAULT,)
        if not (
            path.startswith('/')
            and path.isprintable()
            and len(path) <= _MAX_PATH_LENGTH
            and (tidy := os.path.normpath('/' + path.lstrip('/'))) != '/'
            and not tidy.startswith('/dev/')
        ):
            raise items[0].error(
                f'{what} is {errors.quote(path)}; write the absolute path of '
                'a directory, such as /srv/volumes'
            )
        if len(items) > 1:
            warn(
                items[1].remark(
                    f'group {group} uses only its first directory; give each '
                    'directory a group of its own'
                )
            )
        return (tidy,)

    @classmethod
    def questions(
        cls, named: Sequence[str], recorded: Sequence[str]
    ) -> dict[str, list[str]]:
        # As a drive does, a directory stays in its group if the file changes.
        paths = (*recorded, *named)
        return {path: ['sh', '-c', _QUESTION, 'sh', path] for path in paths}

    @classmethod
    def described(cls, group: model.Group) -> model.Group:
        # The record stores a lost volume's share as parts.
        volumes = tuple(
            dataclasses.replace(
                v, parts=(), shares=((v.drives[0], v.size),), medium=model.FILE
            )
            if v.remembered
            else v
            for v in group.volumes
        )
        return dataclasses.replace(
            group,
            volumes=volumes,
            in_directory=True,
            medium=model.FILE,
            words=_WORDS if all(d.disk for d in group.drives) else _AWAY,
            store=''.join(drive.file_system for drive in group.drives),
        )

    def scan(
        self, disks: Sequence[sysfs.Disk], names: Sequence[str]
    ) -> list[model.Group]:
        """Of two with one group's mark, a recorded one counts, or the first.

        One that is in no group and not in ``refused`` is ready to be marked.
        """
        found = [each for each in map(self._read, self.places) if each]
        for each in sorted(
            found, key=lambda d: not self.trust.group_of(d.mark.id)
        ):
            first = self._directories.setdefault(each.mark.group, each)
            if first is not each:
                self.refused[each.path] = (
                    f'has a mark of group {each.mark.group}, which is in '
                    f'{first.path}; unmount the one that is not to be used'
                )
        every = list(self._directories.values())
        return [_group(each, _unpromised(each, every)) for each in every]

    def _read(self, path: str) -> _Directory | None:
        try:
            return _read(path)
        except FileNotFoundError:
            self.refused[path] = 'does not exist; mount it, or make it'
        except OSError as error:
            self.refused[path] = f'cannot be used: {error.strerror}'
        except errors.Unavailable as error:
            self.refused[path] = str(error)
        return None

    def mark(self, group: model.Group, path: str) -> None:
        with _explaining(path), folders.opened(path) as folder:
            if folder.has(MARK):
                raise errors.Busy(f'{path} has been marked meanwhile')
            _try_out(folder)
            # QEMU's user must get through, and need not list the files.
            mode = stat.S_IMODE(os.fstat(folder.descriptor).st_mode)
            os.fchmod(folder.descriptor, mode | _WAY_THROUGH)
            _store(folder, _Mark(str(uuid.uuid4()), group.name.lower()))

    @contextlib.contextmanager
    def _opened(self, group: str) -> Iterator[tuple[folders.Folder, _Mark]]:
        """Open a directory again. Kept open, it could not be unmounted."""
        known = self._directories.get(group.lower())
        changed = errors.Unavailable(
            f'The directory of group {group} has changed or is gone; see '
            '"nova-serials group show"'
        )
        if known is None:
            raise changed
        with _explaining(known.path), folders.opened(known.path) as folder:
            if _load(folder) != known.mark:
                raise changed
            yield folder, known.mark

    def repair(self, group: model.Group) -> None:
        directory = self._directories[group.name.lower()]
        if directory.read_only:
            return
        for volume in group.volumes:
            file = directory.files.get(volume.id)
            is_short = file and file.st_size < volume.size
            if is_short and volume.state == model.READY:
                self.activate(volume)
        with self._opened(group.name) as (folder, mark):
            for name in filter(_DRAFT.fullmatch, folder.names()):
                folder.remove(name)
            entries = tuple(directory.entries)
            if gone := set(mark.volumes) - set(entries):
                for entry in gone:
                    folder.remove(entry.file)
                _store(folder, dataclasses.replace(mark, volumes=entries))

    def release(self, group: model.Group, drive: model.Drive) -> None:
        with self._opened(group.name) as (folder, _):
            folder.remove(MARK)

    def cordon(
        self, group: model.Group, drive: model.Drive, cordoned: bool
    ) -> None:
        with self._opened(group.name) as (folder, mark):
            _store(folder, dataclasses.replace(mark, cordoned=cordoned))

    def add(
        self, group: str, name: str, size: int, volume_id: str, state: str
    ) -> None:
        with self._opened(group) as (folder, mark):
            entry = mark.grown(_Entry(volume_id, name, state), size)
            self._require_room(mark.group, size)
            # So that all a kill can leave is a file for the eraser.
            _store(folder, mark.having(entry.retired()))
            try:
                folder.create(entry.file)
                self._lengthen(folder, mark, entry)
                os.fsync(folder.descriptor)
                _store(folder, mark.having(entry))
            except OSError:
                with contextlib.suppress(OSError):
                    _discard(folder, entry)
                    _store(folder, mark)
                raise

    def _require_room(self, group: str, size: int) -> None:
        """Measure again: another group may have just taken the room."""
        own = self._directories[group]
        paths = [
            directory.path
            for directory in self._directories.values()
            if directory.file_system == own.file_system
        ]

        def has_room() -> bool:
            every = [each for each in map(_read, paths) if each]
            # A volume must fit where one of its size was, though the file
            # system's metadata has grown a little.
            return any(
                _unpromised(each, every) - each.margin // 2 >= size
                for each in every
                if each.path == own.path
            )

        late = own.mount.kind in ('zfs', 'btrfs')
        if not retry.until(has_room, _FREEING_SECONDS if late else 1):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _lengthen(
        self, folder: folders.Folder, mark: _Mark, entry: _Entry
    ) -> None:
        """Bring a file to its volume's size, or else leave it as it was."""
        kind = self._directories[mark.group].mount.kind
        with folder.opened(entry.file, os.O_RDWR) as descriptor:
            had = os.fstat(descriptor).st_size
            try:
                if not had and kind == 'btrfs':
                    # Or each overwrite takes new room, and may free none.
                    folders.write_in_place(descriptor)
                if had < entry.size and kind not in _NO_PREALLOCATION:
                    folders.preallocate(descriptor, had, entry.size - had)
                os.ftruncate(descriptor, entry.size)
                threads.offload(os.fsync, descriptor)
            except OSError:
                os.ftruncate(descriptor, had)
                raise

    def grow(self, volume: model.Volume, more: int) -> None:
        with self._opened(volume.group) as (folder, mark):
            self._require_room(mark.group, more)
            grown = mark.grown(_entry(mark, volume), more)
            # First, so that no guest ever has more than the mark says.
            _store(folder, mark.having(grown))
            try:
                self._lengthen(folder, mark, grown)
            except OSError:
                _store(folder, mark)
                raise

    def activate(self, volume: model.Volume) -> str:
        """The scan has looked at the file, and one in order is left alone."""
        directory = self._directories[volume.group.lower()]
        entry = _entry(directory.mark, volume)
        if (status := directory.files.get(entry.id)) is None:
            raise errors.Lost(f'{entry.file} has gone meanwhile')
        holes = entry.size - status.st_blocks * 512
        can_fill = directory.mount.kind not in _NO_PREALLOCATION
        fill = can_fill and 0 < holes < directory.available
        is_open = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        # A kill may have kept it from growing.
        is_short = status.st_size < entry.size
        if fill or is_open or is_short:
            with self._opened(volume.group) as (folder, _):
                if is_open:
                    with folder.opened(entry.file) as descriptor:
                        os.fchmod(descriptor, 0o600)
                if is_short:
                    with folder.opened(entry.file, os.O_RDWR) as descriptor:
                        os.ftruncate(descriptor, entry.size)
                if fill:
                    _fill_holes(folder, entry)
        return os.path.join(directory.path, entry.file)

    def retire(self, volume: model.Volume) -> None:
        _refuse_if_used(volume)
        try:
            with self._opened(volume.group) as (folder, mark):
                _store(folder, mark.having(_entry(mark, volume).retired()))
        except errors.NoSpace:
            self.remove(volume, erased=False)

    @contextlib.contextmanager
    def open_for_erasing(self, volume: model.Volume) -> Iterator[int]:
        with contextlib.ExitStack() as stack:
            with self._opened(volume.group) as (folder, mark):
                file = folder.opened(_entry(mark, volume).file, os.O_RDWR)
                descriptor = stack.enter_context(file)
            yield descriptor

    def remove(self, volume: model.Volume, erased: bool) -> None:
        with self._opened(volume.group) as (folder, mark):
            entry = _entry(mark, volume)
            if volume.state != model.ERASING:
                _refuse_if_used(volume)
                # On a full file system, only deleting the file makes room.
                with contextlib.suppress(errors.NoSpace), _explaining(''):
                    _store(folder, mark.having(entry.retired()))
            _discard(folder, entry)
            retry.call(
                lambda: _store(folder, mark.without(entry)),
                OSError,
                when=lambda error: getattr(error, 'errno', 0) in _NO_ROOM,
                attempts=_FREEING_SECONDS * 4,
            )


def _entry(mark: _Mark, volume: model.Volume) -> _Entry:
    for entry in mark.volumes:
        if entry.id == volume.id:
            return entry
    raise errors.VolumeNotFound(f'Volume {volume.name} has gone meanwhile')


def _refuse_if_used(volume: model.Volume) -> None:
    if volume.device and (user := usage.user_of_file(volume.device)):
        raise errors.in_use(volume.name, user)


def _fill_holes(folder: folders.Folder, entry: _Entry) -> None:
    """Keep other data out of the room that a discard has given back."""
    # The room is counted even if this fails, and the guest must still start.
    with (
        contextlib.suppress(OSError),
        folder.opened(entry.file, os.O_RDWR) as descriptor,
    ):
        folders.preallocate(descriptor, 0, entry.size)


def _discard(folder: folders.Folder, entry: _Entry) -> None:
    if not folder.status(entry.file):
        folder.remove(entry.file)
        return
    with folder.opened(entry.file, os.O_RDWR) as descriptor:
        folder.remove(entry.file)
        # XFS would free the blocks later, and any file system only once
        # nobody has the file open.
        threads.offload(os.ftruncate, descriptor, 0)
    if mounts.file_system_of(folder.path) == 'btrfs':
        # Or the room would be counted as used until its next commit.
        folder.sync()


def _try_out(folder: folders.Folder) -> None:
    """Refuse a file system on which a volume could not be used or erased."""
    name = f'{MARK}.{secrets.token_hex(4)}'
    folder.create(name)
    try:
        with folder.opened(name, os.O_RDWR) as descriptor:
            blockio.zero_step(descriptor, 0, model.MIB)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTTY):
            raise
        raise errors.Unavailable(
            'its file system lacks direct I/O or cannot punch holes; use '
            'ext4, XFS, ZFS or btrfs'
        ) from error
    finally:
        folder.remove(name)
