"""The time of the commands with --all-hosts, for 1,000 and 10,000 hosts.

Each host has two groups, of twelve drives and of four, and ten servers. One in
a hundred has lost its servers' disks. A sample is one whole command with
``-f json``, in a process that has loaded its libraries. Its peer, in the same
rounds, fetches the same rows, and parses the JSON of the hosts.
"""

import json
import random

from tests.db import support
from tests.rigs.databases import databases
from tests.rigs.nova import accounts
from tests.rigs.nova import compute_nodes
from tests.unit.surface import command_line

PARTS = ('mariadb', 'postgresql', 'sqlite')
GROUPS = {'bulk': 12, 'fast': 4}
SERVERS = 10
ONE_IN = 100


class Cloud:
    def __init__(self, server, count):
        self.count = count
        self.cell, api, self.placement = (
            server.create_database(schema=schema)
            for schema in ('cell', 'api', 'placement')
        )
        support.map_cell(api, 'cell1', self.cell)
        self.conf = server.directory / f'nova-{count}.conf'
        databases.write_nova_conf(self.conf, self.cell, api, self.placement)
        # These hosts send no heartbeats.
        with self.conf.open('a') as file:
            file.write('[DEFAULT]\nservice_down_time = 86400\n')
        self._fill()

    def _fill(self):
        generator = random.Random(0)
        rows = accounts.Accounts(self.cell, self.placement)
        hosts = {f'host{number}': {} for number in range(self.count)}
        for number, (host, stats) in enumerate(hosts.items()):
            for name, drives in GROUPS.items():
                free = [generator.randint(0, 100) for _ in range(drives)]
                stats |= compute_nodes.stats(name, *free)
            servers = [rows.server(host) for _ in range(SERVERS)]
            stats |= compute_nodes.named(
                [
                    ('lost', f'nova-{server}-0123abcd-disk', 'fast', 10 << 30)
                    for server in (() if number % ONE_IN else servers)
                ]
            )
        rows.write()
        compute_nodes.add(self.cell, hosts)

    def run(self, line, exit_code=0):
        argv = (*line.split(), '--all-hosts', '-f', 'json')
        code, out, err = command_line.run(
            'nova-serials', *argv, f'--config-file={self.conf}'
        )
        assert (code, err) == (exit_code, ''), err
        return out

    def audit(self):
        return self.run('disk audit', 2)

    def by_hand(self):
        with databases.connect(self.cell) as connection:
            rows = connection.exec_driver_sql(
                'SELECT host, stats FROM compute_nodes WHERE deleted = 0'
            )
            return {host: json.loads(stats) for host, stats in rows}

    def audit_by_hand(self):
        self.by_hand()
        with databases.connect(self.cell) as connection:
            connection.exec_driver_sql(
                'SELECT uuid, host, vm_state, task_state, i.updated_at, '
                'flavor FROM instances i JOIN instance_extra ON uuid = '
                'instance_uuid WHERE i.deleted = 0'
            ).all()
        with databases.connect(self.placement) as connection:
            connection.exec_driver_sql(
                'SELECT consumer_id, resource_provider_id, used FROM '
                'allocations WHERE resource_class_id > 10000'
            ).all()

    def statements(self):
        lost = -(-self.count // ONE_IN) * SERVERS
        assert len(json.loads(self.run('volume list'))) == lost
        assert len(json.loads(self.audit())) == lost
        with support.statements() as sent:
            listed = json.loads(self.run('group list'))
        assert len(listed) == self.count * len(GROUPS)
        return len(sent)


def on_server(bench, kind, server):
    clouds = []
    for count in bench.size((1000, 10_000), (10, 100)):
        cloud = Cloud(server, count)
        case = bench.case(kind, count, 'hosts')
        case.report('statements', cloud.statements())
        clouds.append((case, cloud))
    for _ in range(bench.rounds(7)):
        for case, cloud in clouds:
            case.time('list', cloud.run, 'group list')
            case.time('fits', cloud.run, 'group list --fits=90G')
            case.time('volumes', cloud.run, 'volume list')
            case.time('by_hand', cloud.by_hand)
            case.time('audit', cloud.audit)
            case.time('audit_by_hand', cloud.audit_by_hand)
    for case, _ in clouds:
        case.compare('list', 'by_hand')
        case.compare('audit', 'audit_by_hand')
        case.report_medians('fits', 'volumes')
    for name in 'list', 'audit':
        few, many = (case.median(name) for case, _ in clouds)
        bench.report(f'{kind}_{name}_at_10x', many / few)


def measure(bench):
    for kind in bench.options.parts:
        with getattr(databases, kind)() as server:
            on_server(bench, kind, server)
