"""The pytest process inside the kernel rig's guest.

It collects once, then runs each test that ``kernel_pytest.Forwarder`` names.
Messages are lines of JSON on the original standard input and output.
"""

import json
import os
import sys

import pytest


class Worker:
    def __init__(self):
        # Copied before pytest's capturing replaces both descriptors.
        self._requests = os.fdopen(os.dup(0))
        self._replies = os.fdopen(os.dup(1), 'w', buffering=1)
        os.dup2(2, 1)
        self._config = None

    def ask_host(self, *request):
        """Have the host call a method of its ``ScratchPool``."""
        self._send('ask', request)
        error = json.loads(self._requests.readline())
        if error:
            raise RuntimeError(f'The host refused {request}: {error}')

    def pytest_configure(self, config):
        self._config = config
        config.kernel_rig_worker = self

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        while line := self._requests.readline():
            nodeid, following = json.loads(line)
            if nodeid not in items:
                sys.exit(f'The guest did not collect {nodeid}.')
            session.config.hook.pytest_runtest_protocol(
                item=items[nodeid], nextitem=items.get(following)
            )
            self._send('done', None)
        return True

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(
            config=self._config, report=report
        )
        self._send('report', data)

    def pytest_collectreport(self, report):
        if report.failed:
            os.write(2, f'{report.longreprtext}\n'.encode())

    def _send(self, kind, value):
        print(json.dumps([kind, value], default=repr), file=self._replies)


if __name__ == '__main__':
    sys.exit(pytest.main(sys.argv[1:], plugins=[Worker()]))
