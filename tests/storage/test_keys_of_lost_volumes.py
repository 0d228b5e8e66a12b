"""An encrypted volume that has lost one of its drives."""

import pytest

from tests.rigs.drives import encrypted
from tests.rigs.drives import library
from tests.rigs.drives.encrypted import HEADER
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import holds
from tests.rigs.drives.loop_devices import read
from tests.rigs.drives.loop_devices import write


@pytest.mark.parametrize('lost', ['end', 'start'])
def test_a_delete_destroys_a_key_on_a_drive_that_is_left(host, lost):
    host.make_group('bulk', 'LVM', 32, 32)
    name = encrypted.new_spec(8).name
    host.add_volume(name, 'bulk', 40)
    drives = {
        drive.id: drive for drive in host.door.overview().group('bulk').drives
    }
    places = [
        (drives[part.drive].disk, drives[part.drive].start + part.start)
        for part in library.volume(host.door, name).parts
    ]
    # There is no device-mapper here, to write through.
    (first, start), (last, end) = places
    write(first, HEADER, start + MIB)
    write(last, b'noise', end)
    host.unplug(last if lost == 'end' else first)

    host.door.retire([name])

    if lost == 'end':
        assert not holds(first, HEADER)
    else:
        assert read(last, end, 5) == b'noise'
    assert (name, 'lost') not in host.states()
