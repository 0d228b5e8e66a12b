"""The demo from end to end, as tools/demo starts it."""

import contextlib
import json
import os
import pathlib
import signal
import subprocess
import sys

import psutil
import pytest


@pytest.fixture
def demo(tmp_path, short_tmp_path):
    (tmp_path / 'tests').symlink_to(pathlib.Path(__file__).parents[1])
    with subprocess.Popen(
        [sys.executable, '-E', '-m', 'tests.demo', '--json'],
        cwd=tmp_path,
        env={**os.environ, 'TMPDIR': str(short_tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        yield process
        process.terminate()


def processes_using(directory):
    """Name the processes that were told of the directory."""
    names = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            told = [*process.cmdline(), *process.environ().values()]
            if any(str(directory) in text for text in told):
                names.append(process.name())
    return names


def test_demo_shows_matching_serials(demo, short_tmp_path):
    output, progress = demo.communicate()

    assert demo.returncode == 0, progress
    outcome = json.loads(output)
    assert outcome['ok']
    for boot in ('first_boot', 'after_reboot'):
        kinds = [disk['disk'] for disk in outcome[boot]]
        assert kinds == ['root', 'ephemeral', 'ephemeral', 'swap']
        for disk in outcome[boot]:
            assert disk['metadata_serial'] == disk['bdm_uuid']
            assert disk['guest_serial'] == disk['bdm_uuid'][:20]
            assert disk['by_id_links'] == [f'virtio-{disk["guest_serial"]}']
    assert processes_using(short_tmp_path) == []
    assert list(short_tmp_path.iterdir()) == []


def test_ctrl_c_leaves_nothing_behind(demo, short_tmp_path):
    assert any('Waiting for the guest' in line for line in demo.stderr)
    assert 'qemu-system-x86_64' in processes_using(short_tmp_path)

    os.killpg(demo.pid, signal.SIGINT)

    output, progress = demo.communicate()
    assert (demo.returncode, output) == (130, ''), progress
    assert 'Traceback' not in progress
    assert processes_using(short_tmp_path) == []
    assert list(short_tmp_path.iterdir()) == []
