"""tools/bench, and that the benchmarks fit today's code."""

import json
import pathlib
import shutil
import subprocess
import sys

import pytest

CHECKOUT = pathlib.Path(__file__).parents[2]
FILES = sorted(CHECKOUT.glob('benchmarks/[!_]*.py'))
NAMES = [file.stem.replace('_', '-') for file in FILES]

EXAMPLE = '''"""An example."""
import os

def measure(bench):
    os.system('echo noise')
    case = bench.case('raw', 2)
    for ours in range(bench.rounds(5)):
        case.add(move=1 + ours**2, dd=2)
    case.compare('move', 'dd')
'''


def run(*argv):
    return subprocess.run(argv, capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path):
    """The harness, with one benchmark of ours."""
    folder = tmp_path / 'benchmarks'
    others = shutil.ignore_patterns(*(file.name for file in FILES))
    shutil.copytree(CHECKOUT / 'benchmarks', folder, ignore=others)
    (folder / 'an_example.py').write_text(EXAMPLE)
    return folder


def test_every_benchmark_is_listed():
    lines = run(CHECKOUT / 'tools/bench', '--list').stdout.splitlines()

    assert sorted(line.split()[0] for line in lines) == sorted(NAMES)
    assert all(line.endswith('.') for line in lines)


def test_every_benchmark_imports():
    # In a process of its own, which some of them patch with eventlet.
    script = """
import nova.tests.functional, nova.tests.unit, sys
sys.path.append(sys.argv[1])
from benchmarks.harness import runner
print(*(n for n in runner.names() if callable(runner.load(n).measure)))
"""
    result = run(sys.executable, '-I', '-c', script, CHECKOUT)

    assert result.stdout.split() == sorted(NAMES), result.stderr


@pytest.mark.parametrize('name', ['disk_io', 'harness', '../x', '', '@'])
def test_a_wrong_name_gets_one_line_with_the_choices(name):
    result = run(CHECKOUT / 'tools/bench', '--json', name)

    assert (result.returncode, result.stdout) == (2, '')
    (line,) = result.stderr.splitlines()
    assert repr(name) in line
    assert sorted(line.split('choose from ')[1].split(', ')) == sorted(NAMES)


@pytest.mark.parametrize('option', ['--jsno', '--rounds=0', '--only'])
def test_a_wrong_option_gets_one_line(folder, option):
    result = run(sys.executable, folder, 'an-example', option)

    assert (result.returncode, result.stdout) == (2, '')
    (line,) = result.stderr.splitlines()
    assert option.partition('=')[0] in line


def test_a_real_benchmark_prints_its_figures():
    argv = ('scheduling', '--quick', '--json')
    result = run(sys.executable, CHECKOUT / 'benchmarks', *argv)

    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)['plain_100_hosts_cold_vs_stock'] > 0


def test_standard_output_holds_only_the_figures(folder):
    result = run(sys.executable, folder, 'an-example', '--json')

    assert json.loads(result.stdout) == {
        'raw_2_move_seconds': 5,
        'raw_2_dd_seconds': 2,
        'raw_2_move_vs_dd': 2.5,
    }
    assert 'noise' in result.stderr


def test_with_no_name_all_run_though_one_fails(folder):
    (folder / 'a_bad_one.py').write_text('def measure(bench): assert False')

    result = run(sys.executable, folder, '--json', '--quick')

    ((name, figures),) = json.loads(result.stdout).items()
    assert (name, figures['raw_2_move_vs_dd']) == ('an-example', 0.5)
    assert result.returncode == 1
    assert result.stderr.endswith('these failed: a-bad-one\n')
