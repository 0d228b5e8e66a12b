"""tools/demo --backup: a server outlives the host that had its disk."""

import datetime
import time
from xml.etree import ElementTree

from tests.demo import lost_host
from tests.demo import outcomes
from tests.rigs.cloud import backups
from tests.rigs.cloud import node
from tests.rigs.cloud import writer
from tests.rigs.drives import loop_devices

_SECTORS = 50


def run(progress, as_json):
    """Back up and evacuate, print what happened, and return the status."""
    progress('Starting a cloud of two hosts; this takes a minute')
    with lost_host.new_cloud(with_backups=True) as (cloud, scratch):
        outcome = play(cloud, scratch, progress)
    return show(outcome, as_json)


def play(cloud, scratch, progress):
    terminal, new = lost_host.Terminal(cloud), cloud.hosts['host2']

    def serial():
        domain = ElementTree.fromstring(server.virsh('dumpxml'))
        return domain.findtext('devices/disk/target[@dev="vda"]/../serial')

    def has_backup_after(moment):
        return any(
            datetime.datetime.strptime(each, '%Y-%m-%dT%H:%M:%S%z').timestamp()
            > moment
            for each in backups.times(new, server.id)
        )

    def read(place, offset, size):
        path = new.run('realpath', place).stdout.strip()
        return loop_devices.read(new.path(path), offset, size)

    progress('Booting a guest on host1 that writes numbered sectors')
    server = writer.Writer(cloud, scratch, backups.specs('1m', 1, 0, 0))
    serial_before = serial()
    while (saved := server.keeps_writing('host1')) < _SECTORS:
        pass

    progress('Waiting for its backup, which host1 takes every minute')
    now = time.time()
    node.wait_until(lambda: has_backup_after(now), 'a backup', interval=5)
    terminal.nova_serials('host1', f'backup list {server.id}')

    written = lost_host.evacuate(server, progress)
    # Before the guest could write a lost sector again.
    is_intact = server.is_intact(saved, read)
    events = terminal.openstack(f'server event list {server.id} -c Action')
    return {
        'steps': terminal.steps,
        'serial_before': serial_before,
        'serial_after': serial(),
        'writes_before_the_backup': saved,
        'writes_before_the_power_cut': written,
        'writes_found_by_the_guest': lost_host.start(server),
        'data_is_intact': is_intact,
        'tenant_is_told': any(
            f'restore from backup of {each}: disk' in events
            for each in backups.times(new, server.id)
        ),
    }


def show(outcome, as_json):
    found = outcome['writes_found_by_the_guest']
    serial = outcome['serial_before']
    checks = {
        'the data differs after the evacuation': outcome['data_is_intact'],
        'the guest misses writes that were backed up': found
        >= outcome['writes_before_the_backup'],
        'the serial has changed': serial and serial == outcome['serial_after'],
        'no event names the backup': outcome['tenant_is_told'],
    }
    summary = (
        f'The guest wrote {outcome["writes_before_the_power_cut"]} sectors on '
        f'host1. On host2 it has the {found} from before\nthe backup, its '
        f'{writer.DATA_MIB} MiB of older data, and its serial.'
    )
    return outcomes.show(outcome, checks, summary, as_json)
