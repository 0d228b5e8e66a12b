"""What one drive can do in a second, as an operator writes it."""

from collections.abc import Mapping
import fractions
import re

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.config import document
from nova_serials.groups.config import sizes

#: So that the host's part is a whole request.
MIN_IOPS = 20
MAX_IOPS = 10**9
MAX_BANDWIDTH = 1 << 40

# "20.000" is twenty thousand to some and twenty to others, so it is neither.
_IOPS = re.compile(
    r"""(?: (?P<whole>[0-9]{1,12} | [0-9]{1,3}(?:[,_'\ ][0-9]{3}){1,3})
            (?:\.00?)?
          | (?P<scaled>[0-9]{1,9}(?:\.[0-9]{1,2})?)\ *(?P<unit>k|(?-i:M))
        ) (?:\ *(?:iops|/s))?""",
    re.VERBOSE | re.IGNORECASE,
)
_PER_SECOND = re.compile(r' */ *s(ec)?$|(?<=B)ps$', re.IGNORECASE)
_BITS = re.compile(r'(?i:bit)|bps$|[KMGT]i?b')
_THOUSANDS = re.compile(r'[1-9][0-9]{0,2}\.[0-9]{3} *M', re.IGNORECASE)


def read(entry: Mapping[str, document.Value], group: str) -> model.Speed:
    """Return the figures of a group's entry. An empty key is no key."""
    figures = {}
    for key, parse in ('iops', _iops), ('bandwidth', _bandwidth):
        if (value := entry.get(key)) and (text := value.text(key)):
            try:
                figures[key] = parse(text)
            except errors.InvalidRequest as fix:
                raise value.error(
                    f'{key} of group {group} is {errors.quote(text)}; {fix}'
                ) from None
    return model.Speed(**figures)


def _iops(text: str) -> int:
    count = 0
    if (match := _IOPS.fullmatch(text)) and match['whole']:
        count = int(re.sub(r'\D', '', match['whole']))
    elif match:
        unit = 10**6 if match['unit'] == 'M' else 1000
        count = int(fractions.Fraction(match['scaled']) * unit)
    if not MIN_IOPS <= count <= MAX_IOPS:
        raise errors.InvalidRequest(
            f'write a whole number from {MIN_IOPS} to {MAX_IOPS}, as in '
            '"iops: 20000", or remove the key for no limit'
        )
    return count


def _bandwidth(text: str) -> int:
    if _BITS.search(text):
        raise errors.InvalidRequest(
            'write bytes a second, not bits, as in "bandwidth: 500M"'
        )
    if _THOUSANDS.match(text):
        raise errors.InvalidRequest(
            'that dot may mark thousands, so write a whole number, as in '
            '"bandwidth: 1500M"'
        )
    try:
        size = int(sizes.parse(_PER_SECOND.sub('', text)))
    except errors.InvalidRequest:
        size = 0
    if not model.MIB <= size <= MAX_BANDWIDTH:
        raise errors.InvalidRequest(
            'write a size from 1M to 1T with its unit, as in "bandwidth: '
            '500M", or remove the key for no limit'
        )
    return size
