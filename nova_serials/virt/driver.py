"""The compute driver that Nova loads as ``serials.LibvirtDriver``."""

from typing import Any

import nova.conf
from oslo_log import log as logging

from nova_serials import conf
from nova_serials.virt import compat
from nova_serials.virt import errors
from nova_serials.virt.grouped import guard_hooks
from nova_serials.virt.grouped import hooks as group_hooks
from nova_serials.virt.grouped import lock_hooks
from nova_serials.virt.serials import hooks as serial_hooks

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

conf.register_opts(CONF)


class LibvirtDriver(
    lock_hooks.LockHooks,
    guard_hooks.GuardHooks,
    serial_hooks.SerialHooks,
    group_hooks.GroupHooks,
):
    """Nova's libvirt driver, with serials and disk groups.

    The server's lock is taken before anything reads its domain, and the guards
    refuse before anything changes. The serials come before the groups: they
    decide which ephemeral disk is which.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with errors.as_fault():
            compat.check_hooks(type(self))
        if not compat.is_supported_release():
            LOG.warning(
                'Nova %s is untested: nova-serials supports %s.',
                compat.nova_version(),
                compat.SUPPORTED,
            )
        LOG.info(
            'Local disks get serials; existing_instances is %s.',
            CONF.serials.existing_instances,
        )
        compat.patch_ceph_live_migration()
        super().__init__(*args, **kwargs)
