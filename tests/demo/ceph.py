"""tools/demo --ceph: a disk loses a copy and then its host, and no data."""

import json
import os
import pathlib
import tempfile

from tests.demo import outcomes
from tests.rigs.cloud import ceph
from tests.rigs.cloud import deployment
from tests.rigs.cloud import node
from tests.rigs.cloud import server as servers
from tests.rigs.guests import boot_sector

_DATA_MIB = 16
_COLUMNS = '-c phase -c state -c group'


def run(progress, as_json):
    """Scale down and evacuate, print what happened, and return the status."""
    progress('Starting a Ceph and a cloud of two hosts; this takes a minute')
    with tempfile.TemporaryDirectory(dir='/var/tmp') as scratch:
        os.chmod(scratch, 0o711)
        cloud = deployment.Cloud(f'{scratch}/cloud')
        cloud.up(with_ceph=True)
        try:
            outcome = play(cloud, pathlib.Path(scratch), progress)
        finally:
            cloud.down()
    return show(outcome, as_json)


class _Server(servers.Server):
    """Its guest writes numbered sectors, behind data that it leaves alone."""

    def __init__(self, cloud, scratch):
        self._cloud = cloud
        program = boot_sector.image(pauses=1).ljust(4096, b'\0')
        self._data = program + os.urandom(_DATA_MIB << 20)
        (scratch / 'image').write_bytes(self._data)
        image = cloud.client.create_image('writer', scratch / 'image')
        specs = ceph.specs({'disk_group:root': ceph.GROUP['name']}, 1, 0, 0)
        flavor = cloud.client.create_flavor(image, 32, specs=specs)
        super().__init__(cloud.client, 'writer', image, flavor, host='host1')
        self.wait()

    def printed(self, host):
        """This is there while the host is off, too."""
        log = self._cloud.hosts[host].instances / self.id / 'console.log'
        return log.read_text()

    def keeps_writing(self, host):
        """Return how many sectors it has written, once it has added some."""

        def count():
            return self.printed(host).rpartition('^')[2].count('.')

        goal = count() + 3
        node.wait_until(lambda: count() >= goal, f'a write on {host}')
        return boot_sector.written(self.printed(host))

    @property
    def place(self):
        virsh = self._cloud.hosts[self.host].libvirtd.virsh
        lines = map(str.split, virsh('domblklist', self.id).splitlines())
        return next(line[1] for line in lines if line[:1] == ['vda'])

    def is_intact(self, sectors):
        """Read the image from Ceph itself."""
        expected = {
            0: self._data,
            boot_sector.FIRST * 512: boot_sector.contents(sectors),
        }
        return all(
            self._cloud.ceph.read(self.place, offset, len(data)) == data
            for offset, data in expected.items()
        )


def play(cloud, scratch, progress):
    steps = []

    def command(host, line):
        done = cloud.hosts[host].run(
            'nova-serials', *line.split(), check=False
        )
        steps.append(
            {
                'command': f'nova-serials {line}',
                'host': host,
                'status': done.returncode,
                'output': done.stdout + done.stderr,
            }
        )

    def copies():
        pool = server.place.partition('/')[0]
        return cloud.ceph.command('osd pool get', pool=pool, var='size')[
            'size'
        ]

    progress('Booting a guest on host1 that writes numbered sectors')
    server, old = _Server(cloud, scratch), cloud.hosts['host1']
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

    progress('Cutting the power of host1, and evacuating the server')
    old.power_off()
    acknowledged = boot_sector.written(server.printed('host1'))
    cloud.client.force_down(old.name, True)
    server.act('evacuate', {}, status='SHUTOFF')
    # Before the guest could write a lost sector again.
    is_intact = server.is_intact(acknowledged)
    server.act('os-start')
    server.keeps_writing('host2')
    command('host2', f'replica list {_COLUMNS}')
    return {
        'steps': steps,
        'copies_before': copies_before,
        'copies_after': copies(),
        'boots_before_the_power_cut': server.printed('host1').count('^'),
        'writes_during_the_scale_down': during,
        'acknowledged_writes': acknowledged,
        'writes_found_by_the_guest': boot_sector.found(
            server.printed('host2')
        ),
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
        f'{_DATA_MIB} MiB of older data.'
    )
    return outcomes.show(outcome, checks, summary, as_json)
