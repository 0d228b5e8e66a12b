"""``doctor``'s check of the key that a real libvirt keeps for Ceph."""

import tempfile
import uuid

import pytest

from nova_serials.health import shared_checks
from nova_serials.host.qemu.access import Cluster
from tests.rigs.guests import libvirtd


@pytest.mark.periodic
def test_only_a_secret_with_a_value_will_do(tmp_path):
    secret, xml = str(uuid.uuid4()), tmp_path / 'secret.xml'

    def status(secret_uuid=secret):
        cluster = Cluster('', 'nova', secret_uuid)
        return shared_checks._secret(daemon.uri, cluster)[1]

    with (
        tempfile.TemporaryDirectory() as directory,
        libvirtd.Libvirtd(directory) as daemon,
    ):
        assert (status(), status('')) == ('failed', 'failed')
        for private in 'no', 'yes':
            xml.write_text(
                f'<secret private="{private}"><uuid>{secret}</uuid>'
                '<usage type="ceph"><name>nova</name></usage></secret>'
            )
            daemon.virsh('secret-define', xml)
            # libvirt does not say whether a private one has a value.
            assert status() == ('failed' if private == 'no' else 'ok')
            daemon.virsh('secret-set-value', secret, 'a2V5')
            assert status() == 'ok'
            daemon.virsh('secret-undefine', secret)
