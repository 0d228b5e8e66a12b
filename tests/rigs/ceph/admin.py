"""An administrator's calls, at a fraction of the cost of ``ceph``.

Usage: admin.py CONF FUNCTION ARGUMENTS. The arguments and the answer are JSON.
It is a program, so that it can run in another network than its caller.
"""

import contextlib
import json
import sys
import time

import rados
import rbd

_RBDS_OWN = {'rbd_directory', 'rbd_info', 'rbd_trash', 'rbd_children'}


def _command(client, command):
    request = json.dumps({**command, 'format': 'json'})
    code, output, text = client.mon_command(request, b'')
    if code:
        sys.exit(f'{command["prefix"]}: {text}')
    return json.loads(output) if output.strip() else None


def commands(client, *requests):
    return [_command(client, request) for request in requests]


def _is_clean(client):
    osd_map = _command(client, {'prefix': 'osd dump'})
    since = {o['osd']: o['up_from'] for o in osd_map['osds'] if o['up']}
    sizes = {str(pool['pool']): pool['size'] for pool in osd_map['pools']}
    groups = _command(client, {'prefix': 'pg ls'}).get('pg_stats', [])
    # A report from before an OSD came back says nothing.
    clean = [
        group
        for group in groups
        if group['state'] == 'active+clean'
        and len(group['acting']) == sizes.get(group['pgid'].split('.')[0])
        and all(
            int(group['reported_epoch']) >= since.get(osd, sys.maxsize)
            for osd in group['acting']
        )
    ]
    return len(since) == len(osd_map['osds']) and len(clean) == sum(
        pool['pg_num'] for pool in osd_map['pools']
    )


def wait_until_clean(client):
    while not (
        _command(client, {'prefix': 'mgr stat'})['available']
        and _is_clean(client)
    ):
        time.sleep(0.2)


def _each(client, pools, names):
    found = []
    for pool in pools:
        with client.open_ioctx(pool) as ioctx:
            found += (f'{pool}/{name}' for name in names(ioctx))
    return sorted(found)


def objects(client, *pools):
    def names(ioctx):
        return {each.key for each in ioctx.list_objects()} - _RBDS_OWN

    return _each(client, pools, names)


def images(client, *pools):
    def names(ioctx):
        trash = [each['name'] for each in rbd.RBD().trash_list(ioctx)]
        return [*rbd.RBD().list(ioctx), *trash]

    return _each(client, pools, names)


def mentions(client, text, *pools):
    def names(ioctx):
        for key in [each.key for each in ioctx.list_objects()]:
            with rados.ReadOpCtx() as read:
                pairs, _ = ioctx.get_omap_vals(read, '', '', 1 << 16)
                with contextlib.suppress(rados.ObjectNotFound):
                    ioctx.operate_read_op(read, key)
                    if text in key + repr(list(pairs)):
                        yield key

    return _each(client, pools, names)


@contextlib.contextmanager
def _opened(client, path):
    pool, _, name = path.partition('/')
    with (
        client.open_ioctx(pool) as ioctx,
        rbd.Image(ioctx, name, read_only=True) as image,
    ):
        yield image


def used(client, path):
    sizes = []
    with _opened(client, path) as image:
        image.diff_iterate(
            0,
            image.size(),
            None,
            lambda _, n, exists: sizes.append(n * exists),
        )
    return sum(sizes)


def read(client, path, offset, size):
    with _opened(client, path) as image:
        return image.read(offset, size).hex()


def empty(client, *pools):
    for pool in pools:
        with client.open_ioctx(pool) as ioctx:
            for each in list(ioctx.list_objects()):
                with contextlib.suppress(rados.ObjectNotFound):
                    each.remove()


if __name__ == '__main__':
    conf, function, arguments = sys.argv[1:]
    with rados.Rados(conffile=conf) as connection:
        answer = globals()[function](connection, *json.loads(arguments))
    json.dump(answer, sys.stdout)
