"""The host's record cannot be written when a live move switches."""

import contextlib

import pytest

from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import run
from tests.rigs.guests import bare_guest
from tests.rigs.guests import stepping


@pytest.fixture
def drives(tmp_path_factory):
    """A host whose state directory is a small file system of its own."""
    with loop_devices.Host(tmp_path_factory.mktemp('h')) as drives:
        state = drives.directory / 'state'
        state.mkdir()
        run('mount', '-t', 'tmpfs', '-o', 'size=1m', 'state', state)
        try:
            drives.make_group('fast', 'RAW', 112, 112)
            yield drives
        finally:
            run('umount', '--lazy', state)


def apply(drives):
    """In this process, the settings of the suite's own host would count."""
    argv = ['group', 'apply', f'--config-file={drives.config_file}']
    with stepping.Command(argv) as command:
        return command.finish()


@pytest.mark.parametrize(
    'killed', [False, pytest.param(True, marks=pytest.mark.periodic)]
)
def test_the_guest_does_not_stay_paused(drives, killed):
    filler = drives.directory / 'state/filler'
    with bare_guest.daemon_for(drives) as daemon:
        server = bare_guest.Server(drives, daemon, 'fast', 100, pauses=4)
        server.start()
        source = library.volume(drives.door, server.volume).disks
        config = f'--config-file={drives.config_file}'
        with stepping.Command(
            ['volume', 'move', server.volume, config]
        ) as move:
            move.run_to('pause')
            with contextlib.suppress(OSError):
                filler.write_bytes(bytes(2 << 20))
            if killed:
                move.kill()
                code, said = apply(drives)
            else:
                code, said = move.finish()

        assert code == 1 and 'No space left' in said
        assert daemon.virsh('domstate', server.id).strip() == 'running'
        assert server.compare()[1]
        assert (
            library.volume(drives.door, server.volume).disks == source
        ) == killed

        filler.unlink()
        assert apply(drives)[0] == 0
        assert drives.states() == [(server.volume, 'ready')]
        assert server.compare()[1]
