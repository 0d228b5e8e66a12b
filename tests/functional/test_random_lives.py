"""Random sequences of operations, with the contract checked at every step.

NOVA_SERIALS_SEED and NOVA_SERIALS_STEPS choose other and longer sequences.
Several seeds may be given, as in NOVA_SERIALS_SEED="$(seq 50)".
A plain seeded walk is used, as shrinking would replay minutes of operations.
"""

import os
import random

import ddt
import pytest

from tests.functional import bdm_order
from tests.functional import contract
from tests.rigs.nova import fake_cloud
from tests.rigs.nova.fake_server import Server

SEEDS = list(map(int, os.environ.get('NOVA_SERIALS_SEED', '1').split()))
STEPS = int(os.environ.get('NOVA_SERIALS_STEPS', '30'))

# What may come next in each status.
CHOICES = {
    'ACTIVE': [
        *('hard_reboot', 'soft_reboot', 'reboot_host', 'stop', 'suspend'),
        *('rescue', 'rebuild', 'evacuate', 'shelve', 'snapshot'),
        *('migrate', 'live_migrate', 'resize', 'resize', 'resize'),
        *('attach', 'attach', 'detach', 'lose_record'),
    ],
    'SHUTOFF': ['start', 'hard_reboot'],
    'SUSPENDED': ['resume', 'hard_reboot'],
    'RESCUE': ['unrescue'],
    'SHELVED_OFFLOADED': ['unshelve'],
    'VERIFY_RESIZE': ['confirm', 'revert'],
}


class Life:
    """One server. Steps that are not defined here are the server's own."""

    def __init__(self, server, tags, seed):
        self.server = server
        self.promise = contract.Contract(server, tags)
        self.random = random.Random(seed)
        self.volumes = []
        self.history = []

    def step(self):
        name = self.random.choice(CHOICES[self.server.show()['status']])
        self.history.append(name)
        getattr(self if hasattr(self, name) else self.server, name)()
        if name != 'shelve':
            self.promise.check()

    def rescue(self):
        self.server.rescue(stable=self.random.random() < 0.5)

    def resize(self):
        ephemeral = self.server.show()['flavor']['ephemeral']
        self.server.resize(
            ephemeral=ephemeral + self.random.randint(0, 1),
            swap=self.random.choice([0, 64, 128]),
        )

    def attach(self):
        tag = f'volume{len(self.history)}'
        self.volumes.append(self.server.attach(tag=tag))
        self.promise.volume_tags[self.volumes[-1]] = tag

    def detach(self):
        if self.volumes:
            self.server.detach(self.volumes.pop(0))

    def lose_record(self):
        self.server.store_record({})
        # An evacuation loses the domain too, and with it the last copy.
        self.random.choice([self.server.hard_reboot, self.server.migrate])()


@ddt.ddt
class RandomLivesTest(fake_cloud.FakeCloud):
    @pytest.mark.slow
    @ddt.idata(
        (seed, *disks)
        for seed in SEEDS
        for disks in [('virtio', True), ('scsi', False)]
    )
    @ddt.unpack
    def test_the_contract_holds(self, seed, bus, tagged):
        self.start_host('host1')
        self.start_host('host2')
        self.useFixture(bdm_order.shuffled(seed))
        if tagged:
            server, tags = Server.boot(self, bus), contract.TAGS
        else:
            flavor = self.flavor(ephemeral=0, swap=0)
            server, tags = Server.boot(self, bus, [], flavorRef=flavor), {}
        life = Life(server, tags, f'{seed} {bus}')

        try:
            for _ in range(STEPS):
                life.step()
        except Exception as error:
            raise AssertionError(f'Seed {seed}: {life.history}') from error
