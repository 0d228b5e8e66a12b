"""Which physical volumes belong to which group, by their labels alone."""

from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence

from nova_serials.groups.ownership import trust as trusts
from nova_serials.groups.policies.lvm import lvmtags
from nova_serials.host import sysfs
from nova_serials.host.devices import lvm_label

Labels = Mapping[str, lvm_label.Label]


def read_labels(disks: Sequence[sysfs.Disk]) -> Labels:
    labels = {path: lvm_label.read(path) for path in _possible_pvs(disks)}
    return {path: label for path, label in labels.items() if label}


def sort(
    labels: Labels, names: Collection[str], trust: trusts.Trust
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the group of each device that is trusted, and of the others.

    A neighbour's physical volume is in neither.
    """
    trusted, doubted = {}, {}
    for path, label in labels.items():
        tags = label.vg_tags
        said = lvmtags.group_name(label.vg_name.lower(), tags, names)
        group = said or (None if label.orphan else trust.group_of(label.uuid))
        if group and trust.confirms(label.uuid, path, group):
            trusted[path] = group
        # A neighbour's volume group may differ from ours only in its case.
        elif group and (
            label.vg_name == label.vg_name.lower()
            or lvmtags.value(tags, lvmtags.GROUP)
        ):
            doubted[path] = group
    listed = {
        uuid: group
        for path, group in trusted.items()
        for uuid in labels[path].members
    }
    for path, label in labels.items():
        if label.uuid in listed and path not in trusted:
            trusted[path] = listed[label.uuid]
            doubted.pop(path, None)
    return trusted, doubted


def _possible_pvs(disks: Sequence[sysfs.Disk]) -> Iterator[str]:
    """Yield the devices whose first sectors no guest can have written."""
    plain = {name for d in disks for name in (d.name, *d.partitions)}
    slaves = {disk.name: disk.slaves for disk in disks}

    def is_hosts_own(name: str) -> bool:
        return (
            name in plain
            and not sysfs.mapper_uuid(name).startswith('LVM-')
            and all(map(is_hosts_own, slaves.get(name, ())))
        )

    for disk in disks:
        if is_hosts_own(disk.name):
            yield from disk.nodes
