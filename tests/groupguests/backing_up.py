"""What the tests of backups share."""

import contextlib
import threading
from unittest import mock

import nova.conf
import psutil

from nova_serials.backups import repository
from nova_serials.backups import settings
from nova_serials.host.qemu import monitor
from nova_serials.servers import backup_traces
from tests.groupguests import rig
from tests.groupguests import writing
from tests.rigs.guests import boot_sector

CONF = nova.conf.CONF
MIB = 1 << 20


def flavor(host, group='pair', ephemeral=0, swap=0, **more):
    specs = {f'disk_group:{r}': group for r in ('root', 'ephemeral', 'swap')}
    more.setdefault('backup', '6h')
    specs |= {f'disk_group:{key}': str(value) for key, value in more.items()}
    return host.flavor(specs, ephemeral, swap)


def stored(server):
    return repository.Repository(settings.require(CONF), server.id)


def read(server, backup, name='disk', most=128 * MIB):
    (disk,) = (disk for disk in backup.disks if disk.name == name)
    data = bytearray()
    with contextlib.closing(stored(server).read(backup, disk)) as chunks:
        while len(data) < most:
            data += next(chunks)
    return data


def writes_in(server, backup):
    """Return how many of the guest's writes it has, with no gap or other."""
    return writes_of(read(server, backup))


def writes_of(data):
    assert data.startswith(writing.IMAGE)
    data = data[boot_sector.FIRST * 512 :].rstrip(b'\0')
    count = -(-len(data) // 512)
    assert data == boot_sector.contents(count).rstrip(b'\0')
    return count


def domain_of(host, server):
    connection = host.compute.driver._host.get_connection()
    return connection.lookupByUUIDString(server.id)


def home_of(host, server):
    return host.directory / 'instances' / server.id


def nodes(host, server):
    ask = ('query-named-block-nodes', {'flat': True})
    return {n['node-name'] for n in monitor.ask(domain_of(host, server), *ask)}


def children(name):
    found = psutil.Process().children(recursive=True)
    return [child for child in found if name_of(child) == name]


def name_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name()


def scratch_servers():
    return children('qemu-nbd')


def is_clean(host, server):
    return not (
        [name for name in nodes(host, server) if name.startswith('bk-')]
        or backup_traces.has_nodes(home_of(host, server))
        or scratch_servers()
    )


class Held:
    """A backup that has its instant, and reads nothing until ``finish``."""

    def __init__(self, host, server):
        self._going, self._result = False, []
        reached = []
        store = repository.Repository.store

        def slowly(repo, *args, **kwargs):
            reached.append(True)
            check = repo._restic.check
            rig.wait_for('the test', lambda: check() and self._going)
            return store(repo, *args, **kwargs)

        def run():
            try:
                self._result.append(host.back_up(server.id))
            except Exception as error:
                self._result.append(error)

        with mock.patch.object(repository.Repository, 'store', slowly):
            threading.Thread(target=run, daemon=True).start()
            rig.wait_for('the instant', lambda: reached or self._result)
        assert not self._result

    def finish(self):
        self._going = True
        return self.outcome()

    def outcome(self):
        return rig.wait_for('the backup', lambda: self._result)[0]
