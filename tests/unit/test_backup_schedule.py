"""The extra spec for backups, and when they are due."""

import collections
import contextlib
import random
import shlex
import socket
import uuid

import hypothesis
from hypothesis import strategies as st
import pytest

from nova_serials import exceptions
from nova_serials.backups import requests
from nova_serials.backups import schedule
from nova_serials.cmd import main
from nova_serials.flavors import corrections
from nova_serials.flavors import flavor_specs
from nova_serials.groups import errors
from nova_serials.servers.access import qemu_sockets

HOUR = 3600
NOW = 1_800_000_000
SERVER = str(uuid.UUID(int=1))
TRAIT = 'trait:CUSTOM_DISK_GROUP_BACKUP'


def test_the_specs_ask_for_a_host_that_can_back_up(capsys):
    argv = 'flavor specs --disk 1 --root-group a --backup 360m'

    assert main.main(argv.split()) == 0

    specs = dict(
        w.split('=') for w in shlex.split(capsys.readouterr().out)[1::2]
    )
    assert (specs['disk_group:backup'], specs.pop(TRAIT)) == ('6h', 'required')
    assert flavor_specs.parse(specs, 1, 0, 0).backup == 6 * HOUR
    fix = corrections.correct(specs, (1, 0, 0), None)
    assert (fix.to_set, fix.to_unset) == ({TRAIT: 'required'}, [])


@pytest.mark.parametrize(
    ('role', 'interval', 'reason'),
    [
        *(
            ('root', text, 'as in 30m')
            for text in ('', '0h', '6', '6h\n', '٦h')
        ),
        ('swap', '6h', 'Only a root or an ephemeral'),
        ('ephemeral', '6h', 'Only a root or an ephemeral'),
        (None, '6h', 'need a group'),
    ],
)
def test_a_flavor_that_would_get_no_backups_is_refused(role, interval, reason):
    specs = {'disk_group:backup': interval}
    specs |= {f'disk_group:{role}': 'a'} if role else {}

    with pytest.raises(flavor_specs.InvalidFlavor, match=reason):
        flavor_specs.parse(specs, 1, 0, 512).accounting()


@hypothesis.settings(derandomize=True)
@hypothesis.given(st.uuids(), st.integers(60, 99 * HOUR), st.integers(0, NOW))
def test_backups_come_one_interval_apart(server, interval, last):
    first = schedule.due(str(server), interval, 0, last, NOW)
    later = first + interval / 2

    assert last < first <= last + interval
    assert (
        schedule.due(str(server), interval, 0, later, later)
        == first + interval
    )


def test_servers_that_were_made_together_are_spread():
    chance = random.Random(1)
    servers = [str(uuid.UUID(int=chance.getrandbits(128))) for _ in range(600)]

    hours = collections.Counter(
        (schedule.due(server, 6 * HOUR, 0, NOW, NOW) - NOW - 1) // HOUR
        for server in servers
    )

    assert sorted(hours) == list(range(6))
    assert max(hours.values()) < 130


@pytest.mark.parametrize('last', [None, NOW - 1, NOW + 999 * HOUR])
def test_new_disks_and_a_wrong_clock_do_not_put_a_backup_off(last):
    due = schedule.due(SERVER, 24 * HOUR, NOW, last, NOW)

    assert NOW <= due < NOW + schedule.FIRST_SECONDS


def test_failures_are_tried_again_ever_more_slowly():
    pauses = [
        schedule.due(SERVER, HOUR, 0, 1, NOW, schedule.Failures(n, NOW)) - NOW
        for n in (1, 2, 3, 9999)
    ]

    assert pauses == [120, 240, 480, HOUR]


def test_an_asker_that_reads_nothing_holds_up_no_backup(monkeypatch):
    monkeypatch.setattr(requests, '_EVERY_SECONDS', 0)
    ours, asker = socket.socketpair()
    ours.settimeout(10)
    with ours, asker, contextlib.suppress(BrokenPipeError):
        answer = requests.Answer(sink := ours.makefile('wb'))
        for _ in range(20_000):
            answer.check()

        asker.close()
        with pytest.raises(exceptions.Error, match='was cancelled'):
            answer.check()
        sink.close()


def test_the_helper_follows_no_link_to_another_socket(tmp_path):
    other, path = tmp_path / 'other', tmp_path / qemu_sockets.NAME
    send = qemu_sockets._send_connection.__wrapped__

    with socket.create_server(str(other), family=socket.AF_UNIX):
        for link in path.symlink_to, path.hardlink_to:
            link(other)
            with pytest.raises(errors.InvalidRequest, match='not the socket'):
                send(None, str(tmp_path), '0' * 32)
            path.unlink()
