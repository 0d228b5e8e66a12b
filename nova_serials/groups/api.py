"""Disk groups and their volumes, for commands and for the Nova driver."""

from collections.abc import Callable
from collections.abc import Iterable
import logging
import os
import re
import socket
from typing import Any
from typing import TypeVar
from typing import cast

from oslo_config import cfg

from nova_serials.groups import backend
from nova_serials.groups import document
from nova_serials.groups import errors
from nova_serials.groups import groupsfile
from nova_serials.groups import membership
from nova_serials.groups import model
from nova_serials.groups import operations
from nova_serials.groups import patterns
from nova_serials.groups import survey
from nova_serials.groups import volumes

LOG = logging.getLogger(__name__)

MAX_NAME_LENGTH = 128
MAX_SIZE = 1 << 60
_NAME = re.compile(r'[A-Za-z0-9][A-Za-z0-9_.-]*')
_T = TypeVar('_T')


class DiskGroups:
    """The disk groups of this host.

    Every call reads the drives afresh, and may be made from any thread or
    process. Sizes are bytes, in whole MiB. With ``unlisted``, the volumes of
    a group that has left the groups file can still be used and deleted.
    """

    def __init__(
        self,
        groups_file: str | None,
        *,
        lock_path: str,
        node_labels: Iterable[str] = (),
        devices: Iterable[str] = (),
        unlisted: bool = True,
    ) -> None:
        self._path = groups_file
        self._lock_path = lock_path
        self._labels = {groupsfile.HOSTNAME_LABEL: socket.gethostname()}
        for label in node_labels:
            key, _, value = label.partition('=')
            self._labels[key.strip()] = value.strip()
        self._devices = tuple(devices)
        with patterns.budget():
            for pattern in self._devices:
                if fault := patterns.fault(pattern):
                    raise errors.InvalidRequest(
                        f'"{pattern}" in [disk_groups] devices {fault}'
                    )
        self._unlisted = unlisted
        self._loaded: tuple[object, model.GroupsFile] | None = None

    @classmethod
    def from_config(
        cls,
        conf: cfg.ConfigOpts,
        groups_file: str | None = None,
        unlisted: bool = True,
    ) -> 'DiskGroups':
        section = conf.disk_groups
        return cls(
            groups_file or section.groups_file,
            lock_path=section.lock_path,
            node_labels=section.node_labels,
            devices=section.devices,
            unlisted=unlisted,
        )

    @property
    def file(self) -> model.GroupsFile:
        """The groups file as it is now."""
        if not self._path:
            return model.GroupsFile()
        try:
            status = os.stat(self._path)
            stamp: object = (status.st_ino, status.st_size, status.st_ctime_ns)
        except OSError:
            stamp = object()
        if self._loaded is None or self._loaded[0] != stamp:
            file = groupsfile.load(self._path, backend.installed())
            for warning in file.warnings:
                LOG.warning('%s', warning)
            self._loaded = (stamp, file)
        return self._loaded[1]

    def applies(self, spec: model.GroupSpec) -> bool:
        """Tell whether this host has the node label of a group."""
        return groupsfile.applies(spec, self._labels)

    @property
    def enabled(self) -> bool:
        """Whether there is a groups file at all."""
        return bool(self._path)

    def settings(self, strict: bool = False) -> model.Settings:
        try:
            file = self.file
        except errors.InvalidGroupsFile as error:
            # A slip in an editor must not cut instances off from their disks.
            if strict or self._loaded is None:
                raise
            LOG.warning('Using the last valid groups file: %s', error)
            file = self._loaded[1]
        return model.Settings(
            tuple(filter(self.applies, file.groups)),
            self._devices,
            self._lock_path,
            self._unlisted,
        )

    def _call(
        self, operation: Callable[..., _T], *args: Any, strict: bool = False
    ) -> _T:
        if not self._path:
            raise errors.GroupNotFound(
                'This host has no disk groups; set [disk_groups] groups_file '
                'or pass --groups-file'
            )
        run = operations.run
        if os.geteuid() != 0:
            from nova_serials.groups import privileged

            run = privileged.run
        return cast(_T, run(operation.__name__, self.settings(strict), *args))

    def plan(self) -> model.Plan:
        """Return what ``apply`` would do with each disk."""
        if not self._path:
            return model.Plan()
        return self._call(membership.plan, strict=True)

    def apply(self, sweep: bool = True) -> model.Plan:
        """Claim new disks, mend what a kill left, and activate volumes.

        A failure stops no other group, and is returned in ``failures``. With
        ``sweep``, killed erases are finished too, which can take long.
        """
        if not self._path:
            return model.Plan()
        return self._call(membership.apply, sweep, strict=True)

    def erase_free_space(self) -> None:
        """Zero now what a create would otherwise have to wait for."""
        self._call(volumes.erase_free_space)

    def release(self, drive: str) -> None:
        """Make an empty drive blank, or forget a missing one by its id."""
        self._call(membership.release, drive)

    def scan(self) -> tuple[model.Group, ...]:
        return self._call(survey.scan) if self._path else ()

    def group(self, name: str) -> model.Group:
        return survey.select(self.scan(), name)

    def volumes(self, group: str | None = None) -> list[model.Volume]:
        groups = self.scan() if group is None else [self.group(group)]
        return [volume for each in groups for volume in each.volumes]

    def get(self, name: str) -> model.Volume:
        if not self._path:
            raise errors.VolumeNotFound(
                f'There is no volume {name}; set [disk_groups] groups_file'
            )
        return self._call(volumes.get, name)

    def find(self, name: str) -> model.Volume | None:
        try:
            return self.get(name)
        except errors.VolumeNotFound:
            return None

    def activate(self, name: str) -> model.Volume:
        """Return a volume whose ``device`` is there."""
        return self._call(volumes.activate, name)

    def in_use(self, name: str) -> str | None:
        """Say how a volume is in use, as in "held by md0", if it is."""
        return self._call(volumes.in_use, name)

    def create(
        self,
        name: str,
        group: str,
        size: int,
        *,
        exclusive: bool = False,
        single_drive: bool = False,
        avoid: Iterable[str] = (),
    ) -> model.Volume:
        """Return a volume of zeros, or the same one if it exists already.

        ``avoid`` holds the ids of drives that must not be used.
        """
        check_name(name)
        check_size(size)
        return self._call(
            volumes.create,
            name,
            group,
            size,
            exclusive,
            single_drive,
            tuple(avoid),
        )

    def extend(self, name: str, size: int) -> model.Volume:
        """Grow a volume, in use or not, to this size."""
        check_name(name)
        check_size(size)
        return self._call(volumes.extend, name, size)

    def delete(
        self,
        name: str,
        *,
        missing_ok: bool = False,
        drive: str | None = None,
        wait: bool = True,
    ) -> None:
        """Erase and free a volume. ``drive`` picks one of two of a name.

        Without ``wait`` it is only marked, for a later delete or sweep.
        """
        check_name(name)
        try:
            self._call(volumes.delete, name, drive, wait)
        except errors.NotFound:
            if not missing_ok:
                raise


def check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH or not _NAME.fullmatch(name):
        raise errors.InvalidRequest(
            f'Invalid volume name {document.quote(name)}; use up to '
            f'{MAX_NAME_LENGTH} letters, digits, "-", "_" and ".", starting '
            'with a letter or a digit'
        )


def check_size(size: int) -> None:
    if not 0 < size <= MAX_SIZE or size % model.MIB:
        raise errors.InvalidRequest(
            f'Invalid volume size of {size} bytes; use a whole number of MiB, '
            'from 1 MiB to 1 EiB'
        )
