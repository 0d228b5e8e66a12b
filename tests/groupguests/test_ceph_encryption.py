"""A real guest on encrypted disks in Ceph, which never sees what it has."""

import pytest

from nova_serials.flavors import encryption
from tests.groupguests import rig
from tests.groupguests import test_encryption as local
from tests.groupguests import writing
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices


@pytest.fixture
def keyed_host(ceph_host):
    path = encrypted.give_group_secret(ceph_host.drives)
    ceph_host.report()
    yield ceph_host
    path.unlink(missing_ok=True)


def flavor(host, group='ceph'):
    specs = dict.fromkeys(('disk_group:root', 'disk_group:swap'), group)
    return host.flavor(specs | {'disk_group:encrypted': 'true'}, swap=16)


def shown(ceph):
    """Return what the images show of the guest's data and of their keys."""
    heads = [ceph.read(i, 0, encryption.KEY_AREA) for i in ceph.images()]
    texts = (*local.MARKERS, encrypted.HEADER)
    return {text for text in texts for head in heads if text in head}


def test_from_its_build_to_its_delete(keyed_host, ceph, tmp_path):
    host = keyed_host
    server = writing.Server(host, flavor(host))

    assert shown(ceph) == {encrypted.HEADER}
    assert sum(map(ceph.used, ceph.images())) < 32 << 20
    drivers = [disk.find('driver') for disk in server.disks().values()]
    assert [driver.get('discard') for driver in drivers] == ['ignore'] * 2

    local.restart_libvirtd(host)
    server.starts_with_everything()
    server.act('os-stop')
    host.download(server.snapshot(), tmp_path / 'disk')
    head = loop_devices.read(tmp_path / 'disk', 0, len(writing.IMAGE))
    assert head == writing.IMAGE

    host.delete_servers()
    rig.wait_for('the removal', lambda: not ceph.images())
    assert local.server_secrets(host) == []


@pytest.mark.periodic
def test_a_resize_to_a_local_group_and_back(keyed_host, ceph):
    host = keyed_host
    server = writing.Server(host, flavor(host))

    kept = server.count()
    to_vault = {'flavorRef': flavor(host, 'vault')}
    server.starts_with_everything('resize', to_vault)
    server.revert(kept)
    server.starts_with_everything('resize', to_vault)
    server.confirm()
    rig.wait_for('the removal', lambda: not ceph.images())
    assert local.found(host) == set()

    server.starts_with_everything('resize', {'flavorRef': flavor(host)})
    server.confirm()
    assert shown(ceph) == {encrypted.HEADER}


@pytest.mark.periodic
def test_without_the_groups_secret_a_host_stops_no_guest(keyed_host):
    host = keyed_host
    server = writing.Server(host, flavor(host))

    encrypted.give_group_secret(host.drives, digit='8')
    host.report()

    server.act('reboot', {'type': 'HARD'})
    assert 'is wrong' in server.next_fault()
    server.keeps_writing()
