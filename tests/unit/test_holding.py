"""Who may take a server's shared disks, and what its XML then names."""

from lxml import etree
import pytest

from nova_serials.groups import naming
from nova_serials.groups.pools.shared import record as records
from nova_serials.host.qemu.access import Access
from nova_serials.host.qemu.access import Cluster
from nova_serials.host.qemu.access import Kind
from nova_serials.servers import holding
from nova_serials.servers import saved_xml

SERVER = '11111111-2222-4333-8444-555555555555'
HOSTS = ('old', 'new', 'third')


def takers(host='old', status=None, **more):
    """Return who may take the disks to evacuate, and who for other tasks."""
    last = status and holding.Evacuation('new', status)
    server = holding.Whereabouts(host, evacuation=last, **more)
    return tuple(
        [each for each in HOSTS if holding.may_take(each, server, evacuating)]
        for evacuating in (True, False)
    )


def test_with_no_evacuation_only_the_servers_host_may():
    assert takers() == takers(rebuilding=True) == ([], ['old'])
    assert takers(None) == takers(deleted=True) == ([], [])


def test_an_evacuation_keeps_the_old_host_away():
    assert takers(status='pre-migrating', rebuilding=True) == (['new'], [])
    assert takers('new', 'done') == (['new'], ['new'])


def test_an_evacuation_continues_when_the_old_host_returns():
    assert takers(status='completed', rebuilding=True)[0] == ['new']


def test_the_old_host_may_after_an_evacuation_that_failed_or_was_reset():
    assert takers(status='failed', rebuilding=True) == ([], ['old'])
    assert takers(status='pre-migrating')[1] == ['old']


def entry(generation, state, disk='disk', group='Ceph'):
    name = naming.Owner(SERVER, generation * 8, disk).volume
    image = records.Image.new(name, 'two', 2)
    return records.Entry(name, group, 1 << 30, image, 1, 'old', state=state)


WANTED = holding.disks_in([entry('f', records.CURRENT)])


def test_a_disk_that_is_being_filled_is_never_present():
    assert holding.inherited([entry('a', records.FILLING)], WANTED) == {}


def test_a_kept_disk_does_only_where_there_is_no_current_one():
    current, kept = entry('a', records.CURRENT), entry('b', records.KEPT)

    assert holding.disks_in([kept]) == holding.inherited([kept], {}) == {}
    assert holding.inherited([kept], WANTED)['disk'].name == kept.name
    (disk,) = holding.inherited([current, kept], WANTED).values()
    assert (disk.name, disk.group, disk.replicas) == (current.name, 'ceph', 2)


def test_so_does_a_disk_in_a_group_that_the_flavor_has_left():
    new = entry('a', records.CURRENT)
    old = entry('b', records.CURRENT, group='left')

    assert holding.inherited([old], {}) == {}
    assert holding.inherited([old], WANTED)['disk'].name == old.name
    assert holding.inherited([new, old], WANTED)['disk'].name == new.name


ROOT = entry('a', records.CURRENT)
XML = f"""<domain><uuid>{SERVER}</uuid><devices>
  <disk><source protocol='rbd' name='{ROOT.image.place}'>
    <host name='m1' port='3300'/></source><serial>s</serial></disk>
  <disk><source protocol='rbd' name='vms/{SERVER}_disk.swap'/></disk>
</devices></domain>"""


def updated(place=ROOT.image.place, monitor='m1'):
    cluster = Cluster(monitors=((monitor, 3300),))
    access = Access(ROOT.name, ROOT.size, Kind.RBD, place, cluster=cluster)
    return saved_xml.updated(XML, {'disk': access})


def test_xml_that_is_current_stays_as_it_is():
    assert updated() == XML


@pytest.mark.parametrize(
    ('place', 'monitor'), [('one/other', 'm1'), (ROOT.image.place, 'm2')]
)
def test_xml_gets_the_present_image_and_monitors(place, monitor):
    domain = etree.fromstring(updated(place, monitor))

    assert domain.xpath('//@name | //serial/text()') == [
        *(place, monitor, 's'),
        f'vms/{SERVER}_disk.swap',
    ]
