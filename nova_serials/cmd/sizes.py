"""Sizes as an operator types them, and progress in bytes."""

import logging
import math
from typing import NoReturn

import tqdm

from nova_serials.groups import model
from nova_serials.groups.config import sizes

LOG = logging.getLogger(__name__)


def parse(text: str) -> int:
    """Return a size in bytes, rounded up to a whole MiB."""
    exact = sizes.parse(text)
    size: int = math.ceil(exact / model.MIB) * model.MIB
    if size != exact:
        LOG.warning('Rounding %s up to %d MiB', text, size // model.MIB)
    return size


def steps_bar(total: int) -> 'tqdm.tqdm[NoReturn]':
    """It shows only on a terminal."""
    shape = '{l_bar}{bar}| {elapsed}<{remaining}'
    return tqdm.tqdm(total=total, bar_format=shape, disable=None, leave=False)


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
