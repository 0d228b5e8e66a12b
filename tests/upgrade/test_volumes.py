"""Today's commands, on the drives that a release has written.

The tests of a sample share its host, since a guest is slow to boot. Each
changes only what no other test relies on.
"""

import hashlib
import json

import pytest

from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices
from tests.rigs.released import released
from tests.upgrade import hosts
from tests.upgrade import samples

MIB = samples.MIB
CANARY = b'not zeroed again'


def known_part(found, stored):
    """Leave out the keys that are newer than the release, and sort rows."""
    if isinstance(found, dict) and isinstance(stored, dict):
        return {
            k: known_part(found[k], stored[k]) for k in found if k in stored
        }
    if isinstance(found, list) and isinstance(stored, list) and stored:
        rows = (known_part(row, stored[0]) for row in found)
        return sorted(rows, key=lambda row: json.dumps(row, sort_keys=True))
    return found


def holds(host, device, data, offset=0):
    found = host.call('digest', device, offset, len(data))
    return found == hashlib.sha256(data).hexdigest()


def is_intact(host, sample, volume):
    stored = sample['data'][volume['name']]
    found = host.call('digest', volume['device'], 0, stored['size'])
    return found == stored['sha256']


class _Volumes:
    """What holds for both policies."""

    @pytest.fixture(scope='class', params=samples.releases('raw'))
    def unpacked(self, request, tmp_path_factory):
        directory = tmp_path_factory.mktemp(self.kind)
        sample, images = samples.load(request.param, self.kind, directory)
        assert samples.find(images['big'], 'secret')
        for offset in sample['clean']:
            loop_devices.write(images['spare'], CANARY, offset)
        return sample, images, directory

    @pytest.fixture(scope='class')
    def sample(self, unpacked):
        return unpacked[0]

    @pytest.fixture(scope='class')
    def untouched(self, unpacked):
        _, images, directory = unpacked
        with self.attach(directory, images) as host:
            yield host

    @pytest.fixture(scope='class')
    def listings(self, untouched, sample):
        found = {}
        for name, view in sample['views'].items():
            state = sample['state'] if view['has_state'] else {}
            untouched.configure(sample['groups'], state, view['without'])
            for line in view['listings']:
                found[name, line] = untouched.listing(line)
        return found

    @pytest.fixture(scope='class')
    def host(self, untouched, sample, listings):
        """The host once it is listed, and then started as after a reboot."""
        # Only the note of its clean stop lets a mirror start without these.
        pulled = sample.get('pulled', ())
        untouched.configure(sample['groups'], sample['state'], pulled)
        untouched.run('group apply')
        untouched.run('replica start')
        return untouched

    def test_all_is_listed_as_the_release_listed_it(self, sample, listings):
        for (view, line), found in listings.items():
            stored = sample['views'][view]['listings'][line]
            expected = known_part(stored, stored)
            assert known_part(found, stored) == expected, (view, line)

    def test_every_volume_has_its_data(self, host, sample):
        volumes = host.volumes()
        for name in sample['data'].keys() - {'old_tmeta'}:
            assert is_intact(host, sample, volumes[name]), name

    def test_the_erase_is_finished_and_its_room_reads_zeros(self, host):
        assert 'leaving' not in host.volumes()
        assert samples.find(host.images['big'], 'secret') == []

        made = host.json('volume create next --group big --size 260M')

        for offset in (0, 256 * MIB):
            assert holds(host, made['device'], bytes(4 * MIB), offset)

    def test_only_the_clean_range_is_spared_an_erase(self, host, sample):
        made = host.json('volume create rest --group spare --size 6M')

        clean = CANARY.ljust(MIB, b'\0') * len(sample['clean'])
        assert holds(host, made['device'], clean.ljust(6 * MIB, b'\0'))

    def test_volumes_grow_come_and_go_beside_the_others(self, host, sample):
        assert is_intact(host, sample, host.volumes()['old_tmeta'])

        grown = host.json('volume extend grown --size 4M')
        made = host.json('volume create new --group Main --size 2M')
        assert holds(host, grown['device'], bytes(MIB), 3 * MIB)
        assert holds(host, made['device'], bytes(2 * MIB))
        host.call('fill', grown['device'], 'more', 3 * MIB, MIB)
        host.call('fill', made['device'], 'new', 0, 2 * MIB)
        host.run('volume delete old_tmeta')

        volumes = host.volumes()
        assert 'old_tmeta' not in volumes
        for drive in sample['groups']['Main']['drives']:
            assert samples.find(host.images[drive], 'old_tmeta 0.') == []
        for name in sample['data'].keys() - {'old_tmeta'}:
            assert is_intact(host, sample, volumes[name]), name


class TestRaw(_Volumes):
    kind = 'raw'
    attach = staticmethod(hosts.on_loop_devices)


class TestLvmAndMirrors(_Volumes):
    kind = 'lvm-and-mirrors'

    def attach(self, directory, images):
        return hosts.in_a_guest(images)

    def states(self, host, name):
        rows = host.listing(f'replica list {name}')
        return {row['disk']: row['state'] for row in rows}

    def test_mirrors_start_under_their_paths(self, host, sample):
        volumes = host.volumes()
        paths = {name: volumes[name]['device'] for name in sample['mirrors']}
        assert paths == sample['mirrors']

    def test_a_mirror_is_scaled_onto_a_new_replica(self, host, sample):
        a, b, c = (host.disks[f'trio-{letter}'] for letter in 'abc')
        assert self.states(host, 'scaled') == {
            'trio-a': 'Healthy',
            'trio-b': 'Removed',
            'trio-c': 'Healthy',
        }

        host.run(f'replica delete scaled {b}')
        host.run('replica add scaled --wait')
        host.run(f'replica remove scaled {a}')
        host.run(f'replica remove scaled {c}')

        assert self.states(host, 'scaled') == {
            'trio-a': 'Removed',
            'trio-b': 'Healthy',
            'trio-c': 'Removed',
        }
        assert is_intact(host, sample, host.volumes()['scaled'])

    def test_a_failed_replica_stays_out(self, host):
        states = sorted(self.states(host, 'hurt').values())
        assert states == ['Failed', 'Healthy', 'Healthy']

    def test_a_replica_on_lvm_grows_on_its_own_drive(self, host, sample):
        grown = host.json('volume extend single --size 3M')
        # This would find no drive if the first replica had spilled over.
        host.run('replica add single --wait')

        assert self.states(host, 'single') == {
            'pair-a': 'Healthy',
            'pair-b': 'Healthy',
        }
        assert is_intact(host, sample, grown)
        assert holds(host, grown['device'], bytes(MIB), 2 * MIB)


def assert_listed_as_by_the_release(host, sample):
    for line, stored in sample['views']['whole']['listings'].items():
        found = host.listing(line)
        assert known_part(found, stored) == known_part(stored, stored)


def assert_only_current_data_is_left(host, sample):
    rows = host.json('volume list')
    assert sorted(row['name'] for row in rows) == sorted(sample['data'])
    for row in rows:
        assert row['state'] == 'ready'
        assert is_intact(host, sample, row), row['name']


@pytest.mark.parametrize('release', samples.releases('moves'))
def test_interrupted_moves_end_on_the_current_copy(release, tmp_path):
    sample, images = samples.load(release, 'moves', tmp_path)
    assert json.loads(samples.state_text(sample)['drives.json'])['moves']
    assert all(samples.find(image, 'data of') for image in images.values())
    with hosts.on_loop_devices(tmp_path, images) as host:
        host.configure(sample['groups'], sample['state'])
        assert_listed_as_by_the_release(host, sample)

        host.run('group apply')

        assert_only_current_data_is_left(host, sample)
        rows = host.listing('volume list')
        assert {row['name']: row['disk'] for row in rows} == {
            'copying': 'from',
            'renamed': 'from',
            'switched': 'to',
        }
        # That is in each old copy, and in the deleted volume.
        for image in host.images.values():
            assert samples.find(image, 'data of') == []

        host.run(f'group drain {host.disks["from"]}')
        host.run('group apply')

        assert_only_current_data_is_left(host, sample)
        assert samples.find(host.images['from'], 'newer in') == []


@pytest.mark.parametrize('release', samples.releases('directory'))
def test_a_directory_keeps_its_volumes(release, tmp_path):
    directory = tmp_path / 'files'
    sample, files = samples.load(release, 'directory', directory)
    (leaving,) = (f for name, f in files.items() if name.startswith('leaving'))
    state = samples.with_path(sample, samples.GROUP_PATH, directory)
    with hosts.beside(tmp_path, {'files': str(directory)}, {}) as host:
        host.configure(sample['groups'], state)
        assert_listed_as_by_the_release(host, sample)

        host.run('group apply')

        assert_only_current_data_is_left(host, sample)
        assert not leaving.exists()
        grown = host.json('volume extend grown --size 4M')
        assert is_intact(host, sample, grown)
        assert holds(host, grown['device'], bytes(MIB), 3 * MIB)


@pytest.mark.periodic
def test_the_release_works_on_a_directory_beside_us(tmp_path, monkeypatch):
    """It tells volumes apart by their ranges, also to destroy a key."""
    directory, site = tmp_path / 'files', tmp_path / 'site'
    directory.mkdir()
    released.install(site)
    disks = {'files': str(directory)}
    first, second = (encrypted.new_spec(1).name for _ in range(2))
    with hosts.beside(tmp_path, disks, {}) as new:
        monkeypatch.setenv('PYTHONPATH', str(site))
        with hosts.beside(tmp_path, disks, {}) as old:
            assert old.call('package') == [str(site / 'nova_serials')]
            for host in (old, new):
                host.configure({'g': {'policy': 'HOST', 'drives': ['files']}})
            new.run('group apply')
            for name in (first, second, 'ours'):
                new.run(f'volume create {name} --group g --size 1M')
            old.run('volume create theirs --group g --size 1M')
            old.run('volume extend ours --size 2M')
            new.run('volume extend theirs --size 3M')

            old.run(f'volume delete {first}')

            for host in (old, new):
                sizes = {n: v['size'] for n, v in host.volumes().items()}
                assert sizes == {
                    second: MIB,
                    'ours': 2 * MIB,
                    'theirs': 3 * MIB,
                }
            file = new.volumes()[second]['device']
    assert encrypted.HEADER in loop_devices.read(file)
