"""Keeping the tags that an instance has from its flavor, and showing them.

They are never written to a mapping, where they would pass for the tenant's.
"""

from typing import Any

from nova import block_device
from nova import objects
from oslo_log import log as logging

from nova_serials.identity import domain as domains
from nova_serials.identity import tags
from nova_serials.virt.serials import guest_disks

LOG = logging.getLogger(__name__)


def in_use(instance: Any) -> bool:
    """Tell, without a query, whether there is anything to do."""
    return any(
        key.startswith(tags.SPEC_PREFIX) for key in instance.flavor.extra_specs
    ) or any(
        key.startswith(tags.KEY_PREFIX) for key in instance.system_metadata
    )


def store(instance: Any, resize: str | None = None) -> None:
    """Save the tags of the current flavor for the disks that have none.

    :param resize: the uuid of the migration that brought this flavor.
    """
    if in_use(instance):
        own = guest_disks.own_tags(instance, _bdms(instance), None)
        _store(instance, own, resize)


def revert(instance: Any, resize: str) -> None:
    if keys := tags.gained_in(resize, instance.system_metadata):
        for key in keys:
            del instance.system_metadata[key]
        instance.save()


def for_guest(instance: Any, domain: domains.Domain) -> dict[str, str]:
    """Return the flavor's tag of each disk that shows one, by name.

    A tag that is not stored yet, or that a stale save took, is saved first.
    """
    bdms = _bdms(instance)
    own = guest_disks.own_tags(instance, bdms, domain)
    _store(instance, own)
    _warn_of_ignored(instance)
    # A volume's mapping outlives its detach for a moment. A legacy rescue
    # hides volumes that will come back.
    targets = {disk.target for disk in domain.disks}
    attached = [
        bdm.tag
        for bdm in bdms
        if domain.is_rescue
        or block_device.strip_dev(bdm.device_name) in targets
    ]
    resolved = tags.resolve(own, attached, instance.system_metadata)
    return {name: tag for name, tag in resolved.items() if not own[name]}


def _bdms(instance: Any) -> Any:
    return objects.BlockDeviceMappingList.get_by_instance_uuid(
        instance.obj_context, instance.uuid
    )


def _store(
    instance: Any, own: tags.OwnTags, resize: str | None = None
) -> None:
    if items := tags.to_store(
        own, instance.flavor.extra_specs, instance.system_metadata, resize
    ):
        instance.system_metadata.update(items)
        instance.save()


def _warn_of_ignored(instance: Any) -> None:
    # A missing tag is no reason to keep a guest from starting.
    for problem in tags.problems(instance.flavor.extra_specs).values():
        LOG.warning('Ignoring a disk tag. %s.', problem, instance=instance)
    for key in tags.unreadable(instance.system_metadata):
        LOG.warning(
            'Ignoring the disk tag in %s. It is damaged, or it needs a newer '
            'nova-serials on this host.',
            key,
            instance=instance,
        )
