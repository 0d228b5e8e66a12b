"""Reading every group from the drives, under the host's lock."""

from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses

from nova_serials import exceptions
from nova_serials.groups import backend
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import patterns
from nova_serials.host import locks
from nova_serials.host import sysfs

# Nothing slow is done under the lock, so a longer wait means a hung drive.
_LOCK_SECONDS = 600


@contextlib.contextmanager
def locked(settings: model.Settings, shared: bool = False) -> Iterator[None]:
    with (
        locks.named(
            settings.lock_path, 'drives', shared=shared, timeout=_LOCK_SECONDS
        ),
        patterns.budget(),
    ):
        yield


class Survey:
    """The host at one moment. After a change, make a new one."""

    def __init__(self, settings: model.Settings) -> None:
        self.settings = settings
        self.disks = sysfs.disks(self._wanted)
        self.backends: dict[str, backend.Backend] = {}
        self._failures: dict[str, str] = {}
        #: All that is on the drives, whether in the groups file or not.
        self.found = self._scan()
        self.groups = [self._configured(spec) for spec in settings.groups]
        if settings.unlisted:
            listed = {(g.name.lower(), g.policy) for g in self.groups}
            self.groups += [
                dataclasses.replace(group, configured=False)
                for group in self.found
                if (group.name, group.policy) not in listed
            ]

    def _wanted(self, aliases: Sequence[str]) -> bool:
        devices = self.settings.devices
        return not devices or patterns.matches(devices, aliases)

    def _scan(self) -> list[model.Group]:
        # A tenant can write anything on a Cinder volume, our label included.
        disks = [d for d in self.disks if not (d.remote or d.virtual)]
        found: list[model.Group] = []
        for policy, factory in backend.installed().items():
            driver = self.backends[policy] = factory()
            names = [
                spec.name.lower()
                for spec in self.settings.groups
                if spec.policy == policy
            ]
            try:
                found += driver.scan(disks, names)
            except (exceptions.Error, OSError) as error:
                self._failures[policy] = str(error)
            taken = {drive.disk for g in found for drive in g.drives}
            taken.update(driver.refused)
            disks = [disk for disk in disks if disk.path not in taken]
        return found

    def _configured(self, spec: model.GroupSpec) -> model.Group:
        same = [g for g in self.found if g.name == spec.name.lower()]
        if not same:
            return model.Group(
                spec.name,
                spec.policy,
                self.backends[spec.policy].pooled,
                broken=self._failures.get(spec.policy),
            )
        group = next((g for g in same if g.policy == spec.policy), same[0])
        if group.policy != spec.policy:
            # Its volumes go on working, and it takes no more.
            group = dataclasses.replace(group, configured=False)
        if group.name == spec.name:
            return group
        volumes = tuple(
            dataclasses.replace(volume, group=spec.name)
            for volume in group.volumes
        )
        return dataclasses.replace(group, name=spec.name, volumes=volumes)

    def group(self, name: str) -> model.Group:
        return select(self.groups, name)

    def named(self, name: str) -> list[tuple[model.Group, model.Volume]]:
        """Return the volumes of a name, those being erased included."""
        return [
            (group, volume)
            for group in self.groups
            for volume in group.volumes
            if volume.name == name
        ]

    def backend_of(self, group: model.Group) -> backend.Backend:
        """Return the backend, to change a group that is not broken."""
        if group.broken:
            raise errors.Unavailable(
                f'Group {group.name} is broken: {group.broken}'
            )
        return self.backends[group.policy]


def select(groups: Sequence[model.Group], name: str) -> model.Group:
    for group in groups:
        if group.name.lower() == name.lower():
            return group
    known = ', '.join(group.name for group in groups) or 'none'
    raise errors.GroupNotFound(
        f'This host has no disk group {name} (it has: {known}); check the '
        'groups file and its nodeLabel'
    )


def scan(settings: model.Settings) -> tuple[model.Group, ...]:
    with locked(settings, shared=True):
        return tuple(Survey(settings).groups)
