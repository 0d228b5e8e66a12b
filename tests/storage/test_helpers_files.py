"""The files that the privsep helper makes."""

import json
import sys

from nova_serials.host import state as states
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


def test_those_of_the_last_release_are_closed(tmp_path):
    record, secret = tmp_path / 'record', tmp_path / 'secret'
    for path, mode in ((record, 0o666), (secret, 0o600), (tmp_path, 0o777)):
        path.touch()
        path.chmod(mode)

    assert states.directory(str(tmp_path)) == str(tmp_path)

    modes = [p.stat().st_mode & 0o777 for p in (record, secret, tmp_path)]
    assert modes == [0o644, 0o600, 0o755]
