import os
import signal

import pytest

#: tools/test says "yes" or "no"; the suites need ``-m`` for themselves.
_WANTS_PERIODIC = os.environ.get('NOVA_SERIALS_PERIODIC')
#: A suite's second copy leaves more out of CI: "MARK" or "not MARK".
_ALSO_PERIODIC = os.environ.get('NOVA_SERIALS_ALSO_PERIODIC', '')

# A background job ignores Ctrl-C, and so would the commands that tests start.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_periodic(item):
    marks = {mark.name for mark in item.iter_markers()}
    negated, _, name = _ALSO_PERIODIC.rpartition(' ')
    return 'periodic' in marks or (name in marks) != bool(negated)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if _WANTS_PERIODIC:
        kept, left = [], []
        for item in items:
            is_wanted = _is_periodic(item) == (_WANTS_PERIODIC == 'yes')
            (kept if is_wanted else left).append(item)
        config.hook.pytest_deselected(items=left)
        items[:] = kept


def pytest_sessionfinish(session, exitstatus):
    """--periodic asks every suite, and some have no periodic test."""
    is_empty = exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
    if is_empty and _WANTS_PERIODIC == 'yes':
        session.exitstatus = pytest.ExitCode.OK
