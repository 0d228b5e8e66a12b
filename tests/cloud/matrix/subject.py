"""A server whose move meets a fault, and all that must hold afterwards."""

import contextlib
import os
import time

from lxml import etree

from nova_serials.moves.hosts import journal
from tests.cloud.matrix import cases
from tests.cloud.matrix import kinds
from tests.rigs.cloud import holds
from tests.rigs.cloud import server
from tests.rigs.guests import stamper
from tests.rigs.kernel import kernel_package

#: Seconds that a step may take before its case fails.
PATIENCE = int(os.environ.get('NOVA_SERIALS_PATIENCE', '400'))
_ENDED = ('cancelled', 'completed', 'confirmed', 'error', 'failed', 'reverted')
_COPY_SECONDS = 12


def eventually(check, interval=0.5):
    """Repeat a function until its assertions hold, and return its result."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return check()
        except (AssertionError, kernel_package.RigError):
            if time.monotonic() > deadline:
                raise
        time.sleep(interval)


class Subject(server.Server):
    """It is watched in the database, for the APIs would cost too much."""

    def __init__(self, stage, case, kind):
        self.cloud = stage.cloud
        self.case = case
        self.kind = kind
        self.error = None
        self.hold = None
        self._stage = stage
        self._ram = kinds.RAM_MIB
        self._serials = None
        super().__init__(
            self.cloud.client,
            case.name,
            stage.catalog.image(kind),
            stage.catalog.flavor(kind, self._ram),
            host=cases.SOURCE,
        )

    @contextlib.contextmanager
    def recording(self):
        """Keep the first failure, and let the other servers continue."""
        try:
            yield
        except Exception as error:
            print(f'{self.case.name} {self.id}: {error!r}', flush=True)
            self.error = self.error or error

    def _rows(self, statement, database='nova_cell1'):
        return self.cloud.control.rows(database, statement, id=self.id)

    @property
    def record(self):
        (row,) = self._rows(
            'SELECT host, node, vm_state, task_state, power_state, memory_mb '
            'FROM instances WHERE uuid = %(id)s'
        ) or [{}]
        assert row, 'The server has no host yet'
        return row

    @property
    def migrations(self):
        return self._rows(
            'SELECT uuid, status FROM migrations '
            'WHERE instance_uuid = %(id)s ORDER BY id'
        )

    @property
    def ledger(self):
        return stamper.Ledger(self._stage.consoles.of(self.id))

    def forget_writes_on(self, host):
        self._stage.consoles.forget(self.id, host)

    def describe(self):
        faults = self._rows(
            'SELECT host, message FROM instance_faults '
            'WHERE instance_uuid = %(id)s ORDER BY id'
        )
        return f'{self.id}: {self.record}, {self.migrations}, {faults}'

    def _virsh(self, host, command, *arguments):
        libvirtd = self.cloud.hosts[host].libvirtd
        return libvirtd.virsh(command, self.id, *arguments)

    def _is(self, *states):
        record = self.record
        assert record['vm_state'] in states, f'It is not {states}'
        assert not record['task_state'], 'It still has a task'
        return record

    def wait_for_writes(self, host):
        def count():
            return sum(write[2] == host for write in self.ledger.writes)

        def has_written():
            assert count() >= goal, f'The guest does not write on {host}'

        goal = count() + 1
        eventually(has_written)

    def boot(self):
        def is_built():
            if self._rows(
                'SELECT 1 FROM instances WHERE uuid = %(id)s', 'nova_cell0'
            ):
                raise LookupError(
                    f'No host takes it: {self.show().get("fault")}'
                )
            self._is('active', 'error')

        eventually(is_built)
        self._is('active')
        self.wait_for_writes(cases.SOURCE)
        self._serials = self._serials_on(cases.SOURCE)
        assert len(set(self._serials)) == self.kind.disks
        assert all(self._serials)
        if not self.case.running:
            self._post('os-stop', None)
            eventually(lambda: self._is('stopped'))

    def _serials_on(self, host, *options):
        domain = etree.fromstring(self._virsh(host, 'dumpxml', *options))
        disks = domain.findall('devices/disk[@device="disk"]')
        return [disk.findtext('serial') for disk in disks]

    def _move(self, host):
        if self.case.is_live:
            self._post(
                'os-migrateLive', {'host': host, 'block_migration': True}
            )
        else:
            flavor = self._stage.catalog.flavor(self.kind, self._ram + 8, host)
            self._post('resize', {'flavorRef': flavor})

    def approach(self):
        """Begin the move, and return once it is held."""
        case = self.case
        if case.then:
            self._move(case.target)
            self._wait_in_the_move(lambda: self._is('resized'))
            self.wait_for_writes(case.target)
        if case.in_flight:
            speed = self.kind.grouped_mib // _COPY_SECONDS
            self._virsh(cases.SOURCE, 'migrate-setspeed', speed)
        holder = self.cloud.hosts[case.holder]
        self.hold = holds.Hold(holder, self.id, case.point)
        if case.then:
            self._post(case.then, None)
        else:
            self._move(case.target)

        def is_held():
            assert self.hold.is_reached, f'It is not at {case.point}'

        self._wait_in_the_move(is_held, *([] if case.then else ['finished']))
        if case.then == 'revertResize':
            # A revert returns to the disks as they were on the source.
            self.forget_writes_on(case.target)

    def _wait_in_the_move(self, check, *too_far):
        """Do not wait on for a move that has failed, or has gone past."""

        def check_unless_over():
            statuses = {each['status'] for each in self.migrations}
            if not statuses & {'error', 'failed', 'completed', *too_far}:
                check()

        eventually(check_unless_over)
        check()

    def take_off(self):
        """Let QEMU begin its copy."""

        def is_copying():
            job = self._virsh(cases.SOURCE, 'domjobinfo')
            assert 'File processed' in job, 'QEMU does not copy'

        self.hold.release()
        eventually(is_copying, interval=0.2)

    def recovers(self):
        """With no operator, it ends on one host with all that it wrote."""
        may_wait = () if self.case.then or self.case.is_live else ('resized',)
        at_rest = 'active' if self.case.running else 'stopped'

        def has_ended():
            # First, for Nova's start-up can reset a move that has not ended.
            entries = self._journal_entries()
            record = self._is(at_rest, *may_wait)
            if record['vm_state'] == 'resized':
                assert self.migrations[-1]['status'] == 'finished'
            else:
                assert not entries, f'The journals have {entries}'
                self._check_migrations()
            return record

        record = eventually(has_ended)
        self.ledger.check()
        host = record['host']
        assert host in self.case.ends, f'It has ended on {host}'
        if record['vm_state'] == 'resized':
            self._confirm(host, self.case.running)
        elif host != cases.SOURCE and not self.case.is_live:
            assert self.case.then, 'Nobody has confirmed the resize'
            self._ram += 8
        self.check(host, self.case.running)
        if not self.case.running:
            assert self.ledger.boots == 1, 'A stopped guest was started'
            self._post('os-start', None)
            self.check(host)

    @property
    def _hosts(self):
        return [host for host in self.cloud.hosts.values() if host.is_up]

    def _journal_entries(self):
        return [
            entry.title
            for host in self._hosts
            for entry in journal.of_all_hosts(host.instances)
            if entry.server == self.id
        ]

    def _confirm(self, host, running=True):
        if running:
            self.wait_for_writes(host)
        self._post('confirmResize', None)
        self._ram += 8

    def moves_again(self):
        (other,) = set(cases.BOTH) - {self.record['host']}
        earlier = len(self.migrations)
        if self.case.in_flight:
            self._virsh(self.record['host'], 'migrate-setspeed', 10_000)
        self._move(other)

        def has_ended():
            (migration,) = self.migrations[earlier:] or [{'status': None}]
            status = migration['status']
            assert status in (*_ENDED, 'finished'), 'The next move takes long'
            return status

        status = eventually(has_ended)
        assert status in ('finished', 'completed'), 'The next move has failed'
        if not self.case.is_live:
            eventually(lambda: self._is('resized'))
            self._confirm(other)
        self.check(other)

    def check(self, host, running=True):
        """It is on this host alone, and nothing of a move is left."""

        def is_tidy():
            record = self._is('active' if running else 'stopped')
            assert (record['host'], record['node']) == (host, host)
            assert record['memory_mb'] == self._ram, 'It has the wrong flavor'
            assert record['power_state'] == (1 if running else 4)
            self._check_migrations()
            self._check_allocations(host)
            for each in self._hosts:
                self._check_files(each, each.name == host)
            for each in self._hosts:
                self._check_host(each, each.name == host)

        eventually(is_tidy, interval=1)
        assert self._serials_on(host) == self._serials
        assert self._serials_on(host, '--inactive') == self._serials
        if running:
            self.check_writes(host)

    def _check_migrations(self):
        stuck = [m for m in self.migrations if m['status'] not in _ENDED]
        assert not stuck, 'A migration has not ended'

    def _check_allocations(self, host):
        consumers = [self.id, *(each['uuid'] for each in self.migrations)]
        rows = self.cloud.control.rows(
            'placement',
            'SELECT a.consumer_id, p.name AS host, c.name, a.used '
            'FROM allocations a, resource_providers p, resource_classes c '
            'WHERE a.resource_provider_id = p.id AND a.resource_class_id = '
            'c.id AND a.consumer_id IN %(consumers)s',
            consumers=consumers,
        )
        found = {tuple(row.values()) for row in rows}
        charges = self.kind.charges(self._ram).items()
        expected = {
            (self.id, self._provider(name, host), name, amount)
            for name, amount in charges
        }
        assert found == expected, f'The allocations are {sorted(found)}'

    def _provider(self, resource_class, host):
        return host

    def _check_files(self, host, is_home):
        """No directory and no journal entry names the server or its moves."""
        names = [self.id, *(each['uuid'] for each in self.migrations)]
        found = [
            os.path.join(parent, name)
            for top in ('nova', 'libvirt/nova-serials')
            for parent, folders, files in os.walk(
                host.directory / 'var/lib' / top
            )
            for name in folders + files
            if any(each in name for each in names)
            # A later rescan removes the hints of a shared volume's group.
            and not parent.endswith(('locks', 'shared'))
        ]
        expected = [str(host.instances / self.id)] * is_home
        assert found == expected, f'{host.name} has {found}'

    def _check_host(self, host, is_home):
        domains = host.libvirtd.virsh('list', '--all', '--uuid')
        assert (self.id in domains) == is_home, f'The domain on {host.name}'
        volumes = self.volumes_on(host.name)
        expected = ['ready'] * len(self.kind.groups) * is_home
        states = [volume['state'] for volume in volumes]
        assert states == expected, f'{host.name} has {volumes}'

    def volumes_on(self, host):
        return [v for v in self._stage.volumes(host) if self.id in v['name']]

    def check_writes(self, host):
        """The guest finds each write that it has acknowledged anywhere."""

        def has_read():
            ledger = self.ledger
            assert ledger.readings > earlier.readings, 'It reads nothing back'
            return ledger

        self.wait_for_writes(host)
        earlier = self.ledger
        self._virsh(host, 'send-key', 'KEY_A')
        ledger = eventually(has_read)
        ledger.check()
        lost = ledger.lost(earlier, self.kind.disks)
        assert not lost, f'{len(lost)} writes are lost, such as {lost[:3]}'
