"""The ``group`` commands."""

import argparse
from collections.abc import Sequence
import datetime
import json
import logging
import os

import yaml

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import drive_map
from nova_serials.cmd import tables
from nova_serials.groups import model
from nova_serials.groups.config import groupsfile
from nova_serials.host.devices import smart
from nova_serials.moves.drives import recovery
from nova_serials.servers import display_names
from nova_serials.volumes import api
from nova_serials.volumes import overview as overviews

LOG = logging.getLogger(__name__)

DRIVE_HELP = 'a disk such as /dev/sdb, or its id from "group show --long"'
_SHOWN = (
    *('group', 'disk', 'size', 'free', 'layout', 'volumes', 'id'),
    *('to_erase', 'erase_rate', 'erase_time_left'),
    *('state', 'model', 'serial', 'wwn', 'by_path', 'smart'),
    *('cordoned', 'servers'),
)
_PLAN = tables.View(
    'disk size action group reason', wrapped='reason', empty='Found no disks'
)
_APPLIED = {model.CLAIM: 'Claimed', model.ADOPT: 'Adopted'}


def open_volumes(
    args: argparse.Namespace, needs_root: bool = True
) -> api.Volumes:
    config = base.load_config(args)
    if not (args.groups_file or config.disk_groups.groups_file):
        raise exceptions.Error(
            'There is no groups file, so nothing was touched; pass '
            '--groups-file or set [disk_groups] groups_file'
        )
    if needs_root and os.geteuid() != 0:
        raise exceptions.Error('Reading the drives needs root; use sudo')
    return api.Volumes(config, args.groups_file, args.unlisted)


class Command(base.Command):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            '--groups-file',
            metavar='FILE',
            help='the YAML or JSON file that sorts drives into groups '
            '(default: [disk_groups] groups_file)',
        )
        parser.add_argument(
            '--unlisted',
            action='store_true',
            help='include the groups that are on the drives and not in the '
            'file',
        )


class Lister(Command, base.Lister):
    """A listing of what is on this host's drives."""


def add_all_hosts(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument('--all-hosts', action='store_true', help=text)
    parser.add_argument(
        '--connection',
        metavar='URL',
        help="with --all-hosts: one cell's database (default: every cell that "
        'the configuration leads to)',
    )


def refuse_for_all_hosts(args: argparse.Namespace) -> None:
    if args.groups_file or args.unlisted:
        raise exceptions.Error(
            '--groups-file and --unlisted are for this host; leave them out, '
            'or leave out --all-hosts'
        )


class Validate(Lister):
    """Check the groups file and list its groups. Reads no drive.

    The file is YAML or JSON, such as: diskSelector: [{name: fast, re:
    ["nvme[1-4]n1"], policy: RAW}]. The policy is RAW (partitions) or LVM. Each
    pattern in "re" must match the whole of a disk's name, path or by-id name.
    With the policy HOST, volumes are files in the directory that "re" names.
    With RBD they are on Ceph: "re" names one pool for each number of copies,
    and "capacity" is the room for all copies together.

    Exits with 1 if the file is not valid. "group plan" shows which disks
    match, and finds a pattern that is too slow for them.
    """

    views = (
        tables.View(
            'name policy re node_label on_this_host',
            wrapped='re node_label',
            empty='The file is valid, and has no groups',
        ),
    )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        groups = open_volumes(args, needs_root=False).groups
        settings = groups.settings(strict=True)
        for spec in settings.shared:
            if settings.novas_pool in spec.pools:
                raise exceptions.Error(
                    f'Pool {settings.novas_pool} of group {spec.name} '
                    f'{model.NOVAS_POOL}'
                )
        return ('name', 'policy', 're', 'node_label', 'on_this_host'), [
            (
                spec.name,
                spec.policy,
                list(spec.re),
                spec.node_label or None,
                groups.applies(spec),
            )
            for spec in groups.file.groups
        ]


class Printer(Command):
    """A command that prints one document."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            '-f',
            '--format',
            choices=('yaml', 'json'),
            default='yaml',
            help='the output format (default: yaml)',
        )

    def write(self, args: argparse.Namespace, content: object) -> None:
        if args.format == 'json':
            self.app.stdout.write(json.dumps(content, indent=2) + '\n')
        else:
            self.app.stdout.write(yaml.safe_dump(content, sort_keys=False))


class Convert(Printer):
    """Print the groups file in today's form.

    It reads any form that Carina has had, such as a ConfigMap, and prints the
    bare settings. The file is not changed.
    """

    def take_action(self, args: argparse.Namespace) -> None:
        file = open_volumes(args, needs_root=False).groups.file
        self.write(args, groupsfile.dump(file))


def _plan_table(args: argparse.Namespace, plan: model.Plan) -> tables.Table:
    for warning in plan.warnings:
        LOG.warning('%s', warning)
    for failure in plan.failures:
        LOG.error('%s', failure)
    return ('disk', 'size', 'action', 'group', 'reason'), [
        (s.disk, tables.size_cell(args, s.size), s.action, s.group, s.reason)
        for s in plan.steps
    ]


class Plan(Lister):
    """Show which group each disk would join, or why none. Changes nothing.

    The action is "claim" (a blank disk or a directory joins the group),
    "adopt" (its LVM volume group becomes the group), "keep" (it is a member)
    or "skip". "group apply" carries the plan out. A Ceph pool is never
    changed: if it is skipped, the reason has the command that fixes it. Needs
    root.
    """

    views = (_PLAN,)

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        return _plan_table(args, open_volumes(args).groups.plan())


class Apply(Lister):
    """Claim the disks of the plan, and activate every volume.

    This writes to each disk that it claims, and does not ask. Unlike
    nova-compute, it also claims a disk that holds data with no signature, so
    read "group plan" first. It also ends interrupted moves, and finishes the
    erases that nobody else is working on, which can take long. It is safe to
    repeat. Needs root, and exits with 1 if any step fails.
    """

    views = (_PLAN,)

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            '--erase',
            action='store_true',
            help='also zero the free space that is not known to be clean, '
            'so that no create has to wait for that',
        )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        volumes = open_volumes(args)
        groups = volumes.groups
        unended = recovery.recover_interrupted(volumes)
        for name, why in unended:
            LOG.error('Cannot end the move of volume %s: %s', name, why)
        plan = groups.apply()
        self.exit_code = 1 if plan.failures or unended else 0
        table = _plan_table(args, plan)
        for step in plan.steps:
            if done := _APPLIED.get(step.action):
                base.tell(args, f'{done} {step.disk} for group {step.group}')
        if args.erase:
            groups.erase_free_space()
            base.tell(args, 'Zeroed the free space')
        return table


class List(Lister):
    """List the groups, and the room in each.

    "largest" is the largest volume that fits in the free space. Deleted
    volumes are not free until they are erased. Sizes are rounded in a table,
    and are bytes in the other formats. A Ceph group has the room of the whole
    cloud, which counts every copy, and this host's volumes. Needs root.

    With --all-hosts it lists what each host has reported, from Nova's cell
    databases. That needs no root, and a read-only account will do. "age" is
    the age of the report. "remarks" names a host that is down or disabled,
    cordoned drives, a missing secret, and lost or degraded volumes. What
    cannot be read of a report is empty. Exits with 1 if a cell is down or a
    report cannot be read; the rest is still shown.
    """

    views = (
        tables.View(
            'name policy state disks empty_disks volumes total free largest',
            empty='This host has no groups',
        ),
        tables.View(
            'host name state free largest age remarks',
            wrapped='remarks',
            empty='No host has reported a group',
            option='all_hosts',
        ),
        tables.View(
            'host name state free largest to_erase age',
            empty='No group can take a volume of that size',
            option='fits',
        ),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        add_all_hosts(parser, "list every host's groups, with their health")
        parser.add_argument(
            '--fits',
            metavar='SIZE',
            help='with --all-hosts: only the groups that can take a volume of '
            'this size, such as 500G, now or after an erase, on a host that '
            'is up and enabled',
        )
        # As abbreviations these would be ambiguous, and scripts use them.
        parser.add_argument(
            *('--fi', '--fit'),
            action='store_true',
            dest='fit_width',
            help=argparse.SUPPRESS,
        )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        if not args.all_hosts:
            return self._this_host(args)
        refuse_for_all_hosts(args)
        # The database libraries take longer to load than a listing takes.
        from nova_serials.cmd import fleet

        table, self.exit_code = fleet.listing(args)
        return table

    def _this_host(self, args: argparse.Namespace) -> tables.Table:
        if (args.fits, args.connection) != (None, None):
            raise exceptions.Error(
                '--fits and --connection are for the list of every host; add '
                '--all-hosts'
            )
        rows = []
        overview = open_volumes(args).overview()
        for group in select(overview, None):
            room = group.capacity
            sizes = (room.total, room.free, group.largest)
            rows.append(
                (
                    group.name,
                    group.policy,
                    group.state,
                    sum(1 for drive in group.drives if drive.disk),
                    room.empty_disks,
                    len(group.volumes) + len(_shared_in(overview, group)),
                    *(tables.size_cell(args, size) for size in sizes),
                )
            )
        counts = ('disks', 'empty_disks', 'volumes')
        columns = ('name', 'policy', 'state', *counts)
        return (*columns, 'total', 'free', 'largest'), rows


def _shared_in(
    overview: overviews.Overview, group: model.Group
) -> list[overviews.VolumeInfo]:
    return [volume for volume in overview.shared if volume.group == group.name]


def select(
    overview: overviews.Overview, name: str | None
) -> Sequence[model.Group]:
    """Return one group or all, and warn of what is wrong with them."""
    chosen = [overview.group(name)] if name else overview.groups
    for group in chosen:
        _warn_about(group)
    for path, reason in overview.untrusted:
        LOG.warning('%s %s', path, reason)
    return chosen


def _warn_about(group: model.Group) -> None:
    if group.problem:
        LOG.warning(
            'Group %s is %s: %s', group.name, group.state, group.problem
        )
    for remark in group.remarks:
        LOG.warning('%s', remark)
    if not group.configured:
        LOG.warning('%s', model.not_configured(group))


class Show(Lister):
    """Show each drive of a group: its layout, its state and its label.

    A letter is a volume, "." is free space, and "~" is to be erased. "state"
    is "ok", "missing", "failed" (it is there, and cannot be read), "failing"
    (it has failed a write) or "unusable". A "cordoned" drive takes no new
    volumes. Needs root.

    --long adds the rest. "volumes" and "servers" say what is behind each
    letter; a server has its name if libvirt knows it. A missing drive has the
    model, serial, WWN and by-path name that it had last. "smart" needs
    smartctl. "to_erase" includes free space that was never zeroed. During an
    erase, "erase_rate" and "erase_time_left" are filled in. Outside a table
    they are bytes a second, and seconds.

    A Ceph group has a row for each pool, with the room as a disk there would
    find it. The pools share that room.
    """

    views = (
        tables.View(
            'group disk size free layout state cordoned',
            wrapped='layout',
            empty='Found no drives',
        ),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            'name', nargs='?', help='the group (default: every group)'
        )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        rows: list[tuple[object, ...]] = []
        overview = open_volumes(args).overview()
        groups = select(overview, args.name)
        health = smart.verdicts(
            {
                drive.hardware.disk
                for group in groups
                for drive in group.devices
                if drive.where and drive.where not in overview.unresponsive
            }
        )
        servers = _servers(args, overview, groups)
        for group in groups:
            for drive in group.drives:
                label = drive.hardware
                bar, legend = drive_map.draw(group, drive)
                rows.append(
                    (
                        group.name,
                        drive.where,
                        tables.size_cell(args, drive.size),
                        tables.size_cell(args, sum(drive.gaps)),
                        bar,
                        [
                            f'{mark}={v.name}' + ' (exclusive)' * v.exclusive
                            for mark, v in legend
                        ],
                        drive.id,
                        *_erase_cells(args, overview.backlog(drive.id)),
                        drive.state,
                        label.model or None,
                        label.serial or None,
                        label.wwn or None,
                        label.by_path or None,
                        health.get(label.disk) if drive.where else None,
                        drive.cordoned,
                        [
                            f'{mark}={servers[v.name]}'
                            for mark, v in legend
                            if v.name in servers
                        ],
                    )
                )
            rows += (_pool_row(args, overview, group, p) for p in group.places)
        return _SHOWN, rows


def _pool_row(
    args: argparse.Namespace,
    overview: overviews.Overview,
    group: model.Group,
    place: model.Place,
) -> tuple[object, ...]:
    offered, copies = place in group.offered, place.copies or 1
    here = _shared_in(overview, group)
    cells = {
        'group': group.name,
        'disk': place.name,
        'size': tables.size_cell(args, group.stock.total // copies),
        'free': tables.size_cell(args, group.stock.free // copies * offered),
        'layout': model.format_copies(place.copies) if place.copies else None,
        'volumes': [v.name for v in here if place.name in v.disks],
        'id': place.id or None,
        'state': 'ok' if offered else 'unusable',
        'cordoned': False,
        'servers': [],
    }
    return tuple(map(cells.get, _SHOWN))


def _servers(
    args: argparse.Namespace,
    overview: overviews.Overview,
    groups: Sequence[model.Group],
) -> dict[str, str]:
    """Describe the server of each volume that has one."""
    uuids = {
        volume.name: owner.instance
        for group in groups
        for volume in group.volumes
        if (owner := display_names.owner_of(overview, volume.name))
    }
    names = display_names.read(base.load_config(args), set(uuids.values()))
    # The quotes keep a name from passing for the next entry of a list.
    return {
        volume: f'{uuid} {json.dumps(names[uuid], ensure_ascii=False)}'
        if uuid in names
        else uuid
        for volume, uuid in uuids.items()
    }


def _erase_cells(
    args: argparse.Namespace, backlog: overviews.Backlog
) -> tuple[object, ...]:
    size = tables.size_cell(args, backlog.size)
    if args.formatter != 'table' or not (backlog.rate and backlog.seconds):
        return size, backlog.rate, backlog.seconds
    rate = tables.size_cell(args, backlog.rate)
    return size, f'{rate}/s', str(datetime.timedelta(seconds=backlog.seconds))


class Release(Command):
    """Take an empty drive out of its group, or one that is missing or failed.

    An empty drive is left blank. If it is cordoned, it stays out until "group
    adopt". If not, take it out of the patterns in the groups file first, or it
    is claimed again. A missing or failed drive is not erased, and its volumes
    stay listed as lost. A failing drive is not written to, and what stays on
    it is named. Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            'drive',
            help=DRIVE_HELP,
        )
        parser.add_argument(
            '--force',
            action='store_true',
            help='let an LVM group forget a missing drive that has volumes; '
            'their data is gone for good, even if the drive comes back',
        )

    def take_action(self, args: argparse.Namespace) -> None:
        open_volumes(args).release(args.drive, args.force)
        base.tell(args, f'Released {args.drive}')


class Adopt(Command):
    """Let in a drive that this host does not know, or that it keeps out.

    Adopt only a drive that you know to be your own: a tenant can write such a
    label on a volume. It joins the group that its label names, with its
    volumes and with the attached drives that it lists. Its free space is
    zeroed before any new volume gets it.

    A drive that was cordoned when it was released joins the group whose
    patterns it matches, as an empty drive. Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('disk', help='a disk such as /dev/sdb')

    def take_action(self, args: argparse.Namespace) -> None:
        open_volumes(args).groups.adopt(args.disk)
        base.tell(args, f'Adopted {args.disk}')
