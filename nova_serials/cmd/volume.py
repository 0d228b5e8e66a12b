"""The ``volume`` commands."""

import argparse
from collections.abc import Sequence
import logging
import os
from typing import Any

from nova_serials import exceptions
from nova_serials.backups import record
from nova_serials.cmd import base
from nova_serials.cmd import group
from nova_serials.cmd import moving
from nova_serials.cmd import servers
from nova_serials.cmd import sizes
from nova_serials.cmd import tables
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.host import nova_options
from nova_serials.moves import extending
from nova_serials.moves.drives import recovery
from nova_serials.servers import display_names
from nova_serials.servers import lost_disks
from nova_serials.volumes import overview

LOG = logging.getLogger(__name__)

_COLUMNS = (
    'name',
    'group',
    'device',
    'disk',
    'size',
    'exclusive',
    'state',
    'replicas',
    'server',
    'server_disk',
)
# Such a volume may have the name of a current one.
_GONE = (model.ERASING, model.STALE)
_SIZE_HELP = (
    "the volume's whole size, such as 100M, 10G or 10GiB; all units are "
    'binary, and it is rounded up to a MiB'
)


def _row(
    args: argparse.Namespace,
    volume: overview.VolumeInfo,
    owner: naming.Owner | None = None,
) -> Sequence[Any]:
    owner = owner or naming.owner_of(volume.name)
    return (
        volume.name,
        volume.group,
        volume.device,
        ','.join(volume.disks) or None,
        tables.size_cell(args, volume.size),
        volume.exclusive,
        volume.shown_state,
        volume.replicas,
        owner.instance if owner else None,
        owner.disk if owner else None,
    )


class Create(group.Command, base.ShowOne):
    """Create a volume of zeros, unless the same one exists already.

    This is for your own use: Nova makes the volumes of servers itself. Space
    that is not zeroed yet is zeroed first, which can take long on a hard disk.
    Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            'name',
            help="the volume's name: letters, digits, '-', '_' and '.'",
        )
        parser.add_argument('--size', required=True, help=_SIZE_HELP)
        parser.add_argument(
            '--group', required=True, help='a group from "group list"'
        )
        parser.add_argument(
            '--exclusive',
            action='store_true',
            help='take an empty drive of a RAW group, and share it with '
            'nothing',
        )
        parser.add_argument(
            '--replicas',
            type=int,
            metavar='N',
            help='mirror it on 1 to 5 drives; with 1, more can be added '
            'later. On Ceph, the number of copies (default: the most)',
        )

    def take_action(self, args: argparse.Namespace) -> tables.Item:
        volumes = group.open_volumes(args)
        size = sizes.parse(args.size)
        spec = specs.VolumeSpec(
            args.name, args.group, size, args.exclusive, args.replicas
        )
        said = [f'Created volume {spec.name}']
        volume = volumes.ensure(
            spec, lambda: said.append(f'Volume {spec.name} exists already')
        )
        base.tell(args, said[-1])
        return _COLUMNS, _row(args, volume)


class Extend(group.Command, base.ShowOne):
    """Grow a volume to a new size, even while it is in use.

    A volume cannot shrink, and a RAW volume grows only into the free space
    right after it, unless you pass --move. If it is a server's disk, the guest
    sees the new size at once, and keeps it when the server moves. The file
    system does not grow. If this is interrupted, run it again. Needs root.

    Example: nova-serials volume extend db1 disk.eph0 --size 200G
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        servers.add_volume_arguments(parser)
        parser.add_argument('--size', required=True, help=_SIZE_HELP)
        parser.add_argument(
            '--move',
            action='store_true',
            help='if it cannot grow where it is, move it as "volume move" '
            'does, to a place in its group that is large enough',
        )
        moving.add_rate_argument(parser)

    def take_action(self, args: argparse.Namespace) -> tables.Item:
        size = sizes.parse(args.size)
        volumes, name = group.open_volumes(args), servers.volume(args)

        def grow() -> overview.VolumeInfo:
            if not args.move:
                return volumes.extend(name, size)
            with moving.open_mover(args) as mover:
                recovery.recover_interrupted(mover.volumes)
                return mover.extend(name, size)

        instances = nova_options.instances_path(base.load_config(args))
        volume = extending.extend(instances, name, grow)
        whole = model.format_size(volume.size)
        base.tell(args, f'Extended volume {name} to {whole}')
        return _COLUMNS, _row(args, volume)


class Move(group.Command, base.ShowOne):
    """Move a volume to another drive of its group.

    A server that has it keeps running. Any other plain volume must not be in
    use, and gets another device. A mirror gains a replica and then loses one.
    Ctrl-C cancels the move. The old place is erased later, by nova-compute or
    "group apply". Needs root.

    Example: nova-serials volume move db1 disk.eph0 --drive /dev/sdc
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        servers.add_volume_arguments(parser)
        parser.add_argument(
            '--drive',
            metavar='DISK',
            help='the drive that it goes to (default: any with room)',
        )
        parser.add_argument(
            '--from',
            dest='leaving',
            metavar='DISK',
            help='the drive that it leaves, if it is on several (default: '
            'the one that is cordoned)',
        )
        moving.add_rate_argument(parser)

    def take_action(self, args: argparse.Namespace) -> tables.Item:
        with moving.open_mover(args) as mover:
            name = servers.volume(args)
            mover.move(name, args.leaving, args.drive)
            volume = mover.volumes.describe(name)
        base.tell(args, f'Moved volume {name} to {", ".join(volume.disks)}')
        return _COLUMNS, _row(args, volume)


class Recreate(group.Command, base.ShowOne):
    """Replace a lost volume with a blank one of the same size and kind.

    The old data is never used again, even if its drive comes back. An LVM
    group also releases its missing drives, if they hold nothing else. A
    server's disk keeps its serial. At the next start or hard reboot,
    nova-compute fills it from the server's newest backup, or else formats it.
    A lost root disk with no backup needs a rebuild instead. Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('name', help='a volume that is listed as lost')

    def take_action(self, args: argparse.Namespace) -> tables.Item:
        volumes = group.open_volumes(args)
        noted = None
        if owner := naming.owner_of(args.name):
            instances = nova_options.instances_path(base.load_config(args))
            noted = record.noted(os.path.join(instances, owner.instance))
        has_backup = bool(noted and noted.id)
        volume = lost_disks.recreate(volumes, args.name, has_backup)
        base.tell(args, f'Recreated volume {volume.name}')
        if owner:
            LOG.warning(
                'Now start or hard reboot server %s, to give it the disk%s',
                owner.instance,
                ' from its newest backup' if has_backup else '',
            )
        return _COLUMNS, _row(args, volume)


class Choose(group.Command):
    """Say which copy of a volume is current, if this host cannot prove it.

    "doctor" names such a volume. The other copy is kept as stale, and nothing
    is erased. Afterwards, start or hard reboot the server. Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('name', help="the volume's name")
        parser.add_argument(
            '--drive',
            required=True,
            metavar='DISK',
            help='the disk or drive id of the current copy, or its device',
        )

    def take_action(self, args: argparse.Namespace) -> None:
        volumes = group.open_volumes(args)
        volumes.choose(args.name, args.drive)
        base.tell(
            args, f'Chose the copy of volume {args.name} on {args.drive}'
        )


class List(group.Lister):
    """List the volumes. "replica list" has the replicas of mirrored ones.

    A "lost" volume is on a drive that is missing or has failed. A "stale" one
    is an old copy. A "copy" is being filled by a move. An "unerased" one is
    deleted, and its drive fails writes. "server_name" comes from libvirt, and
    is empty if that does not answer. Sizes are rounded in a table, and are
    bytes in the other formats. Of a Ceph group it lists the volumes that this
    host was the last to take. With --long, "iops" and "bandwidth" are the
    volume's share of its drive, before any lower limit of a flavor. It also
    shows "encrypted"; such a volume has "luks" in its name. Needs root.

    With --all-hosts it lists only the volumes that are "lost", "degraded" (a
    mirror) or "failing" (the drive has failed a write), of every host, from
    Nova's cell databases. That needs no root. Exits with 1 if there may be
    more than it shows.
    """

    views = (
        tables.View(
            'name group size state server_name',
            wrapped='server_name',
            empty='Found no volumes',
        ),
        tables.View(
            'name size state host',
            wrapped='host',
            empty='Found no volumes in the Ceph groups',
            option='whole_cloud',
        ),
        tables.View(
            'host state server server_disk project',
            wrapped='host server_disk',
            empty='No host has named a lost, degraded or failing volume',
            option='all_hosts',
        ),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('--group', help='only the volumes of this group')
        parser.add_argument(
            '--whole-cloud',
            action='store_true',
            help="list every host's volumes in the Ceph groups, with a "
            'column for the host',
        )
        group.add_all_hosts(
            parser, "list every host's lost, degraded and failing volumes"
        )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        if not args.all_hosts:
            return self._this_host(args)
        group.refuse_for_all_hosts(args)
        if args.whole_cloud:
            raise exceptions.Error(
                'Give --whole-cloud for the volumes on Ceph, or --all-hosts '
                'for those with a fault, not both'
            )
        # The database libraries take longer to load than a listing takes.
        from nova_serials.cmd import fleet_volumes

        table, self.exit_code = fleet_volumes.listing(args)
        return table

    def _this_host(self, args: argparse.Namespace) -> tables.Table:
        if args.connection is not None:
            raise exceptions.Error('--connection needs --all-hosts')
        volumes = group.open_volumes(args)
        found = volumes.overview()
        wanted = (args.group or '').lower()
        chosen = group.select(found, args.group)
        if args.whole_cloud:
            cluster = volumes.groups.settings().cluster
            self.exit_code = int(any(g.shared and g.broken for g in chosen))
            return (*_COLUMNS, 'host', 'encrypted'), [
                (
                    *_row(args, overview.VolumeInfo.of_shared(e, cluster)),
                    e.host,
                    naming.parse(e.name).encrypted,
                )
                for each in chosen
                if each.shared and not each.broken
                for record in volumes.shared.everything(each.name)
                for e in record.entries
            ]
        listed = [
            (volume, display_names.owner_of(found, volume.name))
            for volume in found.volumes
            if wanted in ('', volume.group.lower())
        ]
        names = display_names.read(
            base.load_config(args),
            {owner.instance for _, owner in listed if owner},
        )
        given = found.division().volumes
        more = ('server_name', *tables.SHARE_COLUMNS, 'encrypted')
        return (*_COLUMNS, *more), [
            (
                *_row(args, volume, owner),
                names.get(owner.instance) if owner else None,
                *tables.share_cells(
                    args,
                    None if volume.state in _GONE else given.get(volume.name),
                ),
                naming.parse(volume.name).encrypted,
            )
            for volume, owner in listed
        ]


class Delete(group.Command):
    """Erase a volume that is not in use, and free its space.

    This does not ask, and cannot be undone. It waits until the volume is
    zeroed, which can take long on a hard disk. A mirrored volume loses all its
    replicas. On a failing drive it is deleted but not erased, with a warning.
    Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('name', help="the volume's name")
        parser.add_argument(
            '--drive',
            help='the disk or drive id, if two volumes have this name',
        )
        parser.add_argument(
            '--no-wait',
            action='store_true',
            help='only retire it, that is, mark it for erasing; nova-compute '
            'or "group apply" erases it later',
        )

    def take_action(self, args: argparse.Namespace) -> None:
        volumes = group.open_volumes(args)
        recovery.recover_interrupted(volumes)
        with sizes.progress_bar('Erased') as bar:
            volumes.delete(
                args.name,
                args.drive,
                wait=not args.no_wait,
                on_step=bar.update,
            )
        later = '; nova-compute or "group apply" erases it' * args.no_wait
        base.tell(args, f'Deleted volume {args.name}{later}')
