"""Backups of real guests, in a real restic repository."""

import stat

from nova import context
from nova import objects
import pytest

from nova_serials.identity import record
from nova_serials.servers import backup_traces
from tests.groupguests import rig
from tests.groupguests import writing
from tests.groupguests.backing_up import Held
from tests.groupguests.backing_up import flavor
from tests.groupguests.backing_up import home_of
from tests.groupguests.backing_up import is_clean
from tests.groupguests.backing_up import scratch_servers
from tests.groupguests.backing_up import stored
from tests.groupguests.backing_up import writes_in

GIB = 1 << 30
periodic = pytest.mark.periodic


@pytest.fixture(autouse=True)
def place(host, tmp_path):
    with host.with_backups(tmp_path) as place:
        yield place


@pytest.mark.main_path
def test_a_backup_has_one_instant_of_a_guest_that_keeps_writing(host):
    server = writing.Server(host, flavor(host, 'fast', swap=0))
    before = server.count()
    held = Held(host, server)
    after = server.count() + 1
    server.keeps_writing()
    sockets = home_of(host, server) / backup_traces.SOCKETS
    assert stat.S_IMODE(sockets.stat().st_mode) == 0o700

    backup = held.finish()

    assert stored(server).backups() == [backup]
    assert before <= writes_in(server, backup) <= after < server.count()
    instance = objects.Instance.get_by_uuid(
        context.get_admin_context(), server.id
    )
    serial = record.load(instance.system_metadata)['disk'].serial
    assert [(d.name, d.serial, d.size) for d in backup.disks] == [
        ('disk', serial, GIB)
    ]
    assert not backup.frozen
    assert is_clean(host, server)
    server.has_lost_nothing()


def test_a_backup_fails_and_its_guest_continues(host):
    server = writing.Server(host, flavor(host, 'fast'))

    held = Held(host, server)
    (scratch,) = scratch_servers()
    scratch.kill()
    assert 'scratch room' in str(held.outcome())
    assert is_clean(host, server)
    server.has_lost_nothing()

    held = Held(host, server)
    server.starts_with_everything()
    assert 'has given way' in str(held.outcome())
    assert stored(server).backups() == []
    assert is_clean(host, server)


@periodic
def test_a_backup_outlives_libvirtd(host):
    server = writing.Server(host, flavor(host, 'vault', encrypted=True))
    before = server.count()
    held = Held(host, server)
    after = server.count() + 1

    host.daemon.crash()
    host.reconnect()
    server.keeps_writing()

    assert before <= writes_in(server, held.finish()) <= after
    host.report()
    rig.wait_for('the removal of its nodes', lambda: is_clean(host, server))
    server.starts_with_everything()


@periodic
def test_a_tenants_operations_end_a_backup(host):
    server = writing.Server(host, flavor(host, 'pair'))
    other = flavor(host, 'pair', swap=8)

    held = Held(host, server)
    server.act('resize', {'flavorRef': other})
    assert server.settle() == 'VERIFY_RESIZE'
    assert 'has given way' in str(held.outcome())
    server.confirm()
    journal = host.compute.driver._journal
    rig.wait_for('the move to end', lambda: not journal.entries(server.id))

    held = Held(host, server)
    host.delete_servers()
    assert 'has given way' in str(held.outcome())
    assert not scratch_servers()
