"""What a command needs of libvirt when it runs in Nova's container."""

import pathlib
import sys
import tempfile

import pytest

from nova_serials import exceptions
from nova_serials.disks import hypervisor
from nova_serials.host.qemu import libvirt_login
from tests.groupguests import writing
from tests.rigs.drives import loop_devices
from tests.rigs.guests import libvirtd

AUTH = """[credentials-default]
authname=nova
password={}

[auth-libvirt-default]
credentials=default
"""


def test_novas_password_is_used(monkeypatch):
    with (
        tempfile.TemporaryDirectory(prefix='serials-') as directory,
        libvirtd.Libvirtd(directory) as daemon,
    ):
        daemon.ask_for_password('nova', 'right')
        passwords = pathlib.Path(directory, 'auth & more.conf')
        monkeypatch.setattr(libvirt_login, '_PASSWORDS', str(passwords))

        def read():
            return hypervisor.read(libvirt_login.as_nova(f'{daemon.uri}-ro'))

        with pytest.raises(exceptions.Error, match='authentication failed'):
            read()
        passwords.write_text(AUTH.format('wrong'))
        with pytest.raises(exceptions.Error, match='authentication failed'):
            read()
        passwords.write_text(AUTH.format('right'))
        assert read() == {}


def test_a_guest_is_seen_without_its_process(host):
    server = writing.Server(host, host.grouped)
    ask = (
        'import sys; from nova_serials.host.devices import usage; '
        'print(usage.user_of(sys.argv[1]))'
    )

    def user():
        return loop_devices.run(
            *('unshare', '--pid', '--fork', '--mount-proc', 'sh', '-ec'),
            'mount --bind "$0" /run/libvirt; exec "$@"',
            host.directory / 'run/libvirt',
            *(sys.executable, '-c', ask, device),
        ).strip()

    device = server.root.resolve()
    assert user() == f'open in guest {server.id}'
    host.daemon.virsh('destroy', server.id)
    assert user() == 'None'
