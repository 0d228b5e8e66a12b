"""nova-compute, with points at which a test holds a server's move or backup.

A point is a state that the product logs, such as ``verified``, or the moment
``before-NAME`` or ``after-NAME`` of a method in ``install``. If the file
``SERVER.POINT`` is in ``HOLDS``, the first thread to get there renames it to
``SERVER.held``, and waits until that is gone.
"""

import functools
import importlib
from importlib import metadata
import logging
import os
import re
import sys
import time

HOLDS = '/var/lib/nova/holds'
_STATE = re.compile(r'The (?:move|copy) of server (\S+) is (\w+)')


def hold(server, point):
    held = f'{HOLDS}/{server}.held'
    try:
        os.rename(f'{HOLDS}/{server}.{point}', held)
    except FileNotFoundError:
        return
    # Not through logging: libvirt's calls run outside eventlet's threads.
    os.write(2, f'The rig holds {server} at {point}.\n'.encode())
    while os.path.exists(held):
        time.sleep(0.2)


def hold_at_states():
    # Unlike a handler, this runs under none of logging's locks.
    create = logging.getLogRecordFactory()

    def create_and_hold(*args, **kwargs):
        record = create(*args, **kwargs)
        is_ours = str(record.name).startswith('nova_serials.')
        if is_ours and (found := _STATE.match(record.getMessage())):
            hold(*found.groups())
        return record

    logging.setLogRecordFactory(create_and_hold)


def hold_around(owner, name, find_server):
    method = getattr(owner, name)

    @functools.wraps(method)
    def held(*args, **kwargs):
        server = find_server(*args, *kwargs.values())
        hold(server, f'before-{name}')
        result = method(*args, **kwargs)
        hold(server, f'after-{name}')
        return result

    setattr(owner, name, held)


def install():
    # Nova chooses its threads on import, and must come first.
    importlib.import_module('nova.cmd.compute')
    from nova import objects

    objects.register_all()
    import libvirt
    from nova.compute import manager
    from nova.virt.libvirt import driver

    from nova_serials.backups import taking
    from nova_serials.moves.hosts import recoverer

    # Or each confirm would leave a test to wait a minute for the destination.
    recoverer.RESTING_PAUSE = 5.0

    def instance(*args):
        return next(a.uuid for a in args if isinstance(a, objects.Instance))

    def domain(self, *args):
        return self.UUIDString()

    def backed_up(*args):
        return next(a.uuid for a in args if isinstance(a, taking.Server))

    hold_at_states()
    hold_around(taking, 'take', backed_up)
    for name in ('blockCopy', 'createWithFlags', 'destroy', 'migrateToURI3'):
        hold_around(libvirt.virDomain, name, domain)
    for name in ('finish_resize', '_do_pre_live_migration_from_source'):
        hold_around(manager.ComputeManager, name, instance)
    for name in (
        *('finish_migration', 'confirm_migration', 'finish_revert_migration'),
        *('cleanup', 'post_live_migration_at_destination'),
        *('snapshot', 'spawn'),
    ):
        hold_around(driver.LibvirtDriver, name, instance)


if __name__ == '__main__':
    install()
    (program,) = metadata.entry_points(
        group='console_scripts', name=os.path.basename(sys.argv[0])
    )
    sys.exit(program.load()())
