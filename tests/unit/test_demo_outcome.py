"""The demo must notice every way in which a serial can be wrong."""

import dataclasses
import json

import pytest

from tests.demo import main
from tests.rigs.guests import sightings
from tests.rigs.guests import tiny_guest

ROOT = '0c3a6b0e-52d1-4f0a-9d55-3b1f6c7e8a01'
DATA = 'e94f27b8-1c60-4b7d-8a23-5d0e9f4c6b02'
BDM_UUIDS = {
    sightings.LocalDisk('root', 1024, 'system'): ROOT,
    sightings.LocalDisk('ephemeral', 2048, 'data'): DATA,
}
METADATA = {
    'devices': [
        {'tags': ['system'], 'serial': ROOT},
        {'tags': ['data'], 'serial': DATA},
    ]
}


def boot(root=ROOT[:20], data=DATA[:20]):
    console = (
        'TINY-GUEST-BEGIN 1\r\n'
        f'disk name=vda size={1 << 30} serial={root} links=virtio-{root}, '
        'marker=aa state=new\r\n'
        f'disk name=vdb size={2 << 30} serial={data} links=virtio-{data}, '
        'marker=bb state=new\r\n'
        f'metadata {json.dumps(METADATA)}\r\n'
        'TINY-GUEST-END 1\r\n'
        'TINY-GUEST-BEGIN 2\r\ndisk name=v'
    )
    (report,) = tiny_guest.parse(console)
    return sightings.collect(BDM_UUIDS, 'virtio', report)


def boot_with(**changes):
    root, data = boot()
    return [root, dataclasses.replace(data, **changes)]


def test_matching_serials_pass(capsys, monkeypatch):
    monkeypatch.setenv('COLUMNS', '200')

    assert main.show(boot(), boot(), as_json=False) == 0

    output, errors = capsys.readouterr()
    (row,) = [line for line in output.splitlines() if 'vdb' in line]
    assert [cell.strip() for cell in row.strip('|').split('|')] == [
        *('ephemeral (vdb)', 'data', DATA, DATA),
        *(DATA[:20], f'virtio-{DATA[:20]}', 'same'),
    ]
    assert not errors


def test_the_table_fits_a_narrow_terminal(capsys, monkeypatch):
    monkeypatch.setenv('COLUMNS', '80')

    main.show(boot(), boot(), as_json=False)

    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert f'| serial in metadata      | {DATA} |' in lines


def test_kernel_names_may_change():
    assert main.show(boot(), boot_with(guest_device='vdc'), False) == 0


@pytest.mark.parametrize(
    'wrong',
    [
        boot(root='', data=''),
        boot(root=DATA[:20], data=ROOT[:20]),
        boot_with(guest_serial=DATA[:8]),
        boot_with(metadata_serial=None),
        boot_with(metadata_serial=ROOT),
        boot_with(by_id_links=()),
        boot_with(guest_device=None, guest_serial=None),
    ],
)
@pytest.mark.parametrize('at_first_boot', [True, False])
def test_a_wrong_serial_fails(capsys, wrong, at_first_boot):
    first_boot = wrong if at_first_boot else boot()

    assert main.show(first_boot, wrong, as_json=True) == 1

    output, errors = capsys.readouterr()
    assert json.loads(output)['ok'] is False
    assert 'ephemeral data: ' in errors


def test_a_serial_on_other_data_fails(capsys):
    assert main.show(boot(), boot_with(data_marker='cc'), False) == 1

    output, errors = capsys.readouterr()
    assert 'CHANGED' in output
    assert 'held' not in output
    assert 'data_marker was bb and is cc' in errors
