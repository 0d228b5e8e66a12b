"""Sizes as an operator types them, and progress in bytes."""

import fractions
import logging
import math
import re
from typing import NoReturn

import tqdm

from nova_serials.groups import errors
from nova_serials.groups import model

LOG = logging.getLogger(__name__)

_SIZE = re.compile(r'([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([KMGTP])I?)?(B?)')


def parse(text: str) -> int:
    """Return a size in bytes, rounded up to a whole MiB."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        raise errors.InvalidRequest(
            f'Invalid size {errors.quote(text)}; write it as 100M, 10G or '
            '10GiB'
        )
    number, unit, in_bytes = match.groups()
    power = 'KMGTP'.index(unit) + 1 if unit else 0
    exact = fractions.Fraction(number) * 1024**power
    if not (unit or in_bytes) and 0 < exact < model.MIB:
        raise errors.InvalidRequest(
            f'The size {number} has no unit; write {number}M or {number}G'
        )
    size: int = math.ceil(exact / model.MIB) * model.MIB
    if size != exact:
        LOG.warning('Rounding %s up to %d MiB', text, size // model.MIB)
    return size


def progress_bar(
    doing: str = '', total: int | None = None
) -> 'tqdm.tqdm[NoReturn]':
    """It shows only on a terminal, and only for work that takes a while."""
    return tqdm.tqdm(
        desc=doing,
        total=total,
        unit='iB',
        unit_scale=True,
        unit_divisor=1024,
        delay=1,
        disable=None,
        leave=False,
    )
