"""The samples that the commands write. ``make`` runs this on the release."""

import pathlib
import sys
import tempfile

from tests.upgrade import hosts
from tests.upgrade import samples

MIB = samples.MIB
#: More than the release zeroes in one stretch.
LEAVING_MIB = 260
#: As long as a name can be, which is too long for GPT and for LVM.
LONG_NAME = 'Long-' * 25 + 'end'

_RAW = {
    'Main': ('RAW', {'main-a': 12, 'main-b': 14, 'main-4k': 8}),
    'spare': ('RAW', {'spare': 10}),
    'big': ('RAW', {'big': 264}),
}
_LVM_AND_MIRRORS = {
    'Main': ('LVM', {'main-a': 12, 'main-b': 14}),
    'spare': ('LVM', {'spare': 13}),
    'big': ('LVM', {'big': 264}),
    'pair': ('LVM', {'pair-a': 10, 'pair-b': 10}),
    'trio': ('RAW', {'trio-a': 16, 'trio-b': 16, 'trio-c': 16}),
    'duo': ('RAW', {'duo-a': 10, 'duo-b': 10}),
}
_MOVES = {'fast': ('RAW', {'from': 10, 'to': 10})}
#: Each is also the name of the volume whose move is killed there.
_STEPS = ('copying', 'renamed', 'switched')


def check_release(package, site):
    if package != [f'{site}/nova_serials']:
        sys.exit(f'The code in {package} is running, and not the release')


def leave_half_erased(host, group):
    made = host.json(
        f'volume create leaving --group {group} --size {LEAVING_MIB}M'
    )
    host.call('fill', made['device'], 'erased by now', 0, MIB)
    host.call('fill', made['device'], 'secret', made['size'] - MIB, MIB)
    host.kill_while_erasing('volume delete leaving')
    assert not samples.find(host.images[group], 'erased by now')
    assert samples.find(host.images[group], 'secret')


def _used_drives(directory, layout):
    images = {}
    for _, drives in layout.values():
        for name, mib in drives.items():
            images[name] = directory / name
            with images[name].open('wb') as file:
                file.truncate(mib * MIB)
                if name != 'big':
                    file.seek(MIB)
                    file.write(b'old ' * ((mib - 2) * MIB // 4))
    return images


class _Writer:
    def __init__(self, host, layout):
        self.host = host
        self.groups = {
            name: {'policy': policy, 'drives': list(drives)}
            for name, (policy, drives) in layout.items()
        }
        self.sample = {'groups': self.groups, 'data': {}}
        host.configure(self.groups)

    def create(self, name, group, mib, flags=''):
        line = f'volume create {name} --group {group} --size {mib}M {flags}'
        return self.fill(self.host.json(line), f'data of {name}')

    def fill(self, volume, text):
        device, size = volume['device'], volume['size']
        self.host.call('fill', device, text, 0, size)
        self.sample['data'][volume['name']] = {
            'size': size,
            'sha256': self.host.call('digest', device, 0, size),
        }
        return volume

    def leave_unerased(self, name):
        self.host.run(f'volume delete {name} --no-wait')
        del self.sample['data'][name]

    def volumes(self):
        host = self.host
        self.create(LONG_NAME, 'Main', 2)
        # LVM reserves this ending.
        self.create('old_tmeta', 'Main', 1)
        self.create('grown', 'Main', 2)
        self.fill(host.json('volume extend grown --size 3M'), 'grown')

        self.create('first', 'spare', 1)
        self.create('gone', 'spare', 2)
        self.sample['clean'] = samples.find(host.images['spare'], 'of gone')
        host.run('volume delete gone')
        del self.sample['data']['gone']

    def mirrors(self):
        host = self.host
        made = [
            self.create('single', 'pair', 2, '--replicas 1'),
            self.create('scaled', 'trio', 3, '--replicas 3'),
            self.create('hurt', 'trio', 2, '--replicas 3'),
            self.create('stopped', 'duo', 1, '--replicas 2'),
        ]
        self.sample['mirrors'] = {m['name']: m['device'] for m in made}
        _, scaled, hurt, _ = made
        # Each leaves a replica behind with data that is out of date.
        host.run(f'replica remove scaled {host.disks["trio-b"]}')
        self.fill(scaled, 'after the removal')
        array = f'/sys/block/$(basename $(realpath {hurt["device"]}))'
        host.call('shell', f'echo faulty > {array}/md/rd0/state')
        self.fill(hurt, 'after the failure')
        host.run('replica show hurt')
        host.run('replica check stopped')

    def save(self, directory, views):
        """Store the drives, and then what the release lists of them."""
        host = self.host
        state = self.sample['state'] = host.call('get_files', host.state_path)
        samples.save_drives(directory, host.images)
        self.sample['views'] = {}
        for name, (without, has_state, lines) in views.items():
            host.configure(self.groups, state if has_state else {}, without)
            self.sample['views'][name] = {
                'without': without,
                'has_state': has_state,
                'listings': {line: host.listing(line) for line in lines},
            }
        samples.save(directory, self.sample)


def raw(site, directory, scratch):
    with hosts.on_loop_devices(scratch, _used_drives(scratch, _RAW)) as host:
        check_release(host.call('package'), site)
        writer = _Writer(host, _RAW)
        host.run('group apply')
        writer.create('alone', 'Main', 2, '--exclusive')
        writer.volumes()
        leave_half_erased(host, 'big')
        listings = ['group list', 'group show', 'volume list']
        writer.save(
            directory,
            {
                'whole': ([], True, listings),
                'a drive is missing': (['main-4k'], True, listings),
            },
        )


def lvm_and_mirrors(site, directory, scratch):
    images = _used_drives(scratch, _LVM_AND_MIRRORS)
    with hosts.in_a_guest(images) as host:
        check_release(host.call('package'), site)
        writer = _Writer(host, _LVM_AND_MIRRORS)
        host.call(
            'shell',
            f'vgcreate spare {host.disks["spare"]}\n'
            'lvcreate --size 4m --name theirs spare',
        )
        host.run('group apply')
        writer.volumes()
        assert ',' in writer.create('wide', 'Main', 10)['disk']
        writer.mirrors()
        leave_half_erased(host, 'big')
        # The others stop as in a crash.
        host.run('replica stop stopped')
        writer.sample['pulled'] = ['duo-b']
        host.call('shell', 'mdadm --stop --scan; dmsetup remove_all; sync')
        listings = ['group list', 'group show', 'volume list', 'replica list']
        records = [
            'replica show scaled',
            'replica show stopped',
            'replica events',
        ]
        writer.save(
            directory,
            {
                'whole': ([], True, listings + records),
                'a drive is missing': (['main-b'], True, ['group show Main']),
                'the drives alone': ([], False, ['replica list', *records]),
                "the host's copy alone": (list(images), True, records),
            },
        )


def moves(site, directory, scratch):
    with hosts.on_loop_devices(scratch, _used_drives(scratch, _MOVES)) as host:
        check_release(host.call('package'), site)
        writer = _Writer(host, _MOVES)
        host.run('group apply')
        host.run(f'group cordon {host.disks["to"]}')
        for name in (*_STEPS, 'leaving'):
            writer.create(name, 'fast', 2)
        # First, since a delete would end the moves.
        writer.leave_unerased('leaving')
        host.run(f'group uncordon {host.disks["to"]}')
        host.run(f'group cordon {host.disks["from"]}')
        for name in _STEPS:
            host.kill_while_moving(name, name)
            # Only the current copy has this.
            writer.fill(host.volumes()[name], f'newer in {name}')
        writer.save(directory, {'whole': ([], True, ['volume list'])})


def in_a_directory(site, directory, scratch):
    files = scratch / 'files'
    files.mkdir()
    with hosts.beside(scratch, {'files': str(files)}, {}) as host:
        check_release(host.call('package'), site)
        writer = _Writer(host, {'Files': ('HOST', ['files'])})
        host.run('group apply')
        writer.create(LONG_NAME, 'Files', 2)
        writer.create('grown', 'Files', 1)
        writer.create('leaving', 'Files', 1)
        writer.fill(host.json('volume extend grown --size 3M'), 'grown')
        writer.leave_unerased('leaving')
        host.images = {path.name: path for path in sorted(files.iterdir())}
        writer.save(directory, {'whole': ([], True, ['volume list'])})
        state = samples.with_path(writer.sample, files, samples.GROUP_PATH)
        samples.save(directory, writer.sample | {'state': state})


if __name__ == '__main__':
    made = pathlib.Path(sys.argv[2])
    write = {
        'raw': raw,
        'lvm-and-mirrors': lvm_and_mirrors,
        'moves': moves,
        'directory': in_a_directory,
    }[made.name]
    with tempfile.TemporaryDirectory() as scratch:
        write(sys.argv[1], made, pathlib.Path(scratch))
