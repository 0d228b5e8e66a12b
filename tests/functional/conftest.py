import gc

# Before anything else: Nova may monkey-patch the standard library.
import nova.tests.functional  # noqa: F401
import pytest


@pytest.fixture(autouse=True)
def _frozen_leftovers():
    """Nova's fixtures leak, and scanning the leaks slows every later test."""
    yield
    gc.collect()
    gc.freeze()
