"""The copy under a running guest, on QEMU 10 and libvirt 11.3."""

import pathlib
from unittest import mock

from nova import context
from nova import objects
import nova.conf

from nova_serials.host.qemu import block_jobs
from nova_serials.moves import transfer
from nova_serials.moves.hosts import precopy_note
from nova_serials.moves.move import Move
from nova_serials.servers.access import disk_files
from nova_serials.servers.access import endpoints
from nova_serials.virt.grouped.cold import precopy
from tests.rigs.drives import loop_devices
from tests.rigs.guests import sightings

GIB = 1 << 30


def test_a_guest_powers_off_and_its_copy_is_equal(host):
    server = host.cloud.create_server(
        [sightings.LocalDisk('root', 1024, 'system')]
    )
    host.cloud.observe(server)
    admin = context.get_admin_context()
    instance = objects.Instance.get_by_uuid(admin, server.id)
    instances = nova.conf.CONF.instances_path
    home = pathlib.Path(instances, server.id)
    incoming = disk_files.Incoming(server.id, '0' * 8, {'disk': GIB})
    intake = transfer.Intake(
        None, {}, incoming, lambda: disk_files.Files(instances, 'raw')
    )
    stream = transfer.Stream({'disk': endpoints.Endpoint(GIB, None)}, intake)
    copier = precopy.copier(
        host.cloud.compute.driver, instance, stream, 300, 5
    )
    defined = host.daemon.virsh('dumpxml', server.id, '--inactive')
    # Only a guest that ignores the button is paused in this way.
    by_force = mock.patch.object(block_jobs.Copy, 'pause')

    with Move(server.id) as move, by_force as pause:
        move.reserve(intake)
        move.copy(copier)
        move.verify()

    pause.assert_not_called()
    assert host.daemon.virsh('domstate', server.id).strip() == 'shut off'
    assert host.daemon.virsh('dumpxml', server.id, '--inactive') == defined
    assert not precopy_note.load(str(home))
    (copy,) = home.glob('incoming-*/disk.raw')
    compare = ('qemu-img', 'compare', '-f', 'qcow2', '-F', 'raw')
    loop_devices.run(*compare, home / 'disk', copy)
    assert copy.stat().st_blocks * 512 < GIB // 10
