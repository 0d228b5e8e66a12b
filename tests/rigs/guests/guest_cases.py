"""What the tools for Linux and for Windows guests must both do."""

import contextlib
from http import server
import json
import threading
from typing import NamedTuple

A = 'aaaaaaaa-1111-4111-8111-111111111111'
B = 'bbbbbbbb-2222-4222-8222-222222222222'
A_TWIN = A[:20] + '999-999999999999'
AWKWARD = ['é😀', '2024-01-01T00:00:00', 'Keys', 'Count', '*', ' ', '"$(x)\'']


def disk(serial, *tags):
    return {'type': 'disk', 'serial': serial, 'tags': list(tags)}


class Case(NamedTuple):
    devices: list
    #: The serials that the guest sees, in the order of its disks.
    shown: list
    #: For each tag, the position of its disk or words of the refusal.
    answers: dict
    #: The serial and the tags that ``list`` gives to each disk.
    rows: list


CASES = {
    'whole and cut': Case(
        [disk(A, 'a'), disk(B, 'b')],
        [B, A[:20], ''],
        {'a': 1, 'b': 0, 'c': 'No disk has the tag "c". Known tags: a, b.'},
        [(B, ['b']), (A, ['a']), (None, [])],
    ),
    'cut in the metadata': Case(
        [disk(A[:20], 'a'), disk(B[:20], 'b')],
        [A, B[:20]],
        {'a': 0, 'b': 1},
        [(A[:20], ['a']), (B[:20], ['b'])],
    ),
    'case and padding of serials': Case(
        [disk(A.upper(), 'a'), disk(B, 'b')],
        [f' {A[:20]}  ', B.upper()],
        {'a': 0, 'b': 1},
        [(A, ['a']), (B, ['b'])],
    ),
    'case of tags': Case(
        [disk(A, 'db'), disk(B, 'DB')],
        [A, B],
        {'db': 0, 'DB': 1, 'Db': 'Known tags: DB, db.'},
        [(A, ['db']), (B, ['DB'])],
    ),
    'awkward tags': Case(
        [disk(A, *AWKWARD)],
        [A],
        {**dict.fromkeys(AWKWARD, 0), '\x1b[2J\n': 'No disk has the tag'},
        [(A, sorted(AWKWARD))],
    ),
    'short serials fit only whole': Case(
        [disk(A, 'a'), disk(B[:19], 'b'), disk('c', 'c')],
        [A[:19], B, 'c'],
        {'a': 'not attached', 'b': 'not attached', 'c': 2},
        [(A[:19], []), (B, []), ('c', ['c'])],
    ),
    'a tag twice': Case(
        [disk(A, 'a', 'one'), disk(B, 'a')],
        [A, B],
        {'a': 'is on 2 disks', 'one': 0},
        [(A, ['a', 'one']), (B, ['a'])],
    ),
    'a tag twice, on one attached disk': Case(
        [disk(A, 'a', 'b'), disk(B, 'a'), disk(None, 'b')],
        [A, ''],
        {'a': 'is on 2 disks', 'b': f'is on 2 disks ({A}, no serial)'},
        [(A, ['a', 'b']), (None, [])],
    ),
    'a serial fits two disks': Case(
        [disk(A, 'a'), disk(B, 'b')],
        [A[:20], A[:20], B, B[:20]],
        {'a': 'ambiguous', 'b': 'ambiguous'},
        [(A[:20], []), (A[:20], []), (B, []), (B[:20], [])],
    ),
    'a disk fits two serials': Case(
        [disk(A, 'a'), disk(A_TWIN)],
        [A[:20]],
        {'a': 'ambiguous'},
        [(A[:20], [])],
    ),
    'whole serials tell twins apart': Case(
        [disk(A, 'a'), disk(A_TWIN, 'twin')],
        [A_TWIN, A],
        {'a': 1, 'twin': 0},
        [(A_TWIN, ['twin']), (A, ['a'])],
    ),
    'no serial': Case(
        [disk(None, 'a')], [''], {'a': 'has no serial'}, [(None, [])]
    ),
    'nothing': Case([], [], {'a': 'Known tags: none.'}, []),
    'what is no tagged disk': Case(
        [
            disk(A, 'a', 'also'),
            disk(A, 'a'),
            {'type': 'disk', 'serial': 7, 'tags': ['number']},
            {'type': 'disk', 'serial': B, 'tags': 'text'},
            {'type': 'disk', 'serial': B, 'tags': [None, '', [], 7]},
            {'type': 'nic', 'serial': B, 'tags': ['a']},
            None,
        ],
        [A, B[:20], '7'],
        {'a': 0, 'number': 'has no serial', 'text': 'tags: a, also, number.'},
        [(A, ['a', 'also']), (B, []), ('7', [])],
    ),
}
BAD_DOCUMENTS = [
    (b'', 'not JSON'),
    (b'\xff\xff\xff', 'not JSON'),
    (b'[' * 100_000, 'not JSON'),
    (b'{"devices": [{"type": "disk"}', 'not JSON'),
    (b'[]', 'no list of "devices"'),
    (b'{"devices": 1}', 'no list of "devices"'),
    (b' ' * (5 << 20), 'larger than 4 MiB'),
]


def document(devices):
    meta = {'role': 'a', 'Role': 'b', 'a b': 'c'}
    return json.dumps(
        {'admin_pass': 's3cret', 'meta': meta, 'devices': devices}
    )


@contextlib.contextmanager
def service():
    """A metadata service on loopback, whose ``answer`` a test replaces."""

    class Handler(server.BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.path == '/openstack/latest/meta_data.json'
            with contextlib.suppress(OSError):
                httpd.answer(self.wfile)

    def serve(*devices):
        body = document(devices).encode()
        httpd.answer = lambda out: out.write(b'HTTP/1.0 200 OK\r\n\r\n' + body)

    with server.ThreadingHTTPServer(('127.0.0.1', 0), Handler) as httpd:
        httpd.serve = serve
        httpd.url = f'http://127.0.0.1:{httpd.server_port}'
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        try:
            yield httpd
        finally:
            httpd.shutdown()


@contextlib.contextmanager
def trickling(service):
    """Make the service answer without end, one byte at a time."""
    done = threading.Event()

    def trickle(out):
        out.write(b'HTTP/1.0 200 OK\r\n\r\n')
        while not done.wait(0.02):
            out.write(b' ')

    service.answer = trickle
    try:
        yield
    finally:
        done.set()
