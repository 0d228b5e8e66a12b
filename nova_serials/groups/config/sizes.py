"""Sizes as an operator writes them. Every unit is binary."""

import fractions
import re

from nova_serials.groups import errors
from nova_serials.groups import model

_SIZE = re.compile(r'([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([KMGTP])I?)?(B?)')


def parse(text: str) -> fractions.Fraction:
    """Return the exact number of bytes."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        raise errors.InvalidRequest(
            f'Invalid size {errors.quote(text)}; write it as 100M, 10G or '
            '10GiB'
        )
    number, unit, in_bytes = match.groups()
    power = 'KMGTP'.index(unit) + 1 if unit else 0
    exact: fractions.Fraction = fractions.Fraction(number) * 1024**power
    if not (unit or in_bytes) and 0 < exact < model.MIB:
        raise errors.InvalidRequest(
            f'The size {number} has no unit; write {number}M or {number}G'
        )
    return exact
