"""The manual's query finds a server's latency in the node exporter's data."""

import json
import pathlib
import re
import urllib.parse
import uuid

import yaml

from nova_serials.groups import spec
from nova_serials.host import retry
from tests.rigs.drives import loop_devices
from tests.rigs.drives import scrapes
from tests.rigs.drives.loop_devices import MIB

MANUAL = pathlib.Path(__file__).parents[2] / 'docs/monitoring.rst'


def test_the_query_names_the_server_that_writes(host, programs, tmp_path):
    text = MANUAL.read_text()
    query = re.search(r'(?s)promql\n\n(.*?)\n\n', text)[1]
    flag = re.search(r'``(--collector\.diskstats.*?)``', text)[1]
    host.make_group('fast', 'RAW', 16)
    busy, idle = (str(uuid.UUID(int=number)) for number in (1, 2))
    volume, *_ = (
        host.door.ensure(spec.VolumeSpec(name, 'fast', MIB))
        for name in (*(f'nova-{s}-0123abcd-disk' for s in (busy, idle)), 'own')
    )
    scrapes.once(host, '--timeout=120', f'--output={tmp_path}/ours.prom')
    node, server = scrapes.free_place(), scrapes.free_place('::1')
    exporter = [
        programs / 'prometheus-node-exporter',
        *('--collector.disable-defaults', '--collector.diskstats'),
        *('--collector.textfile', flag.replace("'", '')),
        f'--collector.textfile.directory={tmp_path}',
        f'--web.listen-address={node}',
    ]
    job = {'job_name': 'node', 'static_configs': [{'targets': [node]}]}
    config = {'global': {'scrape_interval': '2s'}, 'scrape_configs': [job]}
    (tmp_path / 'prometheus.yml').write_text(yaml.safe_dump(config))
    prometheus = [
        programs / 'prometheus',
        f'--config.file={tmp_path}/prometheus.yml',
        f'--storage.tsdb.path={tmp_path}/data',
        f'--web.listen-address={server}',
    ]
    path = f'/api/v1/query?query={urllib.parse.quote(query)}'
    seconds = {}

    def has_a_latency():
        loop_devices.write(volume.device, b'x' * MIB)
        answer = retry.call(lambda: scrapes.get(server, path), attempts=200)
        for row in json.loads(answer)['data']['result']:
            seconds[row['metric']['server']] = float(row['value'][1])
        return seconds.get(busy, 0) > 0

    with scrapes.serving(node, exporter), scrapes.serving(server, prometheus):
        assert retry.until(has_a_latency, 120, 0.5), seconds

    assert seconds.keys() == {busy, idle}
    assert str(seconds[idle]) == 'nan'
