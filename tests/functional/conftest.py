import gc

# Before anything else: one of these monkey-patches the standard library,
# depending on the release.
import nova.test
import nova.tests.functional  # noqa: F401
import pytest


@pytest.fixture(autouse=True)
def _frozen_leftovers():
    """Nova's fixtures leak, and scanning the leaks slows every later test."""
    yield
    gc.collect()
    gc.freeze()
