"""A Nova guest on a mirrored LVM group, inside the kernel rig's guest."""

# For its imports, which must come before anything else.
from tests.groupguests import rig  # isort: skip

import re
import sys
import time

from nova_serials.replicas import model
from tests.rigs import failure_page
from tests.rigs import kernel_devices
from tests.rigs import loop_devices
from tests.rigs import mirrors
from tests.rigs import tiny_guest

MIB = 1 << 20
_START, _BLOCK = 100 * MIB, 4096
_WRITER = f"""#!/bin/sh
n=0
while printf '%-{_BLOCK}s' "block $n" | dd of=/dev/vda bs={_BLOCK} \\
    seek=$(({_START // _BLOCK} + n)) iflag=fullblock conv=fsync 2>/dev/null
do
    n=$((n + 1))
    echo "written $n."
    sleep 1
done
echo "a write has failed"
"""


def ask(what):
    print(what, flush=True)
    sys.stdin.readline()


def written(server):
    console = server.console()
    assert 'has failed' not in console
    return max(map(int, re.findall(r'written (\d+)\.', console)), default=0)


def goes_on_writing(server):
    def advanced():
        time.sleep(2)
        return written(server) > before + 1

    before = written(server)
    kernel_devices.wait_for(advanced, 'the guest to write', 900)


def boot(host, image):
    parts = {
        'kernel_id': host.upload(host.cloud._extract('vmlinuz'), 'aki'),
        'ramdisk_id': host.upload(host.cloud._extract('initrd'), 'ari'),
        'os_command_line': tiny_guest.KERNEL_ARGUMENTS,
    }
    flavor = host.flavor(
        {'disk_group:root': mirrors.GROUP, 'disk_group:replicas': '2'}
    )
    return host.boot(host.upload(image, **parts), flavor, _WRITER)


def main(drives):
    image = b'the image ' * MIB
    with rig.running(drives) as host:
        server = boot(host, image)
        goes_on_writing(server)
        (mirror,) = drives.sets.sets()
        drive = mirrors.replica_on(mirror, '/dev/vda').drive

        ask('kill')
        goes_on_writing(server)
        (look,) = failure_page.blocks(1)
        seen = failure_page.follow(look, drives)
        assert re.search(rf'/dev/vda .* {drive} .* failed .* first', seen), (
            seen
        )
        assert re.search(rf'degraded .* {server.id} .* disk', seen), seen
        give_up, claim = failure_page.blocks(2)
        failure_page.follow(give_up, drives, DRIVE=drive)
        ask('swap')
        kernel_devices.wait_for(
            lambda: 'claim' in [s.action for s in drives.groups.plan().steps],
            'the new drive',
        )
        failure_page.follow(claim, drives)
        (repair,) = failure_page.blocks(3)
        failure_page.follow(repair, drives, MIRROR=mirror.name)
        goes_on_writing(server)

        count = written(server)
        (mirror,) = drives.sets.sets()
        assert list(mirror.states.values()) == [model.HEALTHY] * 2
        assert drives.states() == [(mirror.name, 'ready')]
        blocks = b''.join(
            f'block {n}'.encode().ljust(_BLOCK) for n in range(count)
        )
        for replica in mirror.status.replicas:
            device = drives.groups.get(replica.volume).device
            # The guest's own marker is in the first KiB.
            start = model.HEADER_SIZE + 1024
            assert (
                loop_devices.read(device, start, len(image) - 1024)
                == image[1024:]
            )
            start = model.HEADER_SIZE + _START
            assert loop_devices.read(device, start, len(blocks)) == blocks
        print(f'intact {count}', flush=True)


if __name__ == '__main__':
    try:
        main(mirrors.Host('/srv/mirrors', 'LVM'))
    finally:
        # Nova's own would log a failure to nowhere.
        sys.excepthook = sys.__excepthook__
