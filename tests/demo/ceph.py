"""tools/demo --ceph: a disk loses a copy and then its host, and no data."""

import json

from tests.demo import lost_host
from tests.demo import outcomes
from tests.rigs.cloud import ceph
from tests.rigs.cloud import writer
from tests.rigs.guests import boot_sector

_COLUMNS = '-c phase -c state -c group'


def run(progress, as_json):
    """Scale down and evacuate, print what happened, and return the status."""
    progress('Starting a Ceph and a cloud of two hosts; this takes a minute')
    with lost_host.new_cloud(with_ceph=True) as (cloud, scratch):
        outcome = play(cloud, scratch, progress)
    return show(outcome, as_json)


def play(cloud, scratch, progress):
    terminal = lost_host.Terminal(cloud)
    command = terminal.nova_serials

    def copies():
        pool = server.place.partition('/')[0]
        return cloud.ceph.command('osd pool get', pool=pool, var='size')[
            'size'
        ]

    progress('Booting a guest on host1 that writes numbered sectors')
    specs = ceph.specs({'disk_group:root': ceph.GROUP['name']}, 1, 0, 0)
    server, old = writer.Writer(cloud, scratch, specs), cloud.hosts['host1']
    listed = old.run('nova-serials', 'volume', 'list', '-f', 'json').stdout
    (volume,) = (row['name'] for row in json.loads(listed))
    command('host1', f'replica list {_COLUMNS}')
    copies_before, before = copies(), server.keeps_writing('host1')

    progress('Taking its disk from three copies to two')
    command('host1', f'replica remove {volume}')
    during = boot_sector.written(server.printed('host1')) - before
    command('host1', f'replica events {volume} -c reason -c message')
    command('host1', f'replica delete {volume}')
    server.keeps_writing('host1')

    acknowledged = lost_host.evacuate(server, progress)
    # Before the guest could write a lost sector again.
    is_intact = server.is_intact(acknowledged, cloud.ceph.read)
    found = lost_host.start(server)
    command('host2', f'replica list {_COLUMNS}')
    return {
        'steps': terminal.steps,
        'copies_before': copies_before,
        'copies_after': copies(),
        'boots_before_the_power_cut': server.printed('host1').count('^'),
        'writes_during_the_scale_down': during,
        'acknowledged_writes': acknowledged,
        'writes_found_by_the_guest': found,
        'data_is_intact': is_intact,
    }


def show(outcome, as_json):
    written = outcome['acknowledged_writes']
    copies = (outcome['copies_before'], outcome['copies_after'])
    checks = {
        'the disk did not go from three copies to two': copies == (3, 2),
        'the guest has restarted': outcome['boots_before_the_power_cut'] == 1,
        'the data differs after the evacuation': outcome['data_is_intact'],
        'the guest misses writes': outcome['writes_found_by_the_guest']
        >= written,
    }
    summary = (
        f'The guest wrote {written} sectors on host1, '
        f'{outcome["writes_during_the_scale_down"]} of them during the '
        'scale-down.\nAfter the power cut it has them all on host2, with its '
        f'{writer.DATA_MIB} MiB of older data.'
    )
    return outcomes.show(outcome, checks, summary, as_json)
