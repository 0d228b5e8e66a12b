"""What the source of a migration tells its destination of grouped disks.

Nova is never shown them among an instance's disk files. The destination
learns of them from one more entry in the ``disk_info`` that Nova passes on.
"""

from collections.abc import Mapping
from collections.abc import Sequence
import json
import os
from typing import Any
from typing import NamedTuple

from nova_serials.flavors import flavor_specs
from nova_serials.host.qemu.access import Kind
from nova_serials.moves.hosts import transfer_stream
from nova_serials.servers import disk_lists
from nova_serials.servers.access import disk_files
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.serials import guest_disks

_ENTRY = 'disk_groups'
_FILES = 'in_directories'


class Arrival(NamedTuple):
    """What the destination is told."""

    disk_list: disk_lists.DiskList
    #: The disks whose data does not go along.
    blank: Sequence[str] = ()
    #: The disks that leave their groups.
    files: disk_files.Incoming | None = None
    #: In a live migration: what each volume is to the running domain.
    kinds: Mapping[str, Kind] = {}
    #: In a live migration, the source sends the disks that QEMU leaves out.
    sends_read_only: bool = False
    #: The disks that both hosts share. They keep their volumes.
    staying: Sequence[str] = ()

    @property
    def new(self) -> disk_lists.DiskList:
        """The volumes that the destination makes."""
        disks = self.disk_list
        return {n: disks[n] for n in disks if n not in self.staying}

    @property
    def shared(self) -> disk_lists.DiskList:
        return {name: self.disk_list[name] for name in self.staying}

    def announce(self, disk_info: str) -> str:
        if not (self.disk_list or self.files):
            return disk_info
        document = transfer_stream.request(
            self.disk_list, self.files, staying=self.staying
        )
        entry: dict[str, Any] = {_ENTRY: document, 'blank': self.blank}
        if files := sorted(n for n, k in self.kinds.items() if k is Kind.FILE):
            entry[_FILES] = files
        if self.sends_read_only:
            entry['sends_read_only'] = True
        return json.dumps([*json.loads(disk_info), entry])

    @classmethod
    def announced(cls, disk_info: str) -> 'Arrival':
        for entry in json.loads(disk_info):
            if _ENTRY in entry:
                disk_list, files, staying = transfer_stream.parse_request(
                    entry[_ENTRY]
                )
                return cls(
                    *(disk_list, entry['blank'], files),
                    dict.fromkeys(disk_list, Kind.BLOCK)
                    | dict.fromkeys(staying, Kind.RBD)
                    | dict.fromkeys(entry.get(_FILES, ()), Kind.FILE),
                    entry.get('sends_read_only', False),
                    tuple(staying),
                )
        return cls({})

    def without(self, disk_info: str) -> str:
        # Swap may have been a file, which Nova would try to convert.
        files = [
            entry
            for entry in json.loads(disk_info)
            if _ENTRY not in entry
            and os.path.basename(entry['path']) not in self.disk_list
        ]
        return json.dumps(files) if self.disk_list or self.files else disk_info


def wanted_by(
    disks: group_disks.GroupedDisks,
    instance: Any,
    asked: flavor_specs.FlavorDisks | None,
) -> disk_lists.DiskList:
    """Return the volumes that the flavor asks for."""
    if asked is None:
        return {}
    info = guest_disks.load_block_device_info(instance)
    return disks.plan(instance, asked, info)
