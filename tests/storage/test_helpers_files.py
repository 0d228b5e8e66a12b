"""The files that the privsep helper makes."""

import json
import sys

from tests.rigs.drives.loop_devices import run
from tests.storage import test_gate


def test_nobody_else_may_change_them(host):
    host.write_groups(fast=('RAW', [host.add_disk(16)]))
    test_gate.configure(host)
    arguments = (host.config_file, 'none', json.dumps(['volumes.rescan()']))

    run(sys.executable, '-c', test_gate.SERVICE, *arguments)

    state = host.directory / 'state'
    made = [state, *state.iterdir()]
    assert len(made) > 1
    assert not [path for path in made if path.stat().st_mode & 0o022]
