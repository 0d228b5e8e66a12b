"""Taking the copies of an encrypted volume from the old secret to the new one.

A copy is any volume of a group that has the key: the disk itself, a replica,
a move's copy, or a stale one. Each gets a slot for the new secret, and only
then loses the old one. So one of the two secrets opens it at every moment.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import os

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.pools import audit
from nova_serials.groups.pools import keys as retired_keys
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools import space
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import survey
from nova_serials.host.devices import blockio
from nova_serials.host.qemu import luks
from nova_serials.replicas.operations import lifecycle
from nova_serials.replicas.record import inventory
from nova_serials.replicas.rules import model as sets
from nova_serials.volumes import keys
from nova_serials.volumes import overview


def names(view: inventory.Inventory) -> list[str]:
    """Return the encrypted volumes of which this host has any copy."""
    every = (
        naming.parse(v.name) for g in view.survey.groups for v in g.volumes
    )
    return sorted({name.base for name in every if name.encrypted})


def require_all_known(view: inventory.Inventory) -> None:
    """Refuse, if the host may have volumes that ``names`` leaves out."""
    trouble = 'keeps both secrets for now'
    keys.require_all_read(overview.take(view), trouble)
    _require_readable(view.survey)
    for drive in (d for group in view.survey.groups for d in group.drives):
        # The host's record has been lost since this drive was last here.
        if not (drive.disk or drive.hardware.disk):
            raise keys.NoKey(
                f'This host {trouble}, as the missing drive {drive.id} may '
                'hold encrypted volumes; bring it back, or release it'
            )


def _require_readable(drives: survey.Survey) -> None:
    """A group that cannot be read lists no volumes, not even lost ones."""
    unread = [group.name for group in drives.groups if group.broken]
    # One that is not in the groups file is then left out altogether.
    failures = drives.whole.failures
    unread += (d.group for d in drives.record.drives if d.policy in failures)
    if unread:
        raise errors.Unavailable(
            f'Group {unread[0]} cannot be read, and may hold encrypted '
            'volumes; see "nova-serials doctor"'
        )


def out_of_reach(view: inventory.Inventory) -> Iterator[str]:
    """Name the discarded copies that keep their key, whatever is done here."""
    here = {volume.id for g in view.survey.groups for volume in g.volumes}
    for old in view.survey.record.given_up:
        if naming.parse(old.name).encrypted and old.id not in here:
            yield f'{old.name} on the missing drive {", ".join(old.drives)}'
    for _, volume in view.survey.volumes(space.has_key):
        if volume.unerasable:
            yield f'{volume.name} on the failing {", ".join(volume.disks)}'


@dataclasses.dataclass(frozen=True)
class Rekeying:
    view: inventory.Inventory
    name: str
    #: The new one, with its ``previous``.
    secret: keys.Secret

    def is_done(self) -> bool:
        """This needs no lock of the volume.

        A move gives its copy the key slots of its source, and cannot switch
        while this looks. So what is done stays done.
        """
        with self._copies() as copies:
            return not any(self._is_behind(volume) for _, volume in copies)

    def destroy_retired(self) -> None:
        """A kill may have come between a delete's mark and its key."""
        drives = self.view.survey

        def has_key(volume: model.Volume) -> bool:
            waits = not (volume.reserved or volume.unerasable)
            return waits and self._is_copy(volume) and space.has_key(volume)

        for name in {volume.name for _, volume in drives.volumes(has_key)}:
            with drives.names.holding([name]), drives.locked():
                for group, volume in drives.named(name):
                    if has_key(volume) and not retired_keys.destroy(
                        drives, group, volume
                    ):
                        raise errors.Unavailable(
                            'A deleted copy still has its key; see '
                            '"nova-serials doctor"'
                        )

    def run(self, tell: Callable[[str, str], None]) -> None:
        """The caller holds the locks of the volume and of its server.

        :param tell: gets each device and the new passphrase, while the old
            one still opens it too.
        """
        with self._copies() as copies:
            behind = [pair for pair in copies if self._is_behind(pair[1])]
        members = [pair for pair in behind if _is_in_mirror(pair[1])]
        places = [
            (str(volume.device), _offset(volume), [(group, volume)])
            for group, volume in behind
            if not _is_in_mirror(volume)
        ]
        if members:
            places.append((self._array(), 0, members))
        for group, volume in behind:
            write_faults.refuse(group, volume.drives)
        for device, offset, changed in places:
            with blockio.opened(device, os.O_RDWR) as descriptor:
                if header := luks.find(descriptor, offset):
                    self._add_slot(header)
                    tell(device, self._new)
                    header.keep_only(self._new)
            self._confirm(changed)

    @property
    def _new(self) -> str:
        return self.secret.passphrase(self.name)

    @property
    def _old(self) -> str:
        assert self.secret.previous
        return self.secret.previous.passphrase(self.name)

    def _is_copy(self, volume: model.Volume) -> bool:
        return naming.parse(volume.name).base == self.name

    @contextlib.contextmanager
    def _copies(self) -> Iterator[list[survey.Found]]:
        """Yield those that are not retired, active, under the host's lock."""
        drives = self.view.survey
        near = [volume.name for _, volume in drives.volumes(self._is_copy)]
        with drives.locked(*near):
            _require_readable(drives)
            yield [
                (group, self._active(group, volume))
                for group, volume in drives.volumes(self._is_copy)
                if volume.state not in (model.ERASING, model.FOREIGN)
            ]

    def _active(
        self, group: model.Group, volume: model.Volume
    ) -> model.Volume:
        if volume.state != model.LOST:
            return kinds.pool(self.view.survey, group).activate(volume)
        holder = group.words.holder
        if naming.mirror_of(volume.name):
            raise errors.Lost(
                f'The {holder} of a replica is missing or has failed; bring '
                'it back, or run "nova-serials replica remove"'
            )
        raise errors.Lost(
            f'Its {holder} is missing or has failed; bring that back, or '
            'recreate or delete the volume'
        )

    def _is_behind(self, volume: model.Volume) -> bool:
        with blockio.opened(str(volume.device)) as descriptor:
            header = luks.find(descriptor, _offset(volume))
        if header is None:
            # It has yet to get its key.
            return False
        if header.slot_of(self._new) is not None:
            return len(header.slots) > 1
        # A stale copy may have been away since before an earlier rotation.
        is_stale = volume.state == model.STALE
        return not is_stale or header.slot_of(self._old) is not None

    def _array(self) -> str:
        """Only a write through md keeps the replicas equal."""
        mirror = lifecycle.activate(self.view, self.name)
        if mirror.status.paused or not mirror.device:
            raise self._not_in_step()
        return mirror.device

    def _add_slot(self, header: luks.Header) -> None:
        if header.slot_of(self._new) is None:
            if header.slot_of(self._old) is None:
                raise keys.NoKey(
                    "Neither of this host's secrets opens it; if its drive "
                    'has come from another host, take it back or delete it'
                )
            header.add(self._old, self._new)

    def _confirm(self, changed: list[survey.Found]) -> None:
        left = [volume for _, volume in changed if self._is_behind(volume)]
        for group, volume in changed:
            if volume not in left:
                settings = self.view.settings.groups
                audit.note(settings, group, volume, audit.Method.SLOT)
        for volume in left:
            if _is_in_mirror(volume):
                raise self._not_in_step()
            raise errors.Unavailable(
                f'{", ".join(volume.disks)} has not stored the change; check '
                'that drive'
            )

    def _not_in_step(self) -> errors.Unavailable:
        return errors.Unavailable(
            'A replica is not in step with its mirror; wait for its rebuild, '
            f'or see "nova-serials replica show {self.name}"'
        )


def _is_in_mirror(volume: model.Volume) -> bool:
    return bool(naming.mirror_of(volume.name)) and volume.state != model.STALE


def _offset(volume: model.Volume) -> int:
    return sets.HEADER_SIZE if naming.mirror_of(volume.name) else 0
