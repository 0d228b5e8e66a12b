"""Reading YAML or JSON as people save it, and knowing each value's line."""

from collections.abc import Collection
from collections.abc import Iterator
import dataclasses
import difflib
import json
import os
import re
from typing import Any

import yaml

from nova_serials.groups import errors

MAX_BYTES = 256 * 1024
MAX_MERGED = 1024
# Word processors and web pages put these where a space, or nothing, was meant.
# The last is how read() spells a code page's no-break space.
_NO_BREAK_SPACE = re.compile(r'[\xa0\u202f]|\\xa0')
_ZERO_WIDTH = re.compile(r'[\u200b\ufeff]')
_CONTROL = re.compile(r'[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]')
_NULL = 'tag:yaml.org,2002:null'
_MERGE = 'tag:yaml.org,2002:merge'
_JSON_START = re.compile(r'(?:\s|(?:#|//|---).*\n|/\*(?:[^*]|\*(?!/))*\*/)*\{')
_JSON_TOKEN = re.compile(
    r"""
      "(?:\\[\s\S]|[^"\\])*"?
    | (?<![^\s,:\[{])'[^']*'?
    | (?<!\S)\#.*
    | (?<![^\s,\]{}"])(?P<comment>//.*|/\*[\s\S]*?(?:\*/|(?P<open>\Z)))
    """,
    re.VERBOSE,
)


class _Loader(yaml.SafeLoader):
    # Only ASCII's control characters are refused. A comment in a code page
    # such as Shift JIS can hold the UTF-8 of the others by chance.
    NON_PRINTABLE = _CONTROL  # type: ignore[misc]

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Mark each node that defines an anchor, or holds one that does."""
        before = len(self.anchors)
        node = super().compose_node(parent, index)
        if len(self.anchors) > before:
            vars(node)['has_anchor'] = True
        return node


@dataclasses.dataclass(frozen=True)
class Value:
    """A node of a document. Every scalar is text, so "no" stays "no"."""

    node: yaml.Node
    source: str
    #: The lines of the file that come before this document.
    offset: int = 0

    @property
    def line(self) -> int:
        return int(self.node.start_mark.line) + 1 + self.offset

    @property
    def is_null(self) -> bool:
        return self.node.tag == _NULL

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    def remark(self, text: str) -> str:
        return f'{self.source}, line {self.line}: {text}'

    def error(self, text: str) -> errors.InvalidGroupsFile:
        return errors.InvalidGroupsFile(self.remark(text))

    def _child(self, node: yaml.Node) -> 'Value':
        return Value(node, self.source, self.offset)

    def text(self, what: str) -> str:
        if self.is_list or self.is_mapping:
            raise self.error(f'{what} must be a single value')
        return '' if self.is_null else str(self.node.value).strip()

    def items(self, what: str, limit: int) -> list['Value']:
        if self.is_null:
            return []
        if not self.is_list:
            raise self.error(f'{what} must be a list')
        if len(self.node.value) > limit:
            raise self.error(f'{what} has more than {limit} entries')
        return [self._child(node) for node in self.node.value]

    def fields(
        self,
        what: str,
        known: Collection[str] | None = None,
        templates: bool = False,
    ) -> dict[str, 'Value']:
        """Return a mapping's values, by their keys in lower case.

        With ``templates``, an unknown key may hold anchors for the others.
        """
        if not self.is_mapping:
            raise self.error(f'{what} must be a mapping of keys to values')
        spelling = {key.lower(): key for key in known or ()}
        found: dict[str, Value] = {}
        for key, value in self._pairs(what):
            written = key.text('a key')
            name = written.lower()
            if known is None or name in spelling:
                found.setdefault(name, value)
                continue
            close = difflib.get_close_matches(name[:60], spelling, 1)
            # An anchor must not hide a misspelt key.
            misspelt = difflib.get_close_matches(name[:60], close, 1, 0.85)
            if misspelt or not (
                templates and hasattr(value.node, 'has_anchor')
            ):
                hint = ', '.join(spelling[k] for k in close or spelling)
                raise key.error(
                    f'unknown key {errors.quote(written)} in {what}; '
                    f'use {hint}'
                )
        return found

    def _pairs(self, what: str) -> Iterator[tuple['Value', 'Value']]:
        """Yield the mapping's own entries, then those that it merges in.

        Of two with one key the first counts. PyYAML's own merging copies the
        entries, and so lets a few lines of aliases fill the memory.
        """
        waiting, seen, merged = [self], set(), -len(self.node.value)
        while waiting:
            mapping = waiting.pop()
            if mapping.node in seen:
                continue
            seen.add(mapping.node)
            merged += len(mapping.node.value)
            if merged > MAX_MERGED:
                raise self.error(
                    f'{what} merges more than {MAX_MERGED} keys with "<<"; '
                    'merge fewer'
                )
            for key, value in mapping._own_pairs(what):
                if key.node.tag == _MERGE:
                    sources = value._merged()
                    merged += len(sources)
                    waiting += reversed(sources)
                else:
                    yield key, value

    def _own_pairs(self, what: str) -> Iterator[tuple['Value', 'Value']]:
        names = set()
        for key_node, node in self.node.value:
            key = self._child(key_node)
            written = key.text('a key')
            if written.lower() in names:
                fix = 'write "<<: [*a, *b]"' if written == '<<' else 'keep one'
                raise key.error(
                    f'duplicate key {errors.quote(written)} in {what}; {fix}'
                )
            names.add(written.lower())
            yield key, self._child(node)

    def _merged(self) -> list['Value']:
        sources = self.items('"<<"', MAX_MERGED) if self.is_list else [self]
        if not all(source.is_mapping for source in sources):
            raise self.error('"<<" merges only mappings; write "<<: *anchor"')
        return sources

    def embedded(self, what: str) -> list['Value']:
        """Return the documents that this string holds."""
        self.text(what)
        in_block = getattr(self.node, 'style', None) in ('|', '>')
        offset = self.line if in_block else self.line - 1
        return parse(self.node.value, self.source, offset)


def read(path: str, kind: str = 'groups file') -> list[Value]:
    """Return the documents of a file."""
    try:
        with open(os.fspath(path), 'rb') as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise errors.InvalidGroupsFile(
            f'Cannot read the {kind} {path}: {error.strerror}'
        ) from None
    if len(data) > MAX_BYTES:
        raise errors.InvalidGroupsFile(
            f'{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a '
            f'{kind}; is it the right file?'
        )
    # All that matters is ASCII. A byte of an old code page is spelt out as
    # \xNN, which is harmless in a comment and plain to see anywhere else.
    text = data.decode(json.detect_encoding(data), 'backslashreplace')
    return parse(text, path)


def _tidy(text: str) -> str:
    text = _ZERO_WIDTH.sub('', _NO_BREAK_SPACE.sub(' ', text))
    lines = re.split(r'\r*\n|\r', text.rstrip('\x1a\0'))
    text = '\n'.join(line.rstrip(' \t') for line in lines)
    if _JSON_START.match(text):
        # JSON may be laid out with tabs, and YAML may not.
        return _JSON_TOKEN.sub(_unless_comment, text).replace('\t', ' ')
    return re.sub(r'(?<=[:,-])\t', ' ', text)


def _unless_comment(token: re.Match[str]) -> str:
    if token['comment'] and token['open'] is None:
        return '\n' * token[0].count('\n')
    return token[0]


def parse(text: str, source: str, offset: int = 0) -> list[Value]:
    text = _tidy(text)
    try:
        nodes = list(yaml.compose_all(text, Loader=_Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = ', '.join(filter(None, (error.context, error.problem)))
        if r"character '\t'" in cause:
            cause = 'it has a tab; indent with spaces'
        elif "character '`'" in cause:
            cause = 'it has a "`"; remove the lines of a Markdown fence'
        elif error.context_mark and "find expected ':'" in cause:
            # The scanner notices it only on the next line.
            line = error.context_mark.line
            cause = 'write "key: value", with a space after the colon'
    except yaml.reader.ReaderError as error:
        line = text.count('\n', 0, error.position)
        cause = 'it holds a control character'
    except RecursionError:
        line, cause = 0, 'it is nested too deeply'
    except (ValueError, OverflowError):
        line, cause = 0, 'it holds an impossible escape or number'
    else:
        values = (Value(node, source, offset) for node in nodes)
        return [value for value in values if not value.is_null]
    raise errors.InvalidGroupsFile(
        f'{source}, line {line + 1 + offset}: not valid YAML or JSON: {cause}'
    )
