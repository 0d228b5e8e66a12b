"""A database that returns an instance's mappings in any order, as it may."""

import random

import fixtures
from nova.db.main import api as db

_QUERY = 'block_device_mapping_get_all_by_instance'


def _reordered(reorder):
    stock = getattr(db, _QUERY)
    return fixtures.MockPatchObject(
        db, _QUERY, lambda *args: reorder(list(stock(*args)))
    )


def reversed_ids():
    return _reordered(lambda rows: sorted(rows, key=lambda row: -row.id))


def shuffled(seed):
    shuffler = random.Random(seed)
    return _reordered(lambda rows: shuffler.sample(rows, len(rows)))
