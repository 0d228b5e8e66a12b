"""What docs/api.rst lists."""

import pathlib
import re

_PAGE = pathlib.Path(__file__).parents[3] / 'docs/api.rst'


def text():
    return _PAGE.read_text()


def commands():
    """Return the first column of the table of commands."""
    return re.findall(r'^``(nova-serials[^`]*)`` +:doc:', text(), re.MULTILINE)


def python_names():
    """Return each name in the tables of modules, as ``module:Class.name``."""
    rows = re.findall(
        r'^   \* - ``(nova[\w.]+)``\n     - (.*\n(?:       .*\n)*)',
        text(),
        re.MULTILINE,
    )
    names = []
    for module, cell in rows:
        # A member is written ".name", after its class.
        for name in re.findall(r'``([\w.]+)``', cell):
            if name.startswith('.'):
                owner = names[-1].partition(':')[2].partition('.')[0]
                name = owner + name
            names.append(f'{module}:{name}')
    return names
