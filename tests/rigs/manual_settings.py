"""The nova.conf that the manual gives, so that tests run with no other."""

import pathlib
import re
import tempfile
import textwrap

from oslo_config import cfg

# tools/demo reaches this file through a link.
_DOCS = pathlib.Path(__file__).resolve().parents[2] / 'docs'


def blocks(page, language):
    """Return the text of each of a page's code blocks in one language."""
    found = re.findall(
        rf'^( *)\.\. code-block:: {language}\n((?:\n|\1 +.*\n)+)',
        (_DOCS / f'{page}.rst').read_text(),
        re.MULTILINE,
    )
    return [textwrap.dedent(text) for _, text in found]


def read(page, section):
    """Return a section's options, from the first block that has it."""
    text = next(b for b in blocks(page, 'ini') if f'[{section}]' in b)
    sections = {}
    with tempfile.NamedTemporaryFile('w') as file:
        file.write(text)
        file.flush()
        cfg.ConfigParser(file.name, sections).parse()
    return {
        name: values if len(values) > 1 else values[0]
        for name, values in sections[section].items()
    }


def apply(test, page, section):
    test.flags(**read(page, section), group=section)
