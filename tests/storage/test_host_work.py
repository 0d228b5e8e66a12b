"""The host's own work keeps to what no guest was promised.

The waits are skipped. What counts is the limit that each request is under.
"""

import contextlib
import json
import os
import sys
import time
import types

import pytest

from nova_serials.groups import spec
from nova_serials.groups.pools import host_work
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host import throttle
from nova_serials.servers.access import contents
from nova_serials.volumes import throttles
from tests.rigs.drives import encrypted
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.storage import test_gate

KEYS = {'iops': 400, 'bandwidth': '100M'}
REQUEST = 256 << 10


def set_keys(host, **keys):
    group = {'name': 'fast', 'policy': 'RAW', 're': list(host.images)}
    host.write_selector([group | keys])


@pytest.fixture
def requests(monkeypatch):
    """The size and the rate of each request that was under a limit."""
    made, take = [], throttle.Throttle.take

    def noting(self, size):
        size = take(self, size)
        if self.limit:
            made.append((size, self.limit.rate))
        return size

    clock = types.SimpleNamespace(monotonic=time.monotonic, sleep=float)
    monkeypatch.setattr(throttle, 'time', clock)
    monkeypatch.setattr(throttle.Throttle, 'take', noting)
    return made


@pytest.fixture
def crowded(host, raw):
    """Two drives, of which a neighbour has over half each."""
    disks = raw(128, 128)
    for name in 'ab':
        host.door.create([spec.VolumeSpec(name, 'fast', 70 * MIB)])
    set_keys(host, **KEYS)
    return disks


def create(host, requests, wanted):
    (volume,) = host.door.create([wanted])
    requests.clear()
    return volume


def total(requests):
    """Return the bytes, once each request is found within the limit."""
    assert max(size for size, _ in requests) <= REQUEST
    assert all(5 * MIB <= rate <= 51 * MIB for _, rate in requests)
    return sum(size for size, _ in requests)


def test_zeroing_moving_and_erasing(host, crowded, requests):
    data = os.urandom(8 * MIB)

    (volume,) = host.door.create([spec.VolumeSpec('v', 'fast', 8 * MIB)])
    assert total(requests) == 8 * MIB

    loop_devices.write(volume.device, data)
    requests.clear()
    assert host.cli('volume', 'move', 'v')[0] == 0
    # Zero, read, write and read back.
    assert total(requests) >= 4 * 8 * MIB
    assert library.volume(host.door, 'v').disks != volume.disks
    assert loop_devices.read(host.door.device_of('v')) == data

    requests.clear()
    assert host.cli('volume', 'delete', 'v')[0] == 0
    assert total(requests) >= 8 * MIB
    assert not any(loop_devices.holds(disk, data[:64]) for disk in crowded)


@pytest.mark.parametrize(
    'kind', ['plain', pytest.param('encrypted', marks=pytest.mark.periodic)]
)
def test_an_image_goes_in_and_comes_out(host, crowded, requests, kind):
    wanted = spec.VolumeSpec('v', 'fast', 8 * MIB)
    wanted = encrypted.new_spec(8) if kind == 'encrypted' else wanted
    create(host, requests, wanted)
    image, back = host.directory / 'image', host.directory / 'back'
    with image.open('wb') as file:
        file.truncate(8 * MIB)
        for offset in [*range(0, 5 * MIB, 16384), 7 * MIB + 512]:
            os.pwrite(file.fileno(), os.urandom(1000), offset)

    def convert(disk):
        disk.run(['qemu-img', 'convert', '-f', 'raw', disk.name, str(back)])

    contents.fill(host.door, wanted.name, str(image), 'raw')
    # The pieces are joined, and the large holes left out.
    assert len(requests) < 80 and total(requests) < 6 * MIB
    requests.clear()
    contents.read_with(host.door, wanted.name, convert)
    assert total(requests) == 8 * MIB
    assert back.read_bytes() == image.read_bytes()


@pytest.mark.periodic
def test_mkfs(host, crowded, requests):
    volume = create(host, requests, spec.VolumeSpec('v', 'fast', 32 * MIB))

    contents.format_with(
        *(host.door, 'v', str(host.directory)),
        lambda path: loop_devices.run('mkfs.ext4', '-q', path),
    )

    assert total(requests)
    loop_devices.run('e2fsck', '-fn', volume.device)


@pytest.mark.periodic
def test_a_drive_that_fails_a_fill_says_so(host, crowded, monkeypatch):
    host.door.create([spec.VolumeSpec('v', 'fast', 8 * MIB)])
    (host.directory / 'image').write_bytes(os.urandom(8 * MIB))

    def fail(*args):
        raise OSError(5, 'Input/output error')

    monkeypatch.setattr(os, 'pwritev', fail)
    with pytest.raises(process.HostError, match='Input/output error'):
        contents.fill(host.door, 'v', str(host.directory / 'image'), 'raw')


def test_jobs_divide_what_is_left_and_follow_it(host, crowded, monkeypatch):
    monkeypatch.setattr(throttle, 'ASK_SECONDS', 0)
    # However busy this machine is.
    monkeypatch.setattr(host_work, '_COUNTED_SECONDS', 3600)

    def becomes(test):
        return retry.until(lambda: test(allowed.rate), 60)

    with throttles.of(host.door, ['a']) as allowed:
        alone = allowed.rate
        with contextlib.ExitStack() as stack:
            for name in 'aab':
                assert stack.enter_context(
                    throttles.of(host.door, [name])
                ).rate
            assert becomes(lambda rate: rate == alone // 3)
        assert becomes(lambda rate: rate == alone)

        host.door.extend('a', 72 * MIB)
        assert becomes(lambda rate: alone / 1.5 < rate < alone)
        set_keys(host)
        assert becomes(lambda rate: rate is None)
        set_keys(host, bandwidth='1M')
        assert becomes(lambda rate: rate and rate < MIB)


def test_a_service_that_is_not_root_gets_the_same_limit(host, crowded):
    test_gate.configure(host)
    line = (
        "(job := sys.modules['nova_serials.volumes.throttles'].of(volumes, "
        "['a'])).__enter__().limit"
    )
    script = f'import nova_serials.volumes.throttles\n{test_gate.SERVICE}'
    arguments = (host.config_file, host.groups_file, json.dumps([line]))

    said = loop_devices.run(sys.executable, '-c', script, *arguments)

    with throttles.of(host.door, ['b']) as allowed:
        assert json.loads(said) == [repr(allowed.limit)] != ['None']
