"""The group's drive has sectors of 4096 bytes."""

from tests.groupguests import rig
from tests.rigs.drives import loop_devices
from tests.rigs.guests import tiny_guest

SCRIPT = """#!/bin/sh
printf small | dd of=/dev/vda bs=512 seek=200001 conv=sync oflag=direct
echo "sectors: $(cat /sys/block/vda/queue/logical_block_size)."
"""


def test_a_guest_has_sectors_of_512_bytes_on_any_drive(host):
    image = host.upload(tiny_guest.image().read_bytes())
    server = host.boot(image, script=SCRIPT)
    rig.wait_for('the script', lambda: 'sectors: ' in server.console())

    assert loop_devices.run('blockdev', '--getss', server.root) == '4096\n'
    assert 'sectors: 512.' in server.console()
    assert loop_devices.read(server.root, 200001 * 512, 5) == b'small'
