"""The real Prometheus and node exporter take what a host gives them."""

import json
import os
import pathlib
import shutil
import tempfile

import yaml

from nova_serials.groups import spec
from nova_serials.health import host_files
from nova_serials.host import retry
from tests.rigs.drives import scrapes
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run


def test_the_node_exporter_reads_the_file_as_another_user(host, programs):
    host.make_group('fast', 'RAW', 16)
    place = scrapes.free_place()
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        file = pathlib.Path(directory, 'nova-serials.prom')
        run(
            *('sh', '-c', 'umask 077; exec "$@"', 'sh', scrapes.COMMAND),
            *('metrics', '--timeout=120', f'--output={file}'),
            f'--config-file={host.config_file}',
        )
        run(programs / 'promtool', 'check', 'metrics', stdin=file.read_text())
        argv = [
            shutil.copy(programs / 'prometheus-node-exporter', directory),
            *('--collector.disable-defaults', '--collector.textfile'),
            f'--collector.textfile.directory={directory}',
            f'--web.listen-address={place}',
        ]
        with scrapes.serving(place, argv, user='nobody', extra_groups=[]):
            scraped = scrapes.Scrape(scrapes.get(place))

    assert 'node_textfile_scrape_error 0' in scraped.text
    assert scraped('group_free_bytes', group='fast') == 14 * MIB


def test_prometheus_scrapes_a_dead_drive_and_raises_alerts(
    host, programs, tmp_path
):
    dying = host.add_mortal_disk(16)
    host.write_groups(fast=('RAW', [dying]))
    host.groups.apply()
    host.door.ensure(spec.VolumeSpec('v', 'fast', MIB))
    host.kill(dying)
    run(scrapes.COMMAND, 'host', 'install', f'--root={tmp_path}')
    ours, theirs = scrapes.free_place('::1'), scrapes.free_place()
    job = {'job_name': 'drives', 'static_configs': [{'targets': [ours]}]}
    config = {
        'global': {'scrape_interval': '3s', 'evaluation_interval': '1s'},
        'rule_files': [f'{tmp_path}{host_files.ALERTS}'],
        'scrape_configs': [job],
    }
    (tmp_path / 'prometheus.yml').write_text(yaml.safe_dump(config))
    argv = [
        programs / 'prometheus',
        f'--config.file={tmp_path}/prometheus.yml',
        f'--storage.tsdb.path={tmp_path}/data',
        f'--web.listen-address={theirs}',
    ]
    expected = {'NovaSerialsDriveFailed', 'NovaSerialsVolumesLost'}

    def alerts():
        text = retry.call(
            lambda: scrapes.get(theirs, '/api/v1/alerts'), attempts=200
        )
        found = json.loads(text)['data']['alerts']
        return {alert['labels']['alertname'] for alert in found}

    with (
        scrapes.listening(host, ours, '--timeout=2'),
        scrapes.serving(theirs, argv),
    ):
        assert retry.until(lambda: alerts() == expected, 120), alerts()
