"""The public surface as data, and what counts as losing some of it.

``released.yaml`` describes the release. To make it again, in a clone that has
the release's commit::

    .tox/unit/bin/python tests/unit/surface --release
"""

import pathlib

RELEASED = pathlib.Path(__file__).with_name('released.yaml')


def losses(old, new, path=()):
    """Yield a line for each thing that a user of ``old`` misses in ``new``.

    Mappings and lists may grow, and None stands for anything. But what is
    ``required`` of the user may only shrink, and what is ``positional`` may
    only grow at its end.
    """
    where, key = ' / '.join(path), path[-1] if path else None
    if old is None:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old:
            if name in new:
                yield from losses(old[name], new[name], (*path, name))
            else:
                yield f'{" / ".join((*path, name))}: is gone'
    elif isinstance(old, list) and isinstance(new, list):
        if key == 'required':
            yield from (f'{where}: gained {x}' for x in new if x not in old)
        elif key != 'positional':
            yield from (f'{where}: lost {x}' for x in old if x not in new)
        elif new[: len(old)] != old:
            yield f'{where}: was {old}, and is {new}'
    elif old != new:
        yield f'{where}: was {old!r}, and is {new!r}'
