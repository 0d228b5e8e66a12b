"""tools/demo --drain: a drive is emptied under a guest that keeps writing."""

import os
import tempfile

from tests.demo import outcomes
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.guests import bare_guest
from tests.rigs.kernel import kernel_package

_GROUP = 'fast'
_DATA_MIB = 64
_COLUMNS = '-c disk -c free -c layout -c cordoned'


def run(progress, as_json):
    """Drain a drive, print what happened, and return the exit status."""
    if os.geteuid() != 0:
        raise kernel_package.RigError('loop devices need root; use sudo')
    progress(f'Making the RAW group "{_GROUP}" of two loop devices')
    with (
        tempfile.TemporaryDirectory(prefix='serials-') as scratch,
        loop_devices.Host(scratch) as host,
    ):
        os.chmod(scratch, 0o755)
        host.make_group(_GROUP, 'RAW', 512, 512)
        progress('Starting a private libvirtd')
        settings = bare_guest.CONFINED
        with bare_guest.daemon_for(host, qemu_settings=settings) as daemon:
            outcome = _drain(host, daemon, progress)
    return show(outcome, as_json)


def _drain(host, daemon, progress):
    steps = []

    def command(line):
        status, out, err = host.cli(*line.split())
        typed = f'nova-serials {line}'
        steps.append({'command': typed, 'status': status, 'output': out + err})

    progress('Booting a guest that writes numbered sectors')
    data = os.urandom(_DATA_MIB << 20)
    server = bare_guest.Server(host, daemon, _GROUP, 256, data)
    server.start()
    (leaving,) = library.volume(host.door, server.volume).disks
    before = server.written()
    progress(f'Draining {leaving}')
    command(f'group show {_COLUMNS}')
    command(f'group drain {leaving} --rate 100M -c size -c result -c to')
    during = server.written() - before
    command('group apply -f value')
    command(f'group show {_COLUMNS}')
    command(f'group release {leaving}')
    count, intact = server.compare()
    return {
        'steps': steps,
        'acknowledged_writes': count,
        'writes_during_the_drain': during,
        'boots': server.console.read_text().count('^'),
        'data_is_intact': intact,
        'old_drive_is_erased': not loop_devices.holds(leaving, data[:64]),
    }


def show(outcome, as_json):
    checks = {
        'the data differs on the new drive': outcome['data_is_intact'],
        'the old drive still has the data': outcome['old_drive_is_erased'],
        'the guest has restarted': outcome['boots'] == 1,
    }
    summary = (
        f'The guest wrote {outcome["acknowledged_writes"]} sectors, '
        f'{outcome["writes_during_the_drain"]} of them during the '
        f'drain.\nThey are all on the new drive, with its {_DATA_MIB} '
        'MiB of older data.'
    )
    return outcomes.show(outcome, checks, summary, as_json)
