"""A shared group's provider in placement, which all its hosts keep together.

The provider follows from the group's name, so one name is one group in the
whole cloud. Aggregates carry all that the hosts must agree on:

* One for each pool. The provider is in those of its pools, and shares its room
  with the hosts in them. A host whose pools are all others has another group.
* One for each ``capacity``, with the hosts whose files give it. The total
  falls only when no host gives it any more, so the largest counts.

A host that cannot use the group leaves the pools' aggregates, and writes
nothing. No host ever deletes the provider.

Nova's provider tree is not used for it: a conflict there would fail the
host's whole report, and Nova 31 deletes what a tree lacks.
"""

from collections.abc import Collection
from collections.abc import Iterable
import dataclasses
import http
from typing import Any
import uuid

from nova_serials import exceptions
from nova_serials.flavors import flavor_specs

_NAMESPACE = uuid.UUID('d15c6a0b-5e71-4a15-8000-000000000000')
# Each of our uuids begins so. That tells them from an operator's aggregates.
_OURS = str(_NAMESPACE)[:19]
_VERSION = '1.26'
_SHARES = 'MISC_SHARES_VIA_AGGREGATE'
# Lowered below an allocation, it would make that instance's moves fail.
_MAX_UNIT = 2**31 - 1


class OtherGroup(exceptions.Error):
    """Placement has a group of this name on other pools."""


class Outrun(exceptions.Error):
    """Another host, or a claim, has changed the provider meanwhile."""


@dataclasses.dataclass(frozen=True)
class Share:
    """A shared group as one host sees it. Sizes are gigabytes times copies."""

    name: str
    capacity: int
    #: What no flavor pays for. It is read from the group, so all hosts agree.
    unpaid: int = 0
    #: Their ids in the whole cloud. Empty while this host cannot use them.
    pools: tuple[str, ...] = ()

    @property
    def resource_class(self) -> str:
        return flavor_specs.resource_class(self.name)

    @property
    def provider(self) -> str:
        return self._uuid('provider')

    @property
    def aggregates(self) -> set[str]:
        return {self._uuid(f'pool {pool}') for pool in self.pools}

    def giving(self, capacity: int) -> str:
        """Return the aggregate of the hosts that give this capacity."""
        return self._uuid(f'capacity {capacity}')

    def _uuid(self, what: str) -> str:
        made = uuid.uuid5(_NAMESPACE, f'{self.resource_class} {what}')
        return _OURS + str(made)[len(_OURS) :]


def inventory(total: int, offered: int, used: int) -> dict[str, Any]:
    """Never offer less than is allocated.

    Placement would refuse to hand those allocations to a migration, and so
    keep the instances on a group that is to be emptied.
    """
    total = max(total, used, 1)
    return {
        'total': total,
        'reserved': total - max(offered, used),
        'min_unit': 1,
        'max_unit': _MAX_UNIT,
        'step_size': 1,
        'allocation_ratio': 1.0,
    }


def node_aggregates(
    present: Collection[str], shares: Iterable[Share]
) -> set[str]:
    """Return those that a host's own provider is to be in."""
    wanted = {each for each in present if not each.startswith(_OURS)}
    for share in shares:
        wanted |= share.aggregates
        # Or another host would lower the total while this one is cut off.
        if share.pools or share.giving(share.capacity) in present:
            wanted.add(share.giving(share.capacity))
    return wanted


class Provider:
    """:param client: Nova's client of placement."""

    def __init__(self, client: Any, share: Share) -> None:
        self._client = client
        self._share = share
        self._url = f'/resource_providers/{share.provider}'

    def join(self) -> None:
        """Make the provider or add our pools to it, unless that is done."""
        share = self._share
        url = f'{self._url}/aggregates'
        answer = self._client.get(url, version=_VERSION)
        if answer.status_code == http.HTTPStatus.NOT_FOUND:
            new = {'uuid': share.provider, 'name': f'disk_group:{share.name}'}
            self._ask('post', '/resource_providers', new)
            answer = self._client.get(url, version=_VERSION)
        found = _body(answer)
        present = set(found['aggregates'])
        if share.aggregates <= present:
            return
        if not present & share.aggregates and any(
            each.startswith(_OURS) for each in present
        ):
            raise OtherGroup(
                'other hosts have a group of this name on other pools or '
                'another cluster; rename one. If that group is gone, run '
                f'"openstack resource provider delete {share.provider}"'
            )
        traits = self._ask('get', f'{self._url}/traits')['traits']
        shares = found | {'traits': sorted({*traits, _SHARES})}
        del shares['aggregates']
        found = self._ask('put', f'{self._url}/traits', shares)
        del found['traits']
        every = sorted(present | share.aggregates)
        self._ask('put', url, found | {'aggregates': every})

    def count(self) -> int:
        """Bring the inventory up to date, and return the capacity in force."""
        share, url = self._share, f'{self._url}/inventories'
        name = share.resource_class
        found = self._ask('get', url)
        old = found['inventories'].get(name)
        capacity = share.capacity
        if old and old['total'] > capacity and self._is_given(old['total']):
            capacity = old['total']
        used = self._ask('get', f'{self._url}/usages')['usages'].get(name, 0)
        new = inventory(capacity, capacity - share.unpaid, used)
        if new != old:
            if not old:
                self._ask('put', f'/resource_classes/{name}', None)
            found['inventories'][name] = new
            self._ask('put', url, found)
        return capacity

    def _is_given(self, capacity: int) -> bool:
        url = f'/resource_providers?member_of={self._share.giving(capacity)}'
        return bool(self._ask('get', url)['resource_providers'])

    def _ask(self, verb: str, url: str, *body: Any) -> Any:
        return _body(getattr(self._client, verb)(url, *body, version=_VERSION))


def _body(answer: Any) -> Any:
    if answer.status_code == http.HTTPStatus.CONFLICT:
        raise Outrun(answer.text)
    if not answer:
        raise exceptions.Error(
            f'placement answers {answer.status_code}: {answer.text}'
        )
    return answer.json() if answer.content else None
