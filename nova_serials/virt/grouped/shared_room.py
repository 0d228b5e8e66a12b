"""Telling placement and the scheduler of this host's shared groups."""

from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Sequence
import dataclasses
from typing import Any

from nova.virt.libvirt import guest as libvirt_guest
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.flavors import offers
from nova_serials.groups import model
from nova_serials.host import retry
from nova_serials.host.qemu import ceph_secret
from nova_serials.virt.grouped import providers
from nova_serials.volumes import api

LOG = logging.getLogger(__name__)

_GIB = 1 << 30


class SharedRoom:
    """Only ``offer`` talks to placement, so that no claim waits for that."""

    def __init__(self, driver: Any, volumes: api.Volumes) -> None:
        self._driver = driver
        self._volumes = volumes
        # By name: the groups whose providers this host may use.
        self._joined: set[str] = set()
        #: By name: why this host does not offer a group that answers.
        self.obstacles: dict[str, str] = {}
        self._logged: set[str] = set()

    def offer(self, groups: Sequence[model.Group]) -> None:
        """Join the providers of the groups that answer, and count the room."""
        obstacles, warnings = {}, set()
        for group in (group for group in groups if group.offered):
            share = _share(group)
            client = self._driver.virtapi.reportclient
            provider = providers.Provider(client, share)
            try:
                self._require_key()
                retry.call(provider.join, providers.Outrun)
                self._joined.add(group.name)
                capacity = retry.call(provider.count, providers.Outrun)
            except (providers.OtherGroup, _NoKey) as error:
                obstacles[group.name] = str(error)
            except Exception as error:
                # What placement had stays true enough until the next try.
                LOG.error('Cannot report disk group %s: %s', group.name, error)
            else:
                if capacity != share.capacity:
                    warnings.add(
                        f'Disk group {group.name} has a capacity of '
                        f'{capacity} GiB, since another host gives that; '
                        'give the same on every host'
                    )
        self._joined -= obstacles.keys()
        self.obstacles = obstacles
        warnings |= {
            f'This host does not offer disk group {name}: {why}'
            for name, why in obstacles.items()
        }
        for warning in sorted(warnings - self._logged):
            LOG.error('%s.', warning)
        self._logged = warnings

    def _require_key(self) -> None:
        if why := ceph_secret.obstacle(
            libvirt_guest.libvirt,
            self._driver._host.get_connection(),
            self._volumes.groups.settings().cluster,
        ):
            raise _NoKey(why)

    def _is_open(self, group: model.Group) -> bool:
        return bool(group.offered) and group.name in self._joined

    def stats(
        self, groups: Iterable[model.Group], keyed: Collection[str]
    ) -> dict[str, str]:
        """:param keyed: the groups whose secret this host has."""
        return {
            offers.key(group.name): offers.Offer(
                _copies(group.offered if self._is_open(group) else ()),
                group.name.lower() in keyed,
                _copies(group.places),
            ).dumps()
            for group in groups
        }

    def add_aggregates(
        self, provider_tree: Any, nodename: str, groups: Iterable[model.Group]
    ) -> None:
        shares = (
            _share(group)
            if self._is_open(group)
            else dataclasses.replace(_share(group), pools=())
            for group in groups
        )
        present = provider_tree.data(nodename).aggregates
        wanted = providers.node_aggregates(present, shares)
        provider_tree.update_aggregates(nodename, wanted)


class _NoKey(exceptions.Error):
    pass


def _share(group: model.Group) -> providers.Share:
    return providers.Share(
        group.name,
        group.stock.total // _GIB,
        -(-group.stock.unpaid // _GIB),
        tuple(place.id for place in group.places if place.id),
    )


def _copies(places: Iterable[model.Place]) -> tuple[int, ...]:
    return tuple(sorted({place.copies for place in places if place.copies}))
