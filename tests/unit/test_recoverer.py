"""The recoverer, the question and ``disk recover``, on a small kind of move.

Each host has a real journal and socket, and a question runs the real relay.
"""

import collections
import enum
import json
import logging
import os
import pty
import subprocess
import sys
import threading
from unittest import mock

import pytest

from nova_serials.cmd import main
from nova_serials.health import move_checks
from nova_serials.host import retry
from nova_serials.moves import transfer
from nova_serials.moves.hosts import journal
from nova_serials.moves.hosts import offers
from nova_serials.moves.hosts import questions
from nova_serials.moves.hosts import recoverer
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts.plans import Current
from nova_serials.moves.hosts.plans import Plan

COMMAND = os.path.join(os.path.dirname(sys.executable), 'nova-serials')
LOSS = 'What the guest wrote there is lost.'


class Step(enum.Enum):
    START = 'start the guest'
    CONFIRM = 'have Nova confirm it'


class Host(recoverer.Recoverer):
    """It starts the guest once the other host answers, or is given up."""

    unlocked = (Step.CONFIRM,)

    def __init__(self, directory, name):
        self.directory = directory / name
        self.directory.mkdir()
        super().__init__(str(self.directory), name)
        self.config = directory / f'{name}.conf'
        self.config.write_text(
            f'[DEFAULT]\nhost={name}\ninstances_path={self.directory}'
        )
        self.locks = collections.defaultdict(threading.Lock)
        self.steps, self.done = (Step.START,), []
        self.during_a_step = lambda entry: None
        self.listener = relay.Listener(str(self.directory), name, None)
        self.listener.handlers |= {
            questions.REQUEST: super().answer,
            relay.RECOVER: offers.Service(
                self, lambda server: 'db', None
            ).serve,
        }
        self.register(journal.Kind.LIVE, self)
        self.listener.start()

    def server_lock(self, server):
        return self.locks[server]

    def receiver(self, address):
        if address == 'dead':
            return ['sh', '-c', 'echo "ssh: No route to host" >&2; exit 255']
        config = self.directory.with_name(f'{address}.conf')
        return [COMMAND, 'volume', 'receive', f'--config-file={config}']

    def facts(self, entry, ask):
        return ask() if entry.address else None

    def decide(self, entry, facts):
        if not isinstance(facts, questions.Silence):
            return Plan(Current.HERE, 'Known.', 'a', 'b', self.steps, True)
        if entry.other_lost:
            return Plan(Current.HERE, 'Lost.', 'a', '', self.steps, True, LOSS)
        return Plan(Current.UNKNOWN, f'No answer: {facts.reason}.', 'a', '')

    def act(self, step, entry, facts):
        self.during_a_step(entry)
        self.done.append((entry.server, step))

    def answer(self, question, entry, driven):
        return {'host': self.journal.host}

    def begin(self, server='s1', other='two', address=''):
        kind, role = journal.Kind.LIVE, journal.Role.SOURCE
        return self.journal.open(
            journal.Entry(server, f'm-{server}', kind, role, other, address)
        )

    def wait_for_end(self, server='s1'):
        assert retry.until(lambda: not self.journal.entries(server), 60)


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    monkeypatch.setattr(recoverer, 'FIRST_PAUSE', 0.05)
    made = [Host(tmp_path, name) for name in ('one', 'two')]
    for host in made:
        host.start()
    yield made
    for host in made:
        host.stop()
        host.listener.stop()


@pytest.fixture
def host(hosts):
    return hosts[0]


@pytest.fixture
def cli(host, capsys):
    def run(*words):
        given = [*words, '-f', 'json', f'--config-file={host.config}']
        root = logging.getLogger()
        with (
            mock.patch.multiple(root, handlers=[], level=root.level),
            # The service's own log would land in the command's.
            mock.patch.object(recoverer.LOG, 'disabled', True),
        ):
            code = main.main(given)
        out, err = capsys.readouterr()
        return code, json.loads(out or 'null'), err

    return run


def test_a_move_is_left_alone_until_novas_request_has_ended(host):
    ended = threading.Event()
    host.request_under_way = lambda: lambda: not ended.is_set()
    with host.driving('s1'):
        entry = host.begin()

    with pytest.raises(recoverer.Busy, match='under way'):
        host.recover(entry)
    assert host.done == []
    ended.set()

    host.wait_for_end()
    assert host.done == [('s1', Step.START)]
    assert retry.until(lambda: not host._servers, 60), 'it is idle'


def test_nothing_is_recovered_or_answered_during_the_start(hosts):
    one, two = hosts
    started = threading.Event()
    two.start(lambda: not started.is_set())
    two.begin(other='one')
    with one.driving('s1'):
        silence = one.ask(one.begin(address='two'))

    assert 'starting' in silence.reason
    assert two.done == []
    started.set()
    two.wait_for_end()


def test_a_step_that_hangs_holds_up_only_its_own_server(host):
    hanging, freed = threading.Event(), threading.Event()

    def hang(entry):
        if entry.server == 's1':
            hanging.set()
            freed.wait(60)

    def drive():
        with host.driving('s1'):
            host.done.append('driven')

    host.during_a_step = hang
    host.begin('s1')
    hanging.wait(60)
    driver = threading.Thread(target=drive)
    driver.start()
    host.begin('s2')

    host.wait_for_end('s2')
    assert host.locks['s1'].locked()
    freed.set()
    driver.join()
    assert host.done == [('s2', Step.START), ('s1', Step.START), 'driven']


def test_a_step_that_fails_is_taken_again(host, caplog):
    failures = [OSError('placement is down')] * 2

    def fail(entry):
        if failures:
            raise failures.pop()

    host.during_a_step = fail
    host.begin()

    host.wait_for_end()
    assert host.done == [('s1', Step.START)]
    assert caplog.text.count('has not ended. placement is down') == 1


def test_a_step_may_call_nova_which_takes_the_lock_and_drives(host):
    held = []

    def call_nova(entry):
        held.append(host.locks['s1'].locked())
        with host.driving('s1'):
            pass

    host.steps = (Step.START, Step.CONFIRM, Step.START)
    host.during_a_step = call_nova
    host.begin()

    host.wait_for_end()
    assert held == [True, False, True]


def test_the_other_host_answers_from_its_own_journal(hosts):
    one, two = hosts
    with one.driving('s1'), two.driving('s1'):
        entry = one.begin(address='two')
        assert one.ask(entry).state is None
        two.begin(other='one')

        assert one.ask(entry) == questions.Answer(
            'planned', driven=True, data={'host': 'two'}
        )

        two.journal.set('m-s1', other_host='three')
        assert 'no such move' in one.ask(entry).reason


def test_a_host_whose_service_has_stopped_cannot_be_asked(hosts):
    one, two = hosts
    two.listener.stop()
    with one.driving('s1'):
        silence = one.ask(one.begin(address='two'))

    assert 'No nova-compute listens' in silence.reason


@pytest.mark.parametrize(
    ('argv', 'reason'),
    [
        (['sleep', '60'], 'did not answer within'),
        (['false'], 'ended with status 1'),
        (['echo', 'ok'], 'cannot be read'),
        (['/no/ssh'], 'cannot run /no/ssh'),
    ],
)
def test_other_silences(argv, reason):
    question = questions.Question('s', 'm', 'live', 'one', 'two')
    seconds = 0.1 if argv[0] == 'sleep' else 60

    assert reason in questions.ask(argv, question, seconds).reason


def test_another_host_cannot_give_the_operators_word(host):
    line = relay.first_line(relay.RECOVER, words=['offer', 's1'])

    done = subprocess.run(
        host.receiver('one'), input=line, capture_output=True
    )

    assert (done.returncode, done.stdout) == (1, b'')
    assert b'only on its own hosts' in done.stderr


def test_a_dead_host_is_given_up_only_on_the_operators_word(host, cli):
    host.begin(address='dead')
    assert retry.until(lambda: host.obstacles, 60)

    code, plan, _ = cli('disk', 'recover', 'db', '--dry-run')
    assert (code, plan['server'], plan['loss']) == (0, 's1', LOSS)
    assert plan['reason'] == 'No answer: ssh: No route to host. Lost.'
    assert plan['steps'] == ['start the guest']
    code, same, err = cli('disk', 'recover', 's1')
    assert (code, same, host.done) == (1, plan, [])
    assert 'add --yes' in err

    assert cli('disk', 'recover', 's1', '--yes')[:2] == (0, plan)
    assert host.done == [('s1', Step.START)]
    assert host.journal.entries() == []


@pytest.mark.parametrize(('typed', 'code'), [(b'y\n', 1), (b'yes\n', 0)])
def test_a_terminal_is_asked(host, cli, monkeypatch, typed, code):
    host.begin(address='dead')
    keyboard, terminal = pty.openpty()
    with open(keyboard, 'wb', 0) as keys, open(terminal) as stdin:
        keys.write(typed)
        monkeypatch.setattr(sys, 'stdin', stdin)

        result, _, err = cli('disk', 'recover', 's1')

    assert (result, len(host.journal.entries())) == (code, code)
    assert f'{LOSS} Type "yes"' in err


def test_only_the_plan_that_was_shown_is_run(host):
    host.begin(address='dead')
    client = offers.Client(str(host.directory), 'one')
    offer = client.offer('s1')
    host.steps = (Step.CONFIRM,)

    with pytest.raises(transfer.CopyFailed, match='plan has changed'):
        client.accept(offer)

    assert not host.journal.get('m-s1').other_lost


def test_an_entry_that_cannot_be_read_waits_for_the_operator(host, cli):
    with host.driving('s1'):
        host.begin()
        (path,) = host.directory.glob('*/*/s1.*')
        path.write_text('{')
    assert retry.until(lambda: host.obstacles, 60)

    assert cli('disk', 'recover', 's1')[0] == 1
    assert cli('disk', 'recover', 's1', '--yes')[0] == 0
    assert (host.journal.entries(), host.done) == ([], [])


def test_each_mistake_gets_one_line(host, cli):
    def refusal(server):
        code, _, err = cli('disk', 'recover', server, '--yes')
        assert (code, err.count('\n')) == (1, 1)
        return err

    assert 'No move of server s1 is open' in refusal('s1')
    with host.driving('s1'), host.driving('s2'):
        host.begin('s1')
        host.begin('s2')
        assert 'is under way' in refusal('s1')
        assert 's1, s2' in refusal('db')
        host.stop()
    host.listener.stop()
    assert retry.until(lambda: 'Start it' in refusal('s1'), 60)


def test_doctor_names_each_move_that_has_not_ended(host, cli):
    def moves():
        rows = [row for row in cli('doctor')[1] if row['check'] == 'move']
        return [(row['status'], row['detail']) for row in rows]

    host.begin('s1', address='dead')
    assert retry.until(lambda: host.obstacles, 60)
    with host.driving('s2'), host.driving('s3'):
        host.begin('s2')
        host.begin('s3')
        host.journal.set('m-s3', resting=True)

        stuck, running, resting = moves()

    assert stuck == (
        'warning',
        'The live migration of server s1 to two has not ended. No answer: '
        'ssh: No route to host. If it stays so, run "nova-serials disk '
        'recover s1".',
    )
    assert (running[0], resting[0]) == ('ok', 'ok')


def test_a_scrape_asks_a_silent_service_only_once(host):
    def states():
        return [move.state for move in move_checks.find(client, 60)]

    client = offers.Client(str(host.directory), host.journal.host)
    with host.driving('s1'), host.driving('s2'), host.driving('s3'):
        for server in 's1', 's2', 's3':
            host.begin(server)
        host.journal.set('m-s3', resting=True)
        assert states() == ['running', 'running', 'waiting']

        with mock.patch.object(
            relay, 'connected', side_effect=TimeoutError
        ) as connected:
            assert states() == ['interrupted', 'interrupted', 'waiting']
    assert connected.call_count == 1
