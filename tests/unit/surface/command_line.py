"""The commands, with their flags and arguments.

nova-serials-compute and nova-serials-manage have Nova's, so they are left out.
"""

import argparse
import contextlib
import io
import logging
import re
from unittest import mock

from tests.unit.surface import plugins

# The fewest and the most values, by argparse's nargs.
_COUNTS = {None: [1], '?': [0, 1], '*': [0, 1, 'many'], '+': [1, 'many']}


def run(program, *arguments):
    """Run a console script in this process: its exit code and its output."""
    main = plugins.ours('console_scripts')[program].load()
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch('sys.argv', [program, *arguments]),
        mock.patch.object(logging.getLogger(), 'handlers', []),
    ):
        try:
            code = main()
        except SystemExit as stop:
            code = stop.code
    return code or 0, out.getvalue(), err.getvalue()


def _parser(*words):
    """Return the parser that answers ``--help``, and that answer."""
    format_help = argparse.ArgumentParser.format_help
    with mock.patch.object(
        argparse.ArgumentParser,
        'format_help',
        autospec=True,
        side_effect=format_help,
    ) as spy:
        out = run(*words, '--help')[1]
    return spy.call_args.args[0], out


def describe():
    top, listing = _parser('nova-serials')
    found = {'nova-serials': arguments(top)}
    listing = listing.partition('\nCommands:\n')[2]
    for name in re.findall(r'(?m)^  (\w+(?: [\w-]+)?)  ', listing):
        if name not in ('complete', 'help'):
            parser = _parser('nova-serials', *name.split())[0]
            found[f'nova-serials {name}'] = arguments(parser)
    guest = _parser('nova-serials-guest')[0]
    found['nova-serials-guest'] = arguments(guest)
    for name, parser in guest._subparsers._group_actions[0].choices.items():
        found[f'nova-serials-guest {name}'] = arguments(parser)
    return found


def arguments(parser):
    # The flags that tune one of cliff's formats come and go with cliff.
    actions = [
        action
        for group in parser._action_groups
        if not (group.title or '').lower().endswith(' formatter')
        for action in group._group_actions
    ]
    # A user knows a positional argument by its place, and not by its name.
    places = [action for action in actions if not action.option_strings]
    names = {a: [f'argument {n}'] for n, a in enumerate(places, 1)}
    names |= {a: a.option_strings for a in actions if a.option_strings}
    found = {name: _action(a) for a in actions for name in names[a]}
    found['required'] = [
        names[a][-1] for a in actions if a.required and a.nargs != '*'
    ]
    return found


def _action(action):
    """Return what may be given, in words."""
    counts = _COUNTS.get(action.nargs, [action.nargs])
    facts = [f'takes {count}' for count in counts]
    facts += [f'choice {choice}' for choice in sorted(action.choices or ())]
    if isinstance(action, argparse._AppendAction | argparse._CountAction):
        facts.append('repeats')
    if action.default and action.default is not argparse.SUPPRESS:
        facts.append(f'default {action.default}')
    return facts
