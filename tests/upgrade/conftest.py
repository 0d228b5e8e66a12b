# For its imports, which must come before anything else.
import tests.functional.conftest  # noqa: F401

# isort: split
import pytest

from tests.rigs.released import released
from tests.upgrade import samples

_FOR_EVERY_RELEASE = ('::TestRaw::', '::test_the_host_carries_on')


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """CI runs every test for the latest release, and some for the others."""
    older = set(samples.releases('servers')) - {released.COMMIT}
    for item in items:
        if any(release in item.name for release in older) and not any(
            name in item.nodeid for name in _FOR_EVERY_RELEASE
        ):
            item.add_marker(pytest.mark.periodic)
