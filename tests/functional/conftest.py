import gc

# Before anything else, and in this order: the first monkey-patches the
# standard library, except in Nova 32, where the second does.
import nova.tests.functional

# isort: split
import nova.test  # noqa: F401
import pytest


@pytest.fixture(autouse=True, scope='session')
def _rare_collections():
    """At the default threshold, collecting takes an eighth of the time."""
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def _frozen_leftovers():
    """Nova's fixtures leak, and scanning the leaks slows every later test."""
    yield
    gc.collect()
    gc.freeze()
