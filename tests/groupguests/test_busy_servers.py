"""Nova's operations on a server while an operator moves its disk."""

from unittest import mock

import pytest

from nova_serials.moves.drives import server_lock
from tests.groupguests import rig
from tests.groupguests import writing

SPECS = {'disk_group:root': 'pair'}


@pytest.fixture
def server(host):
    return writing.Server(host, host.flavor(SPECS))


def test_these_are_refused_and_the_move_continues(host, server):
    source = server.drive
    with (
        server.move() as command,
        mock.patch.object(server_lock, 'WAIT_SECONDS', 0.1),
    ):
        command.run_to('start_copy')
        for action, body in (
            ('reboot', {'type': 'SOFT'}),
            ('createImage', {'name': 'snapshot'}),
            ('pause', None),
            ('suspend', None),
            ('resize', {'flavorRef': host.flavor(SPECS, swap=8)}),
        ):
            server.act(action, body)
            assert server.show()['status'] == 'ACTIVE', action
            assert 'is moving a disk' in server.next_fault(), action
        with server.move() as second:
            code, said = second.finish()
        assert code == 1 and 'busy with another move' in said
        assert command.finish() == (0, '')

    assert server.drive != source and server.console().count('^') == 1
    server.has_lost_nothing()
    host.wait_for_volumes(1)


@pytest.mark.main_path
def test_these_cancel_the_move(host, server):
    source, image = server.drive, host.upload(writing.IMAGE)

    def during_a_move(operation):
        with server.move('--rate=1M') as command:
            command.run_to('start_copy')
            command.release()
            operation()
            code, said = command.finish()
        assert code == 1 and 'was cancelled' in said

    during_a_move(server.starts_with_everything)

    during_a_move(lambda: server.act('os-stop'))
    assert server.settle() == 'SHUTOFF'
    server.starts_with_everything('os-start')

    during_a_move(lambda: server.act('rescue', {'rescue_image_ref': image}))
    assert server.settle() == 'RESCUE'
    server.starts_with_everything('unrescue')
    assert server.drive == source
    host.wait_for_volumes(1)

    during_a_move(lambda: server.act('rebuild', {'imageRef': image}))
    assert server.settle() == 'ACTIVE'
    host.wait_for_volumes(1)

    during_a_move(host.delete_servers)
    host.wait_for_volumes(0)


@pytest.mark.periodic
@pytest.mark.parametrize('deletes', [False, True], ids=['reboot', 'delete'])
def test_they_cancel_a_move_whose_target_hangs(host, deletes):
    source, target = host.drives.uneven
    with host.cordoned(target):
        server = writing.Server(
            host, host.flavor({'disk_group:root': 'uneven'})
        )

    with server.move('--rate=1M') as command:
        command.run_to('start_copy')
        with host.drives.hung(target):
            command.release()
            server.keeps_writing()
            count = server.count()
            if deletes:
                host.api.delete_server(server.id)
            else:
                reboot = {'reboot': {'type': 'HARD'}}
                host.api.post_server_action(server.id, reboot)
            code, said = command.finish()
    assert code == 1 and 'was cancelled' in said

    if deletes:
        rig.wait_for('the delete', lambda: not host.api.get_servers())
    else:
        assert server.settle() == 'ACTIVE'
        server.has_booted_with(count)
        assert server.drive == source
    host.wait_for_volumes(0 if deletes else 1)


def test_a_move_is_refused_while_a_resize_can_be_reverted(host, server):
    old, kept = server.volume, server.count()
    server.act('resize', {'flavorRef': host.flavor(SPECS, swap=8)})

    with server.command('volume', 'move', old) as command:
        code, said = command.finish()

    assert code == 1 and command.steps == [], said
    server.revert(kept)
