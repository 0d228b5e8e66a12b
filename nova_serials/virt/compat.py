"""Everything that depends on Nova's release or on its private parts."""

from collections.abc import Callable
from collections.abc import Mapping
import functools
from importlib import metadata
import inspect
import threading
import traceback
import types
from typing import Any

from nova import context
from nova import utils
from nova.compute import resource_tracker
from nova.virt.libvirt import driver as libvirt_driver
from nova.virt.libvirt import guest as libvirt_guest
from nova.virt.libvirt import migration

from nova_serials import exceptions
from nova_serials.identity import domain_xml

SUPPORTED_RELEASES = range(31, 35)
SUPPORTED = f'Nova {SUPPORTED_RELEASES[0]} to {SUPPORTED_RELEASES[-1]}'

# An override is no use once Nova stops calling it, whatever its signature.
_CALLS = {
    '_get_guest_config': '_get_guest_storage_config',
    '_get_guest_storage_config': '_get_guest_disk_config',
    '_create_configdrive': '_build_device_metadata',
    '_build_device_metadata': '_build_disk_metadata',
    '_create_guest_with_network': '_create_guest',
    'power_on': '_hard_reboot',
    'reboot': '_hard_reboot',
    'spawn': '_create_image',
    'finish_migration': '_create_image',
    'snapshot': '_create_snapshot_metadata',
    '_suspend_guest_for_snapshot': 'suspend',
    'destroy': 'cleanup',
    'confirm_migration': '_cleanup_resize',
    'migrate_disk_and_power_off': 'power_off',
    '_get_instance_disk_info': '_get_instance_disk_info_from_config',
    '_live_migration': '_live_migration_operation',
    'finish_revert_migration': '_create_guest_with_network',
    'check_can_live_migrate_source': '_is_shared_block_storage',
}


class UnsupportedNova(exceptions.Error):
    def __init__(self, changes: list[str]) -> None:
        super().__init__(
            f'nova-serials cannot drive Nova {nova_version()}: '
            f'{"; ".join(changes)}. It supports unpatched {SUPPORTED}. '
            'Install one of those, or a nova-serials that supports this one.'
        )


def nova_version() -> str:
    return metadata.version('nova')


def is_supported_release() -> bool:
    major = nova_version().partition('.')[0]
    return major.isdigit() and int(major) in SUPPORTED_RELEASES


def check_hooks(driver_class: type) -> None:
    """Refuse a Nova that has changed a method which the driver overrides."""
    stock = libvirt_driver.LibvirtDriver
    changes = [
        change
        for cls in driver_class.__mro__
        if cls.__module__.startswith('nova_serials.')
        for name, override in vars(cls).items()
        if inspect.isfunction(override)
        and (change := _change(name, override, getattr(stock, name, None)))
    ]
    for caller, callee in _CALLS.items():
        method = inspect.unwrap(getattr(stock, caller, check_hooks))
        if inspect.isfunction(method) and (
            callee not in method.__code__.co_names
        ):
            changes.append(f'{caller} does not call {callee}')
    if changes:
        raise UnsupportedNova(changes)


def bdm_of(device: Any) -> Any:
    """Return the mapping behind a driver block device, for its id and tag."""
    return device._bdm_obj


def publish_stats(driver: Any, stats: Callable[[], Mapping[str, str]]) -> None:
    """Save the node's stats and inventory ahead of the periodic task."""
    tracker = driver.virtapi._compute.rt

    @utils.synchronized(  # type: ignore[untyped-decorator,unused-ignore]
        resource_tracker.COMPUTE_RESOURCE_SEMAPHORE, fair=True
    )
    def publish() -> None:
        # There is no node yet while the service starts.
        for name, node in tracker.compute_nodes.items():
            tracker.stats[name].update(stats())
            node.stats = tracker.stats[name]
            tracker._update(context.get_admin_context(), node)

    publish()


def forget_live_arrival(compute: Any, server: str) -> None:
    """Otherwise Nova 34 waits for that migration whenever it shuts down."""
    if end := getattr(compute, '_end_pending_dest_live_migration_task', None):
        end(server)


def rebuild_by_default(driver: Any, *args: Any, **kwargs: Any) -> None:
    """Destroy and build a server, as Nova does for a driver that cannot."""
    driver.virtapi._compute._rebuild_default_impl(*args, **kwargs)


def before_rebuild() -> tuple[str | None, Mapping[str, str] | None]:
    """Return the image and the system metadata that this rebuild replaces.

    The manager gets them, and does not pass them to the driver.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == '_do_rebuild_instance':
            given = frame.f_locals
            return given['orig_image_ref'], given['orig_sys_metadata']
    return None, None


def request_under_way() -> Callable[[], bool]:
    """Return a test of whether this thread is still in the compute manager.

    The manager saves states, and handles errors, after the driver returns. It
    tells a driver nothing when it is done.
    """
    return _still_in('nova.compute.', None)


def service_starting() -> Callable[[], bool]:
    """Return a test of whether this thread is still starting the service.

    After the driver's ``init_host`` come Nova's own repairs of each server,
    the resource tracker, and at last the RPC server.
    """
    return _still_in('nova.service', 'start')


def _still_in(module: str, function: str | None) -> Callable[[], bool]:
    outermost: list[types.FrameType] = [
        frame
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if frame.f_globals.get('__name__', '').startswith(module)
        and function in (None, frame.f_code.co_name)
        and not frame.f_code.co_flags & inspect.CO_GENERATOR
    ][-1:]

    def is_running() -> bool:
        # Python refuses to clear a frame that runs, in a green thread too.
        try:
            for frame in outermost:
                frame.clear()
        except RuntimeError:
            return True
        return False

    return is_running


def survive_lost_connection(host: Any) -> None:
    """Keep Nova 34 from waiting for itself when libvirtd dies.

    It tests its connection under a lock. libvirt reports the loss in that very
    thread, and on native threads Nova's handler then takes the lock again.
    Every later call to libvirt would hang, until nova-compute is restarted.
    """
    host._wrapped_conn_lock = threading.RLock()


def load_libvirt() -> None:
    """Nova 31 fills this name in only with the first guest that it finds."""
    libvirt_guest.libvirt = libvirt_guest.libvirt or libvirt_driver.libvirt


def keep_allocation_after_failed_rebuild() -> None:
    """Nova takes any failed rebuild for an evacuation that has not arrived.

    It frees the host's part of the allocation. The server could then never
    move, and its room would be given out again. ``heal_allocations`` would
    pass it by, if it still has its part of a shared group.
    """
    tracker = resource_tracker.ResourceTracker
    stock = tracker.delete_allocation_for_evacuated_instance
    if hasattr(stock, 'spares_rebuilds'):
        return

    @functools.wraps(stock)
    def delete_allocation(
        self: Any,
        context: Any,
        instance: Any,
        node: str,
        node_type: str = 'source',
    ) -> None:
        is_here = (instance.host, instance.node) == (self.host, node)
        if not (is_here and node_type == 'destination'):
            stock(self, context, instance, node, node_type)

    vars(delete_allocation)['spares_rebuilds'] = True
    tracker.delete_allocation_for_evacuated_instance = delete_allocation


def patch_ceph_live_migration() -> None:
    """Let Nova 34 keep giving local RBD disks the destination's monitors.

    It takes every disk with a serial for a volume, in a module function that
    no subclass can reach.
    """
    stock = getattr(migration, '_update_rbd_xml', None)
    if stock is None or hasattr(stock, 'hides_local_serials'):
        return

    @functools.wraps(stock)
    def update_rbd_xml(xml_doc: Any, *args: Any, **kwargs: Any) -> Any:
        with domain_xml.local_serials_hidden(xml_doc):
            return stock(xml_doc, *args, **kwargs)

    vars(update_rbd_xml)['hides_local_serials'] = True
    migration._update_rbd_xml = update_rbd_xml


def _change(name: str, override: Any, stock: Any) -> str | None:
    if stock is None:
        return f'{name} is gone'
    ours, passes_more = _parameters(override)
    theirs, takes_any = _parameters(stock)
    if takes_any or ours == (theirs[: len(ours)] if passes_more else theirs):
        return None
    return f'{name} now takes ({", ".join(theirs[1:])})'


def _parameters(function: Any) -> tuple[list[str], bool]:
    """Return the named parameters, and whether ``*args`` follows them."""
    parameters = inspect.signature(function).parameters.values()
    return (
        [
            parameter.name
            for parameter in parameters
            if parameter.kind
            not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ],
        any(p.kind == p.VAR_POSITIONAL for p in parameters),
    )
