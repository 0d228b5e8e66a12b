import os
import signal

import pytest

# A background job ignores Ctrl-C, and so would the commands that tests start.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """tools/test says "yes" or "no"; the suites need ``-m`` for themselves."""
    if wanted := os.environ.get('NOVA_SERIALS_PERIODIC'):
        kept, left = [], []
        for item in items:
            marked = item.get_closest_marker('periodic') is not None
            (kept if marked == (wanted == 'yes') else left).append(item)
        config.hook.pytest_deselected(items=left)
        items[:] = kept
