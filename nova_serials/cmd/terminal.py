"""Keeping other people's text inert in a terminal and in a spreadsheet."""

import re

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


def csv_cell(text: str) -> str:
    """Return text that a spreadsheet will not evaluate as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
