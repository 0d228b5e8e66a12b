"""What was public in the release still is. Additions pass."""

import abc
import argparse
import ast
import dataclasses
import inspect
import pathlib
import subprocess
import sys
import typing

import pytest
import yaml

from nova_serials.db import cells
from nova_serials.groups import backend
from nova_serials.groups import errors
from nova_serials.groups import model
from tests.rigs.drives import ledger_policy
from tests.unit import surface
from tests.unit.surface import command_line
from tests.unit.surface import manual
from tests.unit.surface import python_names
from tests.unit.surface import runs

RELEASED = yaml.safe_load(surface.RELEASED.read_text())


@pytest.fixture(scope='module')
def today():
    result = subprocess.run(
        [sys.executable, surface.RELEASED.parent],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return yaml.safe_load(result.stdout)


@pytest.mark.parametrize('part', RELEASED)
def test_nothing_is_lost(today, part):
    assert RELEASED[part]
    assert list(surface.losses(RELEASED[part], today[part])) == []


def test_the_manual_lists_the_python_names_that_are_held(today):
    listed = manual.python_names()

    assert sorted(today['python']) == sorted(listed)
    assert set(RELEASED['python']) <= set(listed)


def test_the_manual_lists_the_commands_that_are_held(today):
    listed = manual.commands()
    scripts = RELEASED['entry points']['console_scripts']
    held = {*RELEASED['commands'], *scripts} - {'nova-serials'}

    def covers(entry, command):
        return f'{command} '.startswith(f'{entry} ')

    assert [c for c in held if not any(covers(e, c) for e in listed)] == []
    real = {*today['commands'], *today['entry points']['console_scripts']}
    assert [e for e in listed if not any(covers(e, c) for c in real)] == []


def test_the_json_of_every_released_command_is_held():
    printing = {
        command
        for command, flags in RELEASED['commands'].items()
        if 'choice json' in flags.get('-f', ())
    }
    held = [run for run, seen in RELEASED['runs'].items() if 'json' in seen]

    assert {c for c in printing if any(c in r for r in held)} == printing


def classes_in(hint):
    if typing.get_args(hint):
        return {c for part in typing.get_args(hint) for c in classes_in(part)}
    ours = getattr(hint, '__module__', '').startswith('nova_serials')
    return {hint} if ours else set()


def test_every_type_that_a_backend_meets_is_listed():
    listed = python_names.resolve(manual.python_names())
    members = inspect.getmembers(backend.Backend, inspect.isfunction)
    methods = [method for name, method in members if name[0] != '_']
    met, waiting = set(), list(methods)
    while waiting:
        hints = typing.get_type_hints(waiting.pop()).values()
        new = {cls for hint in hints for cls in classes_in(hint)} - met
        met |= new
        waiting += new

    assert model.Drive in met
    assert [x for x in (*methods, *met) if x not in listed.values()] == []


def test_the_example_policy_uses_only_listed_names():
    tree = ast.parse(pathlib.Path(ledger_policy.__file__).read_text())
    modules = {
        name: module.__name__
        for name, module in inspect.getmembers(ledger_policy, inspect.ismodule)
        if module.__name__.startswith('nova_serials')
    }
    used = {
        f'{modules[node.value.id]}:{node.attr}'
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and getattr(node.value, 'id', None) in modules
    }

    assert 'nova_serials.groups.backend:Backend' in used
    assert used <= set(manual.python_names())


# The rest shows that the check tells a break from an addition.


def blueprint(change):
    fields = [
        (f.name, f.type, dataclasses.field(default=f.default))
        for f in dataclasses.fields(model.Blueprint)
    ]
    return dataclasses.make_dataclass(
        'Blueprint',
        change(fields),
        namespace={'size': model.Blueprint.size},
        frozen=True,
    )


def with_method(name, method):
    return type('Backend', (backend.Backend,), {name: method})


NEW_FIELD = ('new', int, 0)
PYTHON_CHANGES = [
    (cells, 'from_url', lambda url, new=1: None, None),
    (cells, 'from_url', lambda url, new: None, 'required: gained new'),
    (cells, 'from_url', lambda address: None, 'keywords: lost url'),
    (cells, 'from_config', lambda conf, with_own=True: None, 'with_own: was'),
    (model, 'ERASING', 'wiping', 'ERASING: was'),
    (model, 'Blueprint', blueprint(lambda f: [*f, NEW_FIELD]), None),
    (model, 'Blueprint', blueprint(lambda f: f[:4]), 'fields: lost state'),
    (
        *(model, 'Blueprint'),
        blueprint(lambda f: [*f[:2], NEW_FIELD, *f[2:]]),
        'positional: was',
    ),
    (errors, 'Busy', type('Busy', (Exception,), {}), 'exceptions:Error'),
    (backend, 'Backend', with_method('new', lambda self: None), None),
    (
        *(backend, 'Backend'),
        with_method('new', abc.abstractmethod(lambda self: None)),
        'required: gained new',
    ),
    (
        *(backend, 'Backend'),
        with_method('retire', lambda self, volume, new=1: None),
        'overridden with: was',
    ),
]


def check(old, new, complaint):
    found = '\n'.join(surface.losses(old, new))
    assert complaint in found if complaint else not found


@pytest.mark.parametrize(
    ('module', 'name', 'changed', 'complaint'), PYTHON_CHANGES
)
def test_a_change_in_python(monkeypatch, module, name, changed, complaint):
    monkeypatch.setattr(module, name, changed)

    new = python_names.describe(manual.python_names())

    check(RELEASED['python'], new, complaint)


@pytest.mark.parametrize(
    ('old', 'new', 'complaint'),
    [
        ({}, {'--new': {}, 'name': {'nargs': '?'}}, None),
        ({'name': {}}, {'volume': {'nargs': '+', 'help': 'new'}}, None),
        ({'--size': {'required': True}}, {'--size': {}}, None),
        ({'--size': {}}, {}, '--size: is gone'),
        ({}, {'--new': {'required': True}}, 'gained --new'),
        ({}, {'name': {}}, 'gained argument 1'),
        ({'name': {'nargs': '+'}}, {'name': {}}, 'lost takes many'),
        ({'-c': {'action': 'append'}}, {'-c': {}}, 'lost repeats'),
        ({'-f': {'choices': 'ab'}}, {'-f': {'choices': 'a'}}, 'choice b'),
        ({'-t': {'default': 2}}, {'-t': {'default': 3}}, 'lost default 2'),
    ],
)
def test_a_change_in_a_command(old, new, complaint):
    def described(arguments):
        parser = argparse.ArgumentParser()
        for name, settings in arguments.items():
            parser.add_argument(name, **settings)
        return command_line.arguments(parser)

    check(described(old), described(new), complaint)


@pytest.mark.parametrize(
    ('new', 'complaint'),
    [
        ([{'size': 2, 'tag': 'data', 'new': 1}], None),
        ([{'size': 1}], 'tag: is gone'),
        ([{'size': '1 GiB', 'tag': None}], "was 'int'"),
        ({'size': 1, 'tag': None}, 'each: is gone'),
    ],
)
def test_a_change_in_json(new, complaint):
    check(runs.shape([{'size': 1, 'tag': None}]), runs.shape(new), complaint)
