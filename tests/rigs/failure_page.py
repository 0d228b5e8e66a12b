"""Running the commands of the manual's page "A drive has failed"."""

import pathlib
import re

_PAGE = pathlib.Path(__file__).parents[2] / 'docs/drive-failure.rst'


def blocks(step):
    """Return the lists of commands in the step with this number."""
    sections = re.split(r'^(.+)\n-{3,}$', _PAGE.read_text(), flags=re.M)
    (text,) = (
        text
        for title, text in zip(sections[1::2], sections[2::2], strict=True)
        if title.startswith(f'{step}. ')
    )
    found = re.findall(r'(?:^   [#$] .*\n)+', text, re.M)
    return [[line.split()[1:] for line in b.splitlines()] for b in found]


def follow(commands, drives, openstack=None, **words):
    """Run each command; leave out those with a word that is not given."""
    said = []
    for tool, *argv in commands:
        if any(word.isupper() and word not in words for word in argv):
            continue
        argv = [words.get(word, word) for word in argv]
        if tool == 'openstack':
            openstack(*argv)
            continue
        code, out, err = drives.cli(*argv)
        assert code == (1 if argv == ['doctor'] else 0), (argv, out, err)
        said.append(out)
    return ''.join(said)
