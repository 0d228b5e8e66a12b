"""The groups file of this host, and which drives belong to its groups."""

from collections.abc import Callable
import contextlib
import dataclasses
import functools
import logging
import socket
from typing import Any

from oslo_config import cfg

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.config import groupsfile
from nova_serials.groups.membership import claiming
from nova_serials.groups.membership import cordons
from nova_serials.groups.membership import releasing
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.ownership import patterns
from nova_serials.groups.pools import benching
from nova_serials.groups.pools import drive_eraser
from nova_serials.groups.pools.shared import finding
from nova_serials.groups.pools.shared import upkeep
from nova_serials.groups.reading import survey
from nova_serials.host import documents
from nova_serials.host import nova_options
from nova_serials.host import process
from nova_serials.host import state

LOG = logging.getLogger(__name__)


class DiskGroups:
    """With ``unlisted``, a group that has left the file can still be used."""

    def __init__(
        self, conf: cfg.ConfigOpts, groups_file: str | None, unlisted: bool
    ) -> None:
        section = conf.disk_groups
        self._path: str | None = groups_file or section.groups_file
        self.lock_path: str = section.lock_path
        self.state_path = state.directory(conf.replicas.state_path)
        self._labels = {groupsfile.HOSTNAME_LABEL: socket.gethostname()}
        for label in section.node_labels:
            key, _, value = label.partition('=')
            self._labels[key.strip()] = value.strip()
        with patterns.budget():
            for pattern in section.devices:
                if fault := patterns.fault(pattern):
                    raise errors.InvalidRequest(
                        f'"{pattern}" in [disk_groups] devices {fault}'
                    )
        self._settings = model.Settings(
            groups=(),
            devices=tuple(section.devices),
            lock_path=self.lock_path,
            unlisted=unlisted,
            erase_ahead=section.erase_ahead,
            state_path=self.state_path,
            also_local=tuple(section.extra_local_transports),
            reread=self._reread,
        )
        self._host = nova_options.host(conf)
        self._conf = conf
        self._loaded: tuple[object, model.GroupsFile] | None = None

    @property
    def file(self) -> model.GroupsFile:
        """The groups file as it is now."""
        if not self._path:
            return model.GroupsFile()
        stamp = documents.stamp(self._path) or object()
        if self._loaded is None or self._loaded[0] != stamp:
            file = groupsfile.load(self._path)
            for warning in file.warnings:
                LOG.warning('%s', warning)
            self._loaded = (stamp, file)
        return self._loaded[1]

    def stamp(self) -> object:
        """Return what changes with the file, and with any volume's room."""
        file = self._path and documents.stamp(self._path)
        return file, drive_record.stamp(self.state_path)

    def applies(self, spec: model.GroupSpec) -> bool:
        """Tell whether this host has the node label of a group."""
        return groupsfile.applies(spec, self._labels)

    def _reread(self) -> tuple[model.GroupSpec, ...]:
        # ``settings`` has warned of a file that is not valid, or will.
        with contextlib.suppress(errors.InvalidGroupsFile):
            return tuple(filter(self.applies, self.file.groups))
        assert self._loaded
        return tuple(filter(self.applies, self._loaded[1].groups))

    @property
    def enabled(self) -> bool:
        """Whether there is a groups file at all."""
        return bool(self._path)

    def settings(self, strict: bool = False) -> model.Settings:
        if not self._path:
            raise errors.GroupNotFound(
                'This host has no disk groups; set [disk_groups] groups_file '
                'or pass --groups-file'
            )
        try:
            file = self.file
        except errors.InvalidGroupsFile as error:
            # A slip in an editor must not cut instances off from their disks.
            if strict or self._loaded is None:
                raise
            LOG.warning('Using the last valid groups file: %s', error)
            file = self._loaded[1]
        groups = tuple(filter(self.applies, file.groups))
        settings = dataclasses.replace(self._settings, groups=groups)
        if not settings.shared:
            return settings
        cluster, novas_pool = nova_options.ceph(self._conf)
        return dataclasses.replace(
            settings, host=self._host, cluster=cluster, novas_pool=novas_pool
        )

    def _view(self, strict: bool = False, **changes: Any) -> survey.Survey:
        settings = dataclasses.replace(self.settings(strict), **changes)
        return survey.Survey(settings)

    @process.as_host_error()
    def plan(self) -> model.Plan:
        """Return what ``apply`` would do with each disk."""
        if not self._path:
            return model.Plan()
        local = claiming.plan(self._view(strict=True))
        return upkeep.planned(local, self.settings())

    @process.as_host_error()
    def waiting(self) -> list[str]:
        """Describe each disk that an unattended ``apply`` leaves out."""
        return claiming.waiting(self._view(strict=True))

    @process.as_host_error()
    def apply(
        self, sweep: bool = True, unattended: bool = False
    ) -> model.Plan:
        """Claim new disks, repair what a kill left, and activate volumes.

        A failure stops no other group, and is returned in ``failures``. With
        ``sweep``, retired volumes are erased too, which can take long. An
        ``unattended`` run marks no directory, and takes no disk with data.
        """
        if not self._path:
            return model.Plan()
        local = claiming.apply(self._view(strict=True), sweep, unattended)
        finding.tidy(settings := self.settings())
        return upkeep.applied(local, settings) if sweep else local

    @process.as_host_error()
    def erase_free_space(self) -> None:
        """Zero now what a create would otherwise have to wait for."""
        view = self._view(erase_ahead=True)
        for drive in [d.id for g in view.groups for d in g.open_drives]:
            eraser = drive_eraser.DriveEraser(drive, idle=False)
            drive_eraser.take_turns(functools.partial(eraser.take_turn, view))

    def bench(
        self, name: str, has_guests: Callable[[model.Drive], bool]
    ) -> benching.Bench:
        if spec := self.settings().shared_group(name):
            raise errors.InvalidRequest(
                f'Group {spec.name} is on Ceph, so it has no drives on this '
                'host and takes no shares; measure it with "rbd bench"'
            )
        return benching.Bench(self._view(), name, has_guests)

    @process.as_host_error()
    def adopt(self, disk: str) -> None:
        """Trust the label of a drive, or let in one that is kept out."""
        claiming.adopt(self._view(unlisted=True), disk)

    @process.as_host_error()
    def cordon(self, drive: str, cordoned: bool = True) -> None:
        """Close a drive to new volumes, or open it again."""
        cordons.cordon(self._view(unlisted=True), drive, cordoned)

    @process.as_host_error()
    def retest(self, drive: str) -> None:
        """Use a drive that has failed a write again, if it takes one now."""
        cordons.retest(self._view(unlisted=True), drive)

    @process.as_host_error()
    def release(self, drive: str, force: bool = False) -> None:
        """Make an empty drive blank, or forget a missing one.

        ``force`` has a pool forget the lost volumes on that one too.
        """
        releasing.release(self._view(unlisted=True), drive, force)
