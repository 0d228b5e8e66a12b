"""What the recovery of a live migration reads from two real libvirts.

The cloud's QEMU is not root, and so cannot migrate with post-copy.
"""

import tests.rigs.guests.real_guests  # noqa: F401

# isort: split
import contextlib
import os
import pathlib
import subprocess
import tempfile
import types
import uuid

import libvirt
from nova import exception
from nova import objects
from nova.virt.libvirt import guest as libvirt_guest
import pytest

from nova_serials.host import retry
from nova_serials.moves.hosts.live_plans import Guest
from nova_serials.virt.grouped.live import live_guest
from tests.rigs.guests import libvirtd
from tests.rigs.guests import new_qemu

pytestmark = pytest.mark.periodic

_DOMAIN = """<domain type='qemu'
    xmlns:q='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>{id}</name><uuid>{id}</uuid><memory unit='MiB'>128</memory>
  <os><type arch='x86_64' machine='pc'>hvm</type></os>
  <devices><controller type='usb' model='none'/></devices>
  <q:commandline>
    <q:arg value='-device'/>
    <q:arg value='loader,file={noise},addr=0x1000000,force-raw=on'/>
  </q:commandline>
</domain>"""


class Pair:
    """A guest whose memory takes a minute and a half to migrate."""

    def __init__(self, stack, source, destination):
        self._stack, self.source, self.destination = stack, source, destination
        self.id = str(uuid.uuid4())
        noise, xml = source.directory / 'noise', source.directory / 'xml'
        noise.write_bytes(os.urandom(90 << 20))
        xml.write_text(_DOMAIN.format(id=self.id, noise=noise))
        source.virsh('define', xml)
        source.virsh('start', self.id)

    def migrate(self):
        job = subprocess.Popen(
            [
                *('virsh', '-c', self.source.uri, 'migrate', self.id),
                *(self.destination.uri, 'tcp://127.0.0.1', '--live', '--p2p'),
                *('--persistent', '--undefinesource', '--postcopy'),
                *('--bandwidth=1', '--postcopy-bandwidth=1'),
            ]
        )
        self._stack.callback(job.wait)
        self._stack.callback(job.kill)
        self.becomes(Guest.MIGRATING, Guest.MIGRATING)
        assert retry.until(
            lambda: 'Memory pro' in self.source.virsh('domjobinfo', self.id),
            60,
        )

    def switch_to_post_copy(self):
        self.source.virsh('migrate-postcopy', self.id)
        self.becomes(Guest.MIGRATING, Guest.POST_COPY)

    def _look(self, daemon):
        def get_guest(instance):
            for domain in connection.listAllDomains():
                if domain.UUIDString() == instance.uuid:
                    return libvirt_guest.Guest(domain)
            raise exception.InstanceNotFound(instance_id=instance.uuid)

        host = types.SimpleNamespace(get_guest=get_guest)
        driver = types.SimpleNamespace(_host=host)
        arriving = daemon is self.destination
        with contextlib.closing(libvirt.open(daemon.uri)) as connection:
            return live_guest.look(driver, self.id, arriving).guest

    def becomes(self, *expected):
        def seen():
            return self._look(self.source), self._look(self.destination)

        assert retry.until(lambda: seen() == expected, 120), seen()


@pytest.fixture(params=['9.0', '11.3'])
def pair(request, monkeypatch):
    objects.register_all()
    monkeypatch.setattr(libvirt_guest, 'libvirt', libvirt)
    unpacked = new_qemu.libvirt_11() if request.param == '11.3' else None
    with contextlib.ExitStack() as stack:

        def start(name, *prefix):
            script = f'hostname {name} && ip link set lo up && exec "$@"'
            daemon = libvirtd.Libvirtd(
                pathlib.Path(home, name),
                settings={'host_uuid': str(uuid.uuid4())},
                prefix=[*prefix, 'unshare', '--uts', 'sh', '-c', script, 'sh'],
                unpacked=unpacked,
                respawn=True,
            )
            return stack.enter_context(daemon)

        home = stack.enter_context(tempfile.TemporaryDirectory(dir='/var/tmp'))
        source = start('a', 'unshare', '--net')
        network = f'--net=/proc/{source.pid}/ns/net'
        yield Pair(stack, source, start('b', 'nsenter', network))


def test_deaths_during_the_copy_leave_no_domain_on_the_destination(pair):
    pair.migrate()
    pair.destination.crash_guest(pair.id)
    pair.becomes(Guest.RUNNING, Guest.ABSENT)

    pair.migrate()
    pair.source.crash()
    pair.becomes(Guest.RUNNING, Guest.ABSENT)

    pair.migrate()
    pair.source.crash_guest(pair.id)
    pair.becomes(Guest.STOPPED, Guest.ABSENT)


def test_a_death_in_post_copy_leaves_one_there(pair):
    pair.migrate()
    pair.switch_to_post_copy()

    pair.destination.crash_guest(pair.id)

    pair.becomes(Guest.POST_COPY, Guest.STOPPED)


def test_a_destination_survives_its_source_in_post_copy(pair):
    pair.migrate()
    pair.switch_to_post_copy()

    pair.source.crash_guest(pair.id)

    pair.becomes(Guest.STOPPED, Guest.POST_COPY)
    pair.destination.virsh('destroy', pair.id)
    pair.becomes(Guest.STOPPED, Guest.STOPPED)
