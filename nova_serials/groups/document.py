"""Reading YAML or JSON as people save it, and knowing each value's line."""

import codecs
from collections.abc import Collection
import dataclasses
import difflib
import os
import re

import yaml

from nova_serials.groups import errors

MAX_BYTES = 256 * 1024
# Word processors and web pages put these where a space, or nothing, was meant.
_INVISIBLE = {0xA0: ' ', 0x202F: ' ', 0x200B: '', 0xFEFF: ''}
_NULL = 'tag:yaml.org,2002:null'


def quote(text: str) -> str:
    return '"' + (text if len(text) <= 60 else text[:60] + '...') + '"'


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
        self, what: str, known: Collection[str] | None = None
    ) -> dict[str, 'Value']:
        """Return a mapping's values, by their keys in lower case."""
        if not self.is_mapping:
            raise self.error(f'{what} must be a mapping of keys to values')
        spelling = {key.lower(): key for key in known or ()}
        found: dict[str, Value] = {}
        for key_node, node in self.node.value:
            key = self._child(key_node)
            written = key.text('a key')
            name = written.lower()
            if name in found:
                raise key.error(
                    f'duplicate key {quote(written)} in {what}; keep one'
                )
            if known is not None and name not in spelling:
                close = difflib.get_close_matches(name[:60], spelling, 1)
                hint = ', '.join(spelling[k] for k in close or spelling)
                raise key.error(
                    f'unknown key {quote(written)} in {what}; use {hint}'
                )
            found[name] = self._child(node)
        return found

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
    return parse(_decode(data, path), path)


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return 'utf-32'
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return 'utf-16'
    if data[:1] == b'\0':
        return 'utf-16-be'
    return 'utf-16-le' if data[1:2] == b'\0' else 'utf-8'


def _decode(data: bytes, source: str) -> str:
    encoding = _encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == 'utf-8':
            # All that matters is ASCII, so this can only garble a comment.
            return data.decode('cp1252', 'replace')
        raise errors.InvalidGroupsFile(
            f'{source}, byte {error.start}: not valid {encoding.upper()}; '
            'save the file as UTF-8'
        ) from None


def _tidy(text: str) -> str:
    text = text.translate(_INVISIBLE).rstrip('\x1a\0')
    lines = [line.rstrip(' \t') for line in re.split(r'\r*\n|\r', text)]
    if text.lstrip().startswith('{'):
        # JSON may be laid out with tabs, and YAML may not.
        kept = (re.sub(r'^\s*//.*', '', line) for line in lines)
        return '\n'.join(kept).replace('\t', ' ')
    return '\n'.join(re.sub(r'(?<=[:,-])\t', ' ', line) for line in lines)


def parse(text: str, source: str, offset: int = 0) -> list[Value]:
    text = _tidy(text)
    try:
        nodes = list(yaml.compose_all(text, Loader=yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = ', '.join(filter(None, (error.context, error.problem)))
        if r"character '\t'" in cause:
            cause = 'it has a tab; indent with spaces'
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
