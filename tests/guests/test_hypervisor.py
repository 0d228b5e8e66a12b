"""``disk audit`` reads a real libvirtd as it reads libvirt's test driver."""

from nova_serials.disks import hypervisor
from tests.db import servers
from tests.rigs.guests import libvirtd

UUID = 'aaaaaaaa-1111-4111-8111-111111111111'
SERIAL = 'bbbbbbbb-2222-4222-8222-222222222222'


def test_reads_stopped_and_running_domains(short_tmp_path):
    image = short_tmp_path / f'{UUID}_disk'
    image.write_bytes(bytes(1 << 20))
    xml = servers.domain_xml(
        UUID, [(image, 'vda', SERIAL)], copied={'nova_serials:disk': 'text'}
    )
    definition = short_tmp_path / 'domain.xml'
    definition.write_text(
        xml.replace('"test"', '"qemu"').replace('>1024<', '>32768<')
    )

    with libvirtd.Libvirtd(short_tmp_path / 'libvirt') as daemon:
        daemon.virsh('define', definition)
        stopped = hypervisor.read(daemon.uri)[UUID]
        daemon.virsh('start', '--paused', UUID)
        running = hypervisor.read(daemon.uri, [UUID])[UUID]

    assert (stopped.running, running.running) == (False, True)
    assert stopped.domain == running.domain
    assert running.domain.local_disks['disk'].serial == SERIAL
    assert running.domain.copied == {'disk': 'text'}
