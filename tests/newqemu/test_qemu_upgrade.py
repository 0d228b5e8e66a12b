"""A USB disk that was shown with 36 characters, when its QEMU is upgraded."""

from nova import context
from nova import objects
import pytest

from nova_serials.disks import hypervisor
from tests.rigs.guests import sightings
from tests.rigs.kernel import kernel_package
from tests.rigs.released import released_record

DISKS = (
    sightings.LocalDisk('root', 1024),
    sightings.LocalDisk('ephemeral', 2048),
)


def make_it_the_releases(host, server, scratch):
    """Leave the domain and the record as the first release makes them."""
    host.daemon.virsh('destroy', server.id)
    xml = host.daemon.virsh('dumpxml', server.id)
    scratch.write_text(released_record.domain(xml))
    host.daemon.virsh('define', scratch)
    released_record.forget_later_keys(
        objects.Instance.get_by_uuid(context.get_admin_context(), server.id)
    )


def test_it_keeps_36_on_the_old_qemu_and_starts_with_20(host, tmp_path):
    cloud = host.cloud
    host.emulator.use_the_machines()
    try:
        assert host.qemu < (9, 1), "this needs the machine's QEMU to be older"
        server = cloud.create_server(DISKS, 'usb')
        make_it_the_releases(host, server, tmp_path / 'domain.xml')
        cloud.hard_reboot(server)
        before = cloud.observe(server)
        cloud.suspend(server)
    finally:
        host.emulator.use_qemu_10()
    assert [d.guest_serial for d in before] == [d.bdm_uuid for d in before]
    assert host.qemu[0] == 10
    assert hypervisor.read(host.daemon.uri)[server.id].qemu_version >= 10**7
    with pytest.raises(kernel_package.RigError, match='longer than 20'):
        host.daemon.virsh('start', server.id)

    cloud.hard_reboot(server)

    after = cloud.observe(server)
    assert sightings.mismatches(after) == []
    assert [d.data_marker for d in after] == [d.data_marker for d in before]
    assert all(d.data_marker for d in after)
