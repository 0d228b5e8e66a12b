"""Which bytes of a mirror no replica can read."""

import itertools
import random
import types

from nova_serials.host.devices import mdadm
from nova_serials.replicas.operations import bad_blocks
from nova_serials.replicas.rules import model

SIZE = 40


def test_lost_is_what_every_synced_replica_lists(monkeypatch):
    chance, lists = random.Random(0), {}
    monkeypatch.setattr(mdadm, 'bad_ranges', lambda array, name: lists[name])
    for _ in range(300):
        members, common = [], set(range(SIZE))
        for name in 'abc':
            bad = [
                (chance.randrange(-5, SIZE), chance.randrange(1, 15))
                for _ in range(chance.randrange(5))
            ]
            lists[name] = [(model.HEADER_SIZE + at, n) for at, n in bad]
            in_sync = name == 'a' or chance.random() < 0.7
            members.append(types.SimpleNamespace(name=name, in_sync=in_sync))
            if in_sync:
                common &= {at + i for at, n in bad for i in range(n)}
        array = types.SimpleNamespace(name='md0', size=SIZE, members=members)

        lost = bad_blocks.lost(array)

        assert list(itertools.chain(*lost)) == sorted(common)
        assert all(a.stop < b.start for a, b in itertools.pairwise(lost))
