"""Asking at a terminal, and keeping other people's text inert there."""

import re
import sys

from nova_serials import exceptions

_FORMULA_STARTS = ('=', '+', '-', '@')
# Up to the last @, since a password may hold one too.
_URL_PASSWORD = re.compile(r'(://[^\s:/]*:)\S*@')


def without_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(r'\1***@', text)


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal does not obey them."""
    return ''.join(
        char if char.isprintable() else char.encode('unicode_escape').decode()
        for char in text
    )


def require_consent(warning: str, without_terminal: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise exceptions.Error(without_terminal)
    question = f'{warning} Type "yes" to continue: '.lstrip()
    print(printable(question), end='', file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() != 'yes':
        raise exceptions.Error('Nothing was done')


def csv_cell(text: str) -> str:
    """Return text that a spreadsheet will not evaluate as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
