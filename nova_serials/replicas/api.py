"""Mirrored volumes, for commands and for the Nova driver."""

from collections.abc import Callable
import os
from typing import Any
from typing import TypeVar
from typing import cast

from oslo_config import cfg

from nova_serials.groups import api as groups_api
from nova_serials.groups import errors
from nova_serials.replicas import inventory
from nova_serials.replicas import lifecycle
from nova_serials.replicas import model
from nova_serials.replicas import operations
from nova_serials.replicas import records
from nova_serials.replicas import scaling

_T = TypeVar('_T')


class ReplicaSets:
    """The mirrored volumes of this host.

    Every call reads the drives afresh, and may be made from any thread or
    process. Sizes are bytes, in whole MiB. Where a call takes a ``replica``,
    that is its id or the path of its disk.
    """

    def __init__(
        self,
        groups: groups_api.DiskGroups,
        *,
        state_path: str,
        on_quorum_loss: str = 'continue',
    ) -> None:
        self.groups = groups
        self._state_path = state_path
        self._pause = on_quorum_loss == 'pause'

    @classmethod
    def from_config(
        cls, conf: cfg.ConfigOpts, groups: groups_api.DiskGroups | None = None
    ) -> 'ReplicaSets':
        return cls(
            groups or groups_api.DiskGroups.from_config(conf),
            state_path=conf.replicas.state_path,
            on_quorum_loss=conf.replicas.on_quorum_loss,
        )

    def settings(self) -> records.SetSettings:
        return records.SetSettings(
            self.groups.settings(), self._state_path, self._pause
        )

    def _call(self, operation: Callable[..., _T], *args: Any) -> _T:
        run = operations.run
        if os.geteuid() != 0:
            from nova_serials.replicas import privileged

            run = privileged.run
        return cast(_T, run(operation.__name__, self.settings(), *args))

    def _on(self, operation: Callable[..., _T], name: str, *args: Any) -> _T:
        groups_api.check_name(name)
        if not self.groups.enabled:
            raise inventory.not_found(name)
        return self._call(operation, name, *args)

    def sets(self) -> tuple[model.ReplicaSet, ...]:
        return self._call(lifecycle.sets) if self.groups.enabled else ()

    def get(self, name: str) -> model.ReplicaSet:
        """Return a set, which is not started if it is stopped."""
        return self._on(lifecycle.get, name)

    def find(self, name: str) -> model.ReplicaSet | None:
        try:
            return self.get(name)
        except errors.VolumeNotFound:
            return None

    def activate(self, name: str, force: bool = False) -> model.ReplicaSet:
        """Return a running set.

        ``force`` starts it from replicas that may be stale, and lets writes
        go on without a quorum.
        """
        return self._on(lifecycle.activate, name, force)

    def resume(self, name: str) -> None:
        """Let writes go on until the quorum is back, if it is lost."""
        self._on(lifecycle.resume, name)

    def in_use(self, name: str) -> str | None:
        return self._on(lifecycle.in_use, name)

    def create(
        self,
        name: str,
        group: str,
        size: int,
        replicas: int,
        *,
        exclusive: bool = False,
    ) -> model.ReplicaSet:
        """Return a running set of zeros, or the same one if it exists."""
        groups_api.check_name(name)
        groups_api.check_size(size)
        if len(name) > model.MAX_NAME_LENGTH or model.owner_of(name):
            raise errors.InvalidRequest(
                f'The name of a mirrored volume has up to '
                f"{model.MAX_NAME_LENGTH} characters, and is no replica's; "
                'choose another'
            )
        if not 1 <= replicas <= model.MAX_REPLICAS:
            raise errors.InvalidRequest(
                f'A volume cannot have {replicas} replicas; ask for 1 to '
                f'{model.MAX_REPLICAS}'
            )
        return self._call(
            lifecycle.create, name, group, size, replicas, exclusive
        )

    def extend(self, name: str, size: int) -> model.ReplicaSet:
        """Grow a set, in use or not, to this size."""
        groups_api.check_size(size)
        return self._on(lifecycle.extend, name, size)

    def delete(self, name: str, *, missing_ok: bool = False) -> None:
        """Erase a set that is not in use, with its removed replicas."""
        try:
            self._on(lifecycle.delete, name)
        except errors.NotFound:
            if not missing_ok:
                raise

    def apply(self, name: str, edit: model.Edit) -> model.ReplicaSet:
        """Save an edited spec and act on it. A rebuild is not waited for."""
        return self._on(scaling.apply, name, edit)

    def add(self, name: str, drive: str | None = None) -> model.ReplicaSet:
        return self._on(scaling.add, name, drive)

    def cancel_add(self, name: str) -> model.ReplicaSet:
        return self._on(scaling.cancel, name)

    def remove(self, name: str, replica: str) -> model.ReplicaSet:
        return self._on(scaling.remove, name, replica)

    def remove_failed(self, name: str) -> model.ReplicaSet:
        return self._on(scaling.remove_failed, name)

    def delete_replica(self, name: str, replica: str) -> None:
        """Erase a replica that has been removed."""
        self._on(scaling.delete_replica, name, replica)
