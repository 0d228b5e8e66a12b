"""The copy under a running guest, from a mirror to a mirror."""

import contextlib

import libvirt
import pytest

from nova_serials.groups import spec
from nova_serials.moves import transfer
from nova_serials.moves.hosts import precopy
from nova_serials.moves.move import Move
from nova_serials.replicas.rules import model
from nova_serials.servers.access import contents
from tests.rigs.drives import library
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.guests import bare_guest
from tests.rigs.guests import boot_sector
from tests.rigs.guests import libvirt_events
from tests.rigs.guests import writer
from tests.rigs.kernel import mirrors

SIZE = 100 * MIB
DATA = b'the data of a tenant' * 100_000


@pytest.mark.periodic
def test_each_replica_gets_every_write(scratch_disks, tmp_path_factory):
    scratch_disks(*[220 * MIB] * 2)
    host = mirrors.Host(tmp_path_factory.mktemp('h'))
    host.groups.apply()
    door = host.door
    libvirt_events.start_loop()
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        daemon = enter(bare_guest.daemon_for(host))
        server = bare_guest.Server(
            host, daemon, mirrors.GROUP, SIZE // MIB, DATA, 4, replicas=2
        )
        server.start()
        connection = enter(contextlib.closing(libvirt.open(daemon.uri)))
        domain = connection.lookupByUUIDString(server.id)
        guest = precopy.Guest(libvirt, domain, str(server.console.parent))
        copy = spec.VolumeSpec('copy', mirrors.GROUP, SIZE, replicas=2)
        intake = transfer.Intake(door, {'disk': copy})
        source = contents.idle(door, server.volume, SIZE)
        stream = transfer.Stream({'disk': source}, intake)
        copier = precopy.PreCopy(guest, stream, {'disk': 'vda'}, len, 0, 0)

        with Move(server.id) as move:
            move.reserve(intake)
            before = server.written()
            move.copy(copier)
            move.verify()

        assert not domain.isActive() and server.written() > before

    original = writer.read(server.device, 0, SIZE)
    written = boot_sector.contents(server.written())
    assert original.startswith(written, boot_sector.FIRST * 512)
    assert original.startswith(DATA, 4096)
    for name in (server.volume, 'copy'):
        mirror = library.mirror(door, name)
        assert list(mirror.states.values()) == [model.HEALTHY] * 2
    for replica in mirror.status.replicas:
        device = library.volume(door, replica.volume).device
        # Not in the assertion, whose report would compare them byte by byte.
        is_equal = writer.read(device, model.HEADER_SIZE, SIZE) == original
        assert is_equal
