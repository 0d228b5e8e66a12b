"""A Nova guest on a mirrored LVM group, inside the kernel rig's guest."""

# For its imports, which must come before anything else.
from tests.groupguests import rig  # isort: skip

import os
import re
import sys
import time
import traceback

from nova_serials.replicas.rules import model
from tests.rigs import failure_page
from tests.rigs.drives import library
from tests.rigs.guests import boot_sector
from tests.rigs.guests import writer
from tests.rigs.kernel import kernel_devices
from tests.rigs.kernel import mirrors


def ask(what):
    print(what, flush=True)
    sys.stdin.readline()


def keeps_writing(server):
    """Return the number of the guest's writes, once it has made some more."""

    def advanced():
        time.sleep(1)
        count = boot_sector.written(server.console())
        return count > before + 2 and count

    before = boot_sector.written(server.console())
    return kernel_devices.wait_for(advanced, 'the guest to write', 600)


def main(drives, host):
    image = boot_sector.image() + b'the image ' * 102400
    specs = {'disk_group:root': mirrors.GROUP, 'disk_group:replicas': '2'}
    server = host.boot(host.upload(image), host.flavor(specs))
    keeps_writing(server)
    (mirror,) = drives.door.overview().mirrors
    drive = mirrors.replica_on(mirror, '/dev/vda').drive

    ask('kill')
    keeps_writing(server)
    (look,) = failure_page.blocks(1)
    seen = failure_page.follow(look, drives)
    assert re.search(rf'/dev/vda .* {drive} .* failed .* first', seen), seen
    assert re.search(rf'degraded .* {server.id} .* disk', seen), seen
    discard, claim = failure_page.blocks(2)
    failure_page.follow(discard, drives, DRIVE=drive)
    ask('swap')
    kernel_devices.wait_for(
        lambda: 'claim' in [s.action for s in drives.groups.plan().steps],
        'the new drive',
    )
    failure_page.follow(claim, drives)
    (repair,) = failure_page.blocks(3)
    failure_page.follow(repair, drives, MIRROR=mirror.name)

    count = keeps_writing(server)
    (mirror,) = drives.door.overview().mirrors
    assert list(mirror.states.values()) == [model.HEALTHY] * 2
    assert drives.states() == [(mirror.name, 'ready')]
    expected = {
        0: image,
        boot_sector.FIRST * 512: boot_sector.contents(count),
    }
    for replica in mirror.status.replicas:
        device = library.volume(drives.door, replica.volume).device
        for offset, data in expected.items():
            assert (
                writer.read(device, model.HEADER_SIZE + offset, len(data))
                == data
            )
    print(f'intact {count}', flush=True)


if __name__ == '__main__':
    drives = mirrors.Host('/srv/mirrors', 'LVM')
    # The power is cut next, and a shutdown takes long under emulation.
    try:
        running = rig.running(drives)
        main(drives, running.__enter__())
    except BaseException:
        os.write(2, traceback.format_exc().encode())
        os._exit(1)
    os._exit(0)
