"""A group's records: the omap of one object, changed by compare-and-swap.

One write changes a record, its copies in the indexes, and the totals. So they
always agree, and a host finds its own volumes in one round trip.

The object is in each of the group's pools. In all but one it has only
``home``, which names the pool to look in. See docs/disk-formats.rst.
"""

from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import dataclasses
import errno
from typing import Any
from typing import TypeVar
import urllib.parse

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.policies.rbd import client as clients
from nova_serials.groups.pools.shared import record as records
from nova_serials.host import documents

_T = TypeVar('_T')

OBJECT = 'nova-serials'
_HOME, _TOTALS = 'home', 'totals'
_RECORD, _RETIRED, _NOTE = 'record/', 'retired/', 'note/'
_PAGE = 500


class _Object:
    """The object in one pool. An empty value stands for a missing key."""

    def __init__(self, client: clients.Client, pool: str) -> None:
        self._client = client
        self.pool = pool

    def _read(self, method: str, *arguments: object) -> dict[str, str]:
        rados = clients.module('rados')

        def read(context: Any) -> dict[str, str]:
            with rados.ReadOpCtx() as operation:
                pairs, _ = getattr(context, method)(operation, *arguments)
                try:
                    context.operate_read_op(operation, OBJECT)
                except rados.ObjectNotFound:
                    return {}
                return {key: value.decode('latin-1') for key, value in pairs}

        return self._client.in_pool(self.pool, read, vital=True)

    def get(self, *keys: str) -> dict[str, str]:
        found = self._read('get_omap_vals_by_keys', keys)
        return dict.fromkeys(keys, '') | found

    def pages(self, prefix: str) -> Iterator[dict[str, str]]:
        after = ''
        while page := self._read('get_omap_vals', after, prefix, _PAGE):
            yield page
            after = max(page)

    def put(self, expected: Mapping[str, str], new: Mapping[str, str]) -> bool:
        """Write all or nothing, and tell whether all was as expected."""
        rados = clients.module('rados')
        kept = {
            key: text.encode('latin-1') for key, text in new.items() if text
        }

        def write(context: Any) -> bool:
            with rados.WriteOpCtx() as operation:
                operation.new(rados.LIBRADOS_CREATE_IDEMPOTENT)
                for key, value in expected.items():
                    operation.omap_cmp(key, value)
                context.set_omap(operation, (*kept,), (*kept.values(),))
                context.remove_omap_keys(operation, (*new.keys() - kept,))
                try:
                    context.operate_write_op(operation, OBJECT)
                except rados.Error as error:
                    if error.errno != errno.ECANCELED:
                        raise
                    return False
                return True

        return self._client.in_pool(self.pool, write, vital=True)


class Catalog:
    """:param places: those with most copies first."""

    def __init__(
        self,
        client: clients.Client,
        spec: model.GroupSpec,
        places: Sequence[model.Place],
    ) -> None:
        self._client = client
        self._spec = spec
        self._places = [place for place in places if place.copies]
        if not self._places:
            raise errors.Unavailable(
                f'Pool {places[0].name} {places[0].problem}'
            )
        self._home: _Object | None = None
        # Each record that was read, as it was stored.
        self._texts: dict[records.Record, str] = {}

    def _in(self, pool: str) -> _Object:
        return _Object(self._client, pool)

    def _get(self, *keys: str) -> dict[str, str]:
        """Read from the home, and learn where that is. There may be none."""
        keys = (_HOME, _TOTALS, *keys)
        at, found = self._first_sign(keys)
        seen: list[str] = []
        while found[_HOME] not in ('', at.pool):
            # Two that name each other are in the middle of a move.
            if found[_TOTALS] and seen[-1:] == [found[_HOME]]:
                self._finish_move(at, self._in(found[_HOME]))
            seen.append(at.pool)
            at = self._in(found[_HOME])
            found = at.get(*keys)
            if not found[_HOME] or seen.count(at.pool) > 2:
                raise errors.Unavailable(
                    f'The records of group {self._spec.name} are gone from '
                    f'pool {at.pool}; restore its object {OBJECT}'
                )
        self._home = at if found[_HOME] else None
        self._client.note_answer()
        return found

    def _first_sign(
        self, keys: Sequence[str]
    ) -> tuple[_Object, dict[str, str]]:
        refusal = None
        first = [self._home] if self._home else []
        for at in (*first, *(self._in(p.name) for p in self._places)):
            try:
                if (found := at.get(*keys))[_HOME]:
                    return at, found
            except errors.NoAnswer:
                raise
            except errors.Unavailable as error:
                # A new pool that lacks its caps must not hide the others.
                refusal = error
        if refusal:
            raise refusal
        return at, found

    def _established(self) -> _Object:
        if self._home is None:
            self._get()
        if self._home is None:
            best = self._best().name
            first = {_HOME: best, _TOTALS: _encode(records.Totals())}
            self._in(best).put({_HOME: ''}, first)
            for place in self._places:
                self._in(place.name).put({_HOME: ''}, {_HOME: best})
            return self._established()
        return self._home

    def _best(self) -> model.Place:
        return min(self._places, key=lambda place: bool(place.problem))

    def sign(self, pool: str) -> None:
        """Let a pool that is to hold an image lead to the records."""
        if pool == self._best().name:
            self.move_to_most_copies(attended=False)
        home = self._established().pool
        if pool != home:
            self._in(pool).put({_HOME: ''}, {_HOME: home})
            if self._in(pool).get(_HOME)[_HOME] == pool:
                raise errors.Unavailable(
                    f'Pools {home} and {pool} each have the records of a '
                    'group; put them in two groups'
                )

    def move_to_most_copies(self, attended: bool) -> None:
        """The records must be as safe as the safest of their images.

        Only an operator moves them out of a pool that the groups file lacks,
        since this host's file may be older than that of the others.
        """
        self._get()
        source, target = self._home, self._in(self._best().name)
        copies = {place.name: place.copies for place in self._places}
        most = copies[target.pool]
        if source and copies.get(source.pool, 0 if attended else most) < most:
            there = target.get(_HOME, _TOTALS)
            # A pool that has had records is never used for them again.
            if not there[_TOTALS] and target.put(there, {_HOME: source.pool}):
                source.put({_HOME: source.pool}, {_HOME: target.pool})
                self._get()

    def _finish_move(self, source: _Object, target: _Object) -> None:
        """Nobody can write to the source now. Any host may do this."""
        unfinished = {_HOME: source.pool, _TOTALS: ''}
        for page in source.pages(''):
            rest = {k: v for k, v in page.items() if k not in unfinished}
            if not target.put(unfinished, rest):
                return
        target.put(unfinished, source.get(_HOME, _TOTALS))

    def read(self, owner: str) -> records.Record:
        text = self._get(_RECORD + owner)[_RECORD + owner]
        record = self._record(owner, text) if text else records.Record(owner)
        self._texts = {record: text}
        return record

    def swap(self, old: records.Record, new: records.Record) -> bool:
        if old not in self._texts and self.read(old.owner) != old:
            return False
        is_empty = not (new.entries or new.retired)
        if is_empty and not (self._home or self._texts[old]):
            return True
        home = self._established()
        expected = {_HOME: home.pool, _RECORD + old.owner: self._texts[old]}
        values = dict.fromkeys(_keys(old), '')
        values |= dict.fromkeys(_keys(new), '' if is_empty else _encode(new))
        if (more := records.Totals().after(old, new)) != records.Totals():
            expected[_TOTALS] = self._get()[_TOTALS]
            totals = self._totals(expected[_TOTALS])
            totals.require_room(self._spec, more.used)
            values[_TOTALS] = _encode(totals.after(old, new))
        return home.put(expected, values)

    def totals(self) -> records.Totals:
        return self._totals(self._get()[_TOTALS])

    def _totals(self, text: str) -> records.Totals:
        if not text:
            return records.Totals()
        return self._decode(_TOTALS, text, records.Totals)

    def of_host(self, host: str | None) -> list[records.Record]:
        prefix = _RECORD if host is None else _host_prefix(host)
        return [self._record(*each, prefix) for each in self._under(prefix)]

    def with_retired(self) -> list[records.Record]:
        found = []
        for owner, text in self._under(_RETIRED):
            # A newer release has written it, and will see to it.
            with contextlib.suppress(errors.Unavailable):
                found.append(self._record(owner, text))
        return found

    def _under(self, prefix: str) -> Iterator[tuple[str, str]]:
        self._get()
        for page in self._home.pages(prefix) if self._home else ():
            yield from ((k.removeprefix(prefix), v) for k, v in page.items())

    def note(self, key: str, value: str | None) -> str | None:
        key = _NOTE + key
        while not (stored := self._get(key)[key]) and value:
            home = self._established()
            home.put({_HOME: home.pool, key: ''}, {key: value})
        return stored or None

    def _record(
        self, owner: str, text: str, prefix: str = _RECORD
    ) -> records.Record:
        record = self._decode(prefix + owner, text, records.Record)
        entries = (
            dataclasses.replace(entry, group=self._spec.name)
            for entry in record.entries
        )
        return record.having(*entries)

    def _decode(self, key: str, text: str, kind: type[_T]) -> _T:
        try:
            return documents.decode(text.encode(), kind, [records.VERSION])
        except documents.UnknownVersion as version:
            fault = f'has format {version}; upgrade nova-serials on this host'
        except documents.Damaged as cause:
            fault = f'is damaged: {cause}; restore it'
        raise errors.Unavailable(
            f'In group {self._spec.name}, the key {key} of the object '
            f'{OBJECT} {fault}'
        )


def _encode(value: object) -> str:
    return documents.encode(records.VERSION, vars(value)).decode()


def _host_prefix(host: str) -> str:
    return f'host/{urllib.parse.quote(host, safe="")}/'


def _keys(record: records.Record) -> list[str]:
    """Return the key of a record, and those of its copies in the indexes."""
    prefixes = [_RECORD, *map(_host_prefix, record.hosts)]
    prefixes += [_RETIRED] if record.retired else []
    return [prefix + record.owner for prefix in prefixes]
