"""The demo of a drain, whose QEMU is not root and has a /dev of its own."""

import json
import pathlib
import subprocess
import sys


def test_a_drive_is_emptied_under_a_guest(tmp_path):
    (tmp_path / 'tests').symlink_to(pathlib.Path(__file__).parents[1])
    demo = subprocess.run(
        [sys.executable, '-E', '-m', 'tests.demo', '--drain', '--json'],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert demo.returncode == 0, demo.stdout + demo.stderr
    outcome = json.loads(demo.stdout)
    assert outcome['ok'] and outcome['writes_during_the_drain'] > 0
