"""The private libvirtd must share nothing with another on the machine."""

import tempfile

from tests.rigs.guests import libvirtd

DOMAIN = """
<domain type="qemu">
  <name>mine</name><memory>65536</memory><os><type>hvm</type></os>
</domain>
"""


def test_two_daemons_run_side_by_side(tmp_path):
    (tmp_path / 'domain.xml').write_text(DOMAIN)
    with (
        tempfile.TemporaryDirectory(prefix='serials-') as directory,
        libvirtd.Libvirtd(f'{directory}/a') as first,
        libvirtd.Libvirtd(f'{directory}/b') as second,
    ):
        first.virsh('define', tmp_path / 'domain.xml')

        assert first.virsh('list', '--all', '--name').split() == ['mine']
        assert second.virsh('list', '--all', '--name').split() == []
