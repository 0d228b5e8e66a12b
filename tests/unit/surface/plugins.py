"""What pip, oslo.config, Nova's API and Tempest find through entry points."""

import ast
from importlib import metadata
from importlib import resources
import pathlib
import re
import sys
import types
from unittest import mock

_VALUES = (
    *('0', '1', '5', 'true', 'False', 'yes'),
    *('a', 'Fast-NVMe_1.0', 'a' * 63),
)


def ours(group):
    return metadata.distribution('nova-serials').entry_points.select(
        group=group
    )


def entry_points():
    """What an entry point leads to is private, but it has to be there."""
    found = {}
    for entry in metadata.distribution('nova-serials').entry_points:
        if entry.group == 'tempest.test_plugins':
            _tempest_plugin(entry)
        elif entry.group == 'nova_serials.commands':
            # command_line.py finds them, however they are registered.
            continue
        else:
            entry.load()
        found.setdefault(entry.group, []).append(entry.name)
    return found


def _options(sections):
    return {
        f'[{getattr(group, "name", group)}] {name}': {
            'type': type(option.type).__name__,
            'default': repr(option.default),
            'choices': list(getattr(option.type, 'choices', None) or ()),
        }
        for group, options in sections
        for option in options
        for name in (option.dest, *(o.name for o in option.deprecated_opts))
    }


def options():
    return _options(ours('oslo.config.opts')['nova_serials'].load()())


def monitoring():
    from nova_serials.health import metrics

    rules = resources.files('nova_serials.etc') / 'prometheus'
    text = (rules / 'nova-serials.rules.yml').read_text()
    return {
        'metrics': [metrics.PREFIX + name for name in metrics.HELP],
        'alerts': re.findall(r'- alert: (\w+)', text),
    }


def extra_specs():
    """Return which of some values Nova's API takes for each extra spec."""
    from nova import exception

    def takes(validator, value):
        try:
            validator.validate(validator.name, value)
        except exception.ValidationError:
            return False
        return True

    return {
        validator.name: [value for value in _VALUES if takes(validator, value)]
        for entry in ours('nova.api.extra_spec_validators')
        for validator in entry.load().register()
    }


def _tempest_plugin(entry):
    # Only the cloud suite installs Tempest, and there it runs the tests.
    discover = types.SimpleNamespace(
        plugins=types.SimpleNamespace(TempestPlugin=object)
    )
    with mock.patch.dict(sys.modules, {'tempest.test_discover': discover}):
        return entry.load()()


def tempest():
    plugin = _tempest_plugin(ours('tempest.test_plugins')['nova_serials'])
    directory, top = map(pathlib.Path, plugin.load_tests())
    ids = [
        '.'.join((*path.relative_to(top).with_suffix('').parts, test))
        for path in sorted(directory.rglob('test*.py'))
        for test in _test_ids(ast.parse(path.read_text()))
    ]
    return {'ids': ids, 'options': _options(plugin.get_opt_lists())}


def _test_ids(module):
    for cls in (n for n in module.body if isinstance(n, ast.ClassDef)):
        for test in cls.body:
            for call in getattr(test, 'decorator_list', ()):
                if 'idempotent_id(' in ast.unparse(call):
                    yield f'{cls.name}.{test.name}[id-{call.args[0].value}]'
