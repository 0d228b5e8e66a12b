"""The arguments of ``metrics``, and its names in the rules and the manual."""

import pathlib
import re

import pytest
import yaml

from nova_serials.cmd import main
from nova_serials.cmd import metrics as command
from nova_serials.health import host_files
from nova_serials.health import metrics

DOCS = pathlib.Path(__file__).parents[2] / 'docs'


def parse(*argv):
    parser = command.Metrics(main.App(), None).get_parser('metrics')
    return parser.parse_args(argv)


def test_it_listens_only_where_it_is_told_to(capsys):
    assert parse().listen is None
    assert parse('--listen=[::1]:80').listen == ('::1', 80)
    places = (
        '',
        '80',
        ':80',
        '*:80',
        '[]:80',
        '::1:80',
        'a',
        'a:0',
        'a:65536',
    )
    for argv in (
        *([f'--listen={place}'] for place in places),
        *([f'--timeout={seconds}'] for seconds in ('0', 'nan', 'inf', 'x')),
        ['--listen=a:80', '--output=file'],
    ):
        with pytest.raises(SystemExit, match='2'):
            parse(*argv)
        assert capsys.readouterr().err.count('\n') == 1


def test_the_manual_has_every_metric_and_each_alerts_section(tmp_path):
    list(host_files.install(str(tmp_path), force=False))
    installed = (tmp_path / host_files.ALERTS[1:]).read_text()
    named = set(
        re.findall(r'``(\w+)``', (DOCS / 'monitoring.rst').read_text())
    )
    assert named >= metrics.HELP.keys()
    assert metrics.HELP.keys() >= set(
        re.findall(rf'{metrics.PREFIX}(\w+)', installed)
    )
    for rule in yaml.safe_load(installed)['groups'][0]['rules']:
        assert rule['alert'].removeprefix('NovaSerials') in named
        page, _, anchor = rule['annotations']['manual'].partition('#')
        text = (DOCS / page).with_suffix('.rst').read_text().lower()
        titles = re.findall(r'(?m)^(?:\d\. )?(.+)\n---+$', text)
        assert anchor in ('', *(title.replace(' ', '-') for title in titles))
