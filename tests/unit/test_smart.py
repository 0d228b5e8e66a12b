"""Reading smartctl's answers, and keeping them for scrapes."""

import json
import os
import time

import pytest

from nova_serials.host import retry
from nova_serials.host.devices import smart
from nova_serials.host.locking import locks

GOOD = {'smart_status': {'passed': True}}
ATA = {'name': 'Percentage Used Endurance Indicator', 'value': 7}


@pytest.mark.parametrize(
    ('said', 'wear'),
    [
        ({}, None),
        ({'nvme_smart_health_information_log': {'percentage_used': 0}}, 0),
        ({'scsi_percentage_used_endurance_indicator': 120}, 1.2),
        ({'ata_device_statistics': {'pages': [{}, {'table': [ATA]}]}}, 0.07),
        ({'endurance_used': {'current_percent': 50}}, 0.5),
    ],
)
def test_the_wear_of_each_kind_of_drive(said, wear):
    health = smart.parse(json.dumps(GOOD | said).encode())
    assert (health.verdict, health.wear) == (smart.PASSED, wear)


def test_a_scrape_waits_for_no_drive_and_asks_each_seldom(
    tmp_path, monkeypatch
):
    """The drive is a pipe, which hangs until the test answers."""
    drive, calls, place = (
        tmp_path / 'drive',
        tmp_path / 'calls',
        tmp_path / 'l',
    )
    os.mkfifo(drive)
    tool = tmp_path / 'smartctl'
    tool.write_text(
        f'#!/bin/sh\necho "$@" >>{calls}\nexec timeout 60 cat {drive}\n'
    )
    tool.chmod(0o755)
    monkeypatch.setenv('PATH', f'{tmp_path}:{os.environ["PATH"]}')

    def verdict():
        found = smart.latest(str(place), {'id': str(drive)})
        return found['id'].verdict if found else None

    def age():
        for answer in place.glob('smart-*'):
            os.utime(answer, (0, time.time() - 3600))

    def answer(said):
        drive.write_text(json.dumps(said))
        lock = locks.SMART.of('id')
        assert retry.until(lambda: not locks.is_held(str(place), lock), 60)

    assert verdict() is None
    age()
    assert verdict() is None
    answer(GOOD)
    assert verdict() == verdict() == smart.PASSED
    (call,) = calls.read_text().splitlines()
    assert '--nocheck=standby' in call.split()

    for said in {'power_mode': 'STANDBY'}, {'smart_status': {'passed': False}}:
        age()
        assert verdict() == smart.PASSED
        answer(said)
    assert verdict() == smart.FAILED
    assert len(calls.read_text().splitlines()) == 3
