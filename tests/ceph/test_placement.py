"""The group's room is counted once, in gigabytes times copies."""

import pytest

from tests.ceph import guests
from tests.cloud.matrix import kinds
from tests.cloud.matrix import subject
from tests.rigs.cloud import ceph
from tests.rigs.cloud import node
from tests.rigs.cloud import server


def has_figures(cloud, **expected):
    placement = cloud.client.placement
    path = f'/resource_providers/{guests.provider(cloud)["uuid"]}'

    def are_right():
        found = placement.get(f'{path}/inventories/{guests.RESOURCE_CLASS}')
        used = placement.get(f'{path}/usages').json()['usages']
        figures = found.json() | {'used': used[guests.RESOURCE_CLASS]}
        assert {name: figures[name] for name in expected} == expected

    subject.eventually(are_right)


def test_the_figures_follow_the_servers_of_both_hosts(stage):
    cloud = stage.cloud
    has_figures(cloud, total=100, reserved=0, used=0)

    three, two = stage.boot(guests.ROOT, guests.TWO_COPIES)
    has_figures(cloud, total=100, reserved=0, used=5)
    assert [name.partition('/')[0] for name in two.images()] == ['copies2']

    # No flavor pays for the second image.
    three.command('replica', 'remove', three.volume())
    cloud.hosts['host2'].restart('nova-compute')
    has_figures(cloud, total=100, reserved=2, used=5)

    # 94 are too many, though each host alone would seem to have them.
    specs = ceph.specs(
        {'disk_group:root': guests.GROUP, 'disk_group:replicas': '2'}, 47, 0, 0
    )
    flavor = cloud.client.create_flavor(
        three.id, kinds.RAM_MIB, 47, specs=specs
    )
    large = server.Server(cloud.client, 'large', three.image, flavor)
    with pytest.raises(node.CloudError, match='No valid host'):
        large.wait()
    large.delete()

    three.delete()
    three.leaves_nothing()
    has_figures(cloud, total=100, reserved=0, used=2)
