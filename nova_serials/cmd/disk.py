"""``nova-serials disk``: the disks of instances, by serial."""

import argparse
from collections.abc import Sequence
import copy
import dataclasses
import functools
import logging
import os
from typing import Any
import urllib.parse

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import cells
from nova_serials.cmd import fleet_audit
from nova_serials.cmd import tables
from nova_serials.db import instances
from nova_serials.disks import audit
from nova_serials.disks import directory
from nova_serials.disks import edits
from nova_serials.disks import forecast
from nova_serials.disks import hypervisor
from nova_serials.flavors import flavor_specs
from nova_serials.groups import shares
from nova_serials.host import nova_options
from nova_serials.identity import domain as domains
from nova_serials.identity import names
from nova_serials.identity import record as records
from nova_serials.servers import disk_lists
from nova_serials.servers import links
from nova_serials.servers import lost_disks
from nova_serials.volumes import api

LOG = logging.getLogger(__name__)


# As monitoring plug-ins have it: OK, WARNING, CRITICAL and UNKNOWN.
_EXIT_CODES = {'ok': 0, 'held': 0, 'pending': 1, 'mismatched': 2, 'lost': 2}
_CANNOT_AUDIT = 3

_CHANGE_COLUMNS = ('instance', 'disk', 'action', 'serial')
_CHANGES = tables.View(' '.join(_CHANGE_COLUMNS))
_ADOPTED = (
    'Adopted the disks of server {}; they get their serials at its next hard '
    'reboot'
)
_REPAIRED = 'Repaired the serial record of server {}'
_SERVER_COLUMNS = ('server_name', 'project', 'server_state')
_THIS_HOST = '[libvirt] connection_uri, or qemu:///system'
_NO_HOST = 'use only the database'


class List(base.Lister):
    """Show an instance's disks, and how its guest can name them.

    Each row has a disk's tag, serial, bus, group and size. The state is
    "recorded" (the guest has the serial, or gets it at its next hard reboot),
    "unrecorded" (the driver has not started the guest yet), "held" (hidden
    until "disk adopt") or "volume". --long adds its /dev/disk/by-id path in a
    Linux guest, and the server's name, project, state and host. As root on
    that host, it also adds a grouped disk's share of its drive: "iops", and
    "bandwidth" in bytes a second.

    Reads Nova's databases, and changes nothing.
    """

    views = (
        tables.View(
            'disk tag serial bus state group size',
            wrapped='tag',
            empty='The server has no disks',
        ),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        cells.add_arguments(parser)
        parser.add_argument(
            'instance', metavar='SERVER', help=base.SERVER_HELP
        )
        _add_libvirt_argument(parser, _NO_HOST)
        _add_policy_argument(parser)

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        (place,) = _locate(args, [args.instance]).values()
        instance = place.instance
        guests = _guests_if_asked(args, [instance.uuid])
        outlook = forecast.make(
            instance,
            records.load(instance.system_metadata),
            _domain(instance, guests),
            _policy(args),
            guests[instance.uuid].qemu_version if guests else 0,
        )
        disks = [*outlook.local_disks.values(), *forecast.volumes(instance)]
        columns = ('disk', 'tag', 'serial', 'bus', 'by_id', 'state')
        more = ('group', 'device', 'size', *_SERVER_COLUMNS, 'host')
        given = _shares(args, instance)
        return (*columns, *more, *tables.SHARE_COLUMNS), [
            (
                *(d.name, d.tag, d.given_serial, d.bus, d.by_id_path, d.state),
                *(_group(instance, d), _device(args, instance, d)),
                tables.size_cell(args, d.size),
                *(*_server_cells(instance), instance.host),
                *tables.share_cells(args, given.get(d.name)),
            )
            for d in disks
            if d.state != 'absent'
        ]


class Find(base.Lister):
    """Name the instance, host and disk that a serial belongs to.

    --long adds the cell, the server's project and state, and the disk's size,
    group and tag. Finds local disks and volumes in Nova's databases, and
    changes nothing. Exits with 1 if no disk has the serial.

    Example: nova-serials disk find virtio-5b0e3c1d-96a4-4f6e-8
    """

    views = (
        tables.View(
            'instance server_name host disk state', wrapped='server_name'
        ),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        cells.add_arguments(parser)
        parser.add_argument(
            'text',
            metavar='TEXT',
            help='a serial, its first 20 characters, a /dev/disk/by-id path, '
            "or a line of the guest's log that names one, in any letter "
            'case; put a line in single quotes',
        )
        parser.add_argument(
            '--exhaustive',
            action='store_true',
            help='continue after the first match, to find every instance that '
            'has this serial; slow in a large cloud',
        )
        _add_policy_argument(parser)

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        serial = directory.serial_in(args.text)
        found = _directory(args).find(serial, _policy(args), args.exhaustive)
        if not found:
            raise exceptions.Error(
                f'No disk has the serial {serial}. Check the text, and that '
                'the instance still exists. For the disks of a server, use '
                '"disk list".'
            )
        return (
            *('cell', 'instance', 'host', 'disk', 'tag', 'serial', 'state'),
            *('size', 'group', *_SERVER_COLUMNS),
        ), [
            (
                *(place.cell.name, place.instance.uuid, place.instance.host),
                *(disk.name, disk.tag, disk.given_serial, disk.state),
                tables.size_cell(args, disk.size),
                _group(place.instance, disk),
                *_server_cells(place.instance),
            )
            for place, disk in found
        ]


class Audit(base.Lister):
    """Check the serials of a compute host's guests against the database.

    Run it on the compute host, with --connection if its nova.conf names no
    database. It changes nothing.

    Each disk is "ok", "held" (no serial until "disk adopt"), "pending" (its
    serial changes at the next hard reboot), "mismatched" (see "disk repair")
    or "lost" (its drive has failed; only root can see that). It also warns of
    USB serials that QEMU 9.1 and later refuse, so run it before you upgrade
    QEMU.

    Exits with 0 if no serial is due to change, 1 if one is pending, 2 if one
    is mismatched or lost, and 3 if the audit could not be done.

    With --all-hosts it checks no serials. It holds the servers on groups,
    their volumes and their allocations against each other, from Nova's and
    placement's databases. It names each volume that is "unpaid" or "lost",
    each allocation that is "unused", and each move that is "unended", with the
    fix. It exits with 2 for a lost volume, 1 for any other row, or else with 3
    if it could not audit everything.
    """

    views = (
        tables.View(
            'instance disk bus status detail',
            wrapped='detail',
            empty="Found no server's disks on this host",
        ),
        tables.View(
            'status server fix',
            wrapped='fix',
            empty='Found nothing wrong',
            option='all_hosts',
        ),
    )

    usage_exit_code = _CANNOT_AUDIT

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        cells.add_arguments(parser)
        _add_libvirt_argument(parser, _THIS_HOST)
        _add_policy_argument(parser)
        parser.add_argument(
            '--all-hosts',
            action='store_true',
            help="audit every host's volumes, allocations and moves instead",
        )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        try:
            return self._fleet(args) if args.all_hosts else self._host(args)
        except exceptions.Error as error:
            error.exit_code = _CANNOT_AUDIT
            raise
        except Exception as error:
            # Any other failure would exit with 1, which means "pending".
            failure = exceptions.Error(f'The audit failed: {error!r}')
            failure.exit_code = _CANNOT_AUDIT
            raise failure from error

    def _fleet(self, args: argparse.Namespace) -> tables.Table:
        if args.libvirt_uri or args.existing_instances:
            raise exceptions.Error(
                '--libvirt-uri and --existing-instances are for one host; '
                'leave them out, or leave out --all-hosts'
            )
        table, statuses, is_whole = fleet_audit.run(args)
        self.exit_code = max(
            (_EXIT_CODES.get(status, 1) for status in statuses),
            default=0 if is_whole else _CANNOT_AUDIT,
        )
        return table

    def _host(self, args: argparse.Namespace) -> tables.Table:
        lookup, policy = _directory(args), _policy(args)
        guests = hypervisor.read(_libvirt_uri(args))
        findings = audit.run(lookup, guests.values(), policy)
        findings = _with_losses(args, findings)
        self.exit_code = max(
            (_EXIT_CODES[f.verdict.status] for f in findings), default=0
        )
        columns = 'instance disk bus serial status next_serial detail'
        return columns.split(), [
            (
                *(f.instance, f.disk.name or f'/dev/{f.disk.target}'),
                *(f.disk.bus, f.disk.serial, *dataclasses.astuple(f.verdict)),
            )
            for f in findings
        ]


def _with_losses(
    args: argparse.Namespace, findings: list[audit.Finding]
) -> list[audit.Finding]:
    config = base.load_config(args)
    # The URI in nova.conf is this host's, even if it has an address.
    remote = urllib.parse.urlsplit(args.libvirt_uri or '').hostname
    if remote or not config.disk_groups.groups_file:
        return findings
    if os.geteuid() != 0:
        LOG.warning('Only root can see whether a grouped disk is lost')
        return findings
    overview = api.Volumes(config).overview()
    lost = lost_disks.of_servers(
        overview,
        nova_options.instances_path(config),
        {finding.instance for finding in findings},
    )

    def marked(finding: audit.Finding) -> audit.Finding:
        volume = lost.get((finding.instance, finding.disk.name or ''))
        if volume is None:
            return finding
        verdict = audit.Verdict(
            'lost',
            finding.verdict.next_serial,
            lost_disks.fix(volume, overview),
        )
        return dataclasses.replace(finding, verdict=verdict)

    return list(map(marked, findings))


class Adopt(base.Lister):
    """Let held-back disks take their serials at the next hard reboot.

    An instance that is older than the driver may have disks that show no
    serial yet; "disk audit" calls them "held". Adopting changes their
    /dev/disk/by-id paths, so check first that the guest does not use the old
    ones. It writes to the database, reboots nothing, and cannot be undone.

    Exits with 1 if an instance was refused; the others are still adopted.
    """

    views = (_CHANGES,)

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        cells.add_arguments(parser)
        parser.add_argument(
            'instances', metavar='SERVER', nargs='+', help=base.SERVER_HELP
        )
        _add_libvirt_argument(parser, _NO_HOST)
        _add_dry_run_argument(parser)

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        located = _locate(args, args.instances)
        guests = _guests_if_asked(args, list(located))
        rows = []
        for place in located.values():
            planner = functools.partial(
                edits.plan_adoption,
                domain=_domain(place.instance, guests),
                rows_keep_order=place.cell.engine.name != 'postgresql',
            )
            try:
                rows += _edit(args, place, planner, _ADOPTED)
            except exceptions.Error as error:
                LOG.error('%s', error)
                self.exit_code = error.exit_code
        return _CHANGE_COLUMNS, rows


class Repair(base.Lister):
    """Rewrite an instance's record of serials from what its guest has.

    Use it when a fault says that the record is damaged, or "disk audit" says
    "mismatched". Run it on the instance's compute host, with --connection if
    its nova.conf names no database. It reads the libvirt domain and writes to
    the database, and does not touch the guest.
    """

    views = (_CHANGES,)

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        cells.add_arguments(parser)
        parser.add_argument(
            'instance', metavar='SERVER', help=base.SERVER_HELP
        )
        _add_libvirt_argument(parser, _THIS_HOST)
        parser.add_argument(
            '--no-domain',
            action='store_true',
            help='do not ask libvirt, because the instance is shelved or its '
            'host is dead; keep the readable entries and make the others '
            'again',
        )
        _add_policy_argument(parser)
        _add_dry_run_argument(parser)

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        (place,) = _locate(args, [args.instance]).values()
        instance, uri = place.instance, _libvirt_uri(args)
        domain = (
            domains.Domain(instance.uuid, (), {})
            if args.no_domain
            else _domain(instance, hypervisor.read(uri, [instance.uuid]))
        )
        if domain is None:
            raise exceptions.Error(
                f'Instance {instance.uuid} has no current domain at {uri}. '
                f'Run this on its host ({instance.host or "it has none"}), or '
                'give --libvirt-uri or --no-domain.'
            )
        planner = functools.partial(
            edits.plan_repair, domain=domain, existing_instances=_policy(args)
        )
        return _CHANGE_COLUMNS, _edit(args, place, planner, _REPAIRED)


def _add_libvirt_argument(
    parser: argparse.ArgumentParser, default: str
) -> None:
    parser.add_argument(
        '--libvirt-uri',
        metavar='URI',
        help="the compute host's libvirt, such as qemu+ssh://HOST/system; it "
        f'is only read (default: {default})',
    )


def _add_policy_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--existing-instances',
        choices=('safe', 'all', 'none'),
        help='which disks of an instance that is older than the driver gain '
        'a serial: only virtio disks (safe), all or none. Give the compute '
        "host's [serials] existing_instances (default: as in the "
        'configuration, or safe)',
    )


def _add_dry_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--dry-run',
        action='store_true',
        help='show the changes, and do not make them',
    )


def _setting(args: argparse.Namespace, section: str, name: str) -> Any:
    config = base.load_config(args)
    try:
        return config[section][name]
    except (cfg.Error, ValueError) as error:
        raise exceptions.Error(
            f'Correct [{section}] {name}: {error}'
        ) from None


def _policy(args: argparse.Namespace) -> str:
    return str(
        args.existing_instances
        or _setting(args, 'serials', 'existing_instances')
    )


def _server_cells(instance: instances.Instance) -> Sequence[str | None]:
    return instance.name, instance.project_id, instance.vm_state


def _group(instance: instances.Instance, disk: forecast.Disk) -> str | None:
    is_own = names.takes_serial(disk.name) and disk.name != names.RESCUE
    if not is_own or disk.state == 'absent':
        return None
    key = flavor_specs.PREFIX + flavor_specs.role_of(disk.name)
    return instance.extra_specs.get(key) or None


def _device(
    args: argparse.Namespace, instance: instances.Instance, disk: forecast.Disk
) -> str | None:
    """Away from its host, a device is known only by the domain's link.

    A shared disk has neither.
    """
    group = _group(instance, disk)
    if not (instance.host and group):
        return None
    if flavor_specs.charge(group.lower(), shared=True) in instance.extra_specs:
        return None
    directory = _setting(args, 'grouped_disks', 'links_path')
    return os.path.realpath(links.path(directory, instance.uuid, disk.name))


def _shares(
    args: argparse.Namespace, instance: instances.Instance
) -> dict[str, shares.Share]:
    """Return them by the disks' names. Only the server's host knows them."""
    try:
        config = base.load_config(args)
        if not config.disk_groups.groups_file or os.geteuid() != 0:
            return {}
        volumes = api.Volumes(config)
        if not any(spec.speed for spec in volumes.groups.settings().groups):
            return {}
        home = os.path.join(nova_options.instances_path(config), instance.uuid)
        disks = disk_lists.load(home)
        found = volumes.overview().division().volumes if disks else {}
    except (exceptions.Error, cfg.Error) as error:
        LOG.warning("Cannot show the disks' shares: %s", error)
        return {}
    return {d: found[v.name] for d, v in disks.items() if v.name in found}


def _libvirt_uri(args: argparse.Namespace) -> str:
    return args.libvirt_uri or nova_options.libvirt_uri(base.load_config(args))


def _directory(args: argparse.Namespace) -> directory.Directory:
    # A compute host's nova.conf names no database, so here the two combine.
    if args.connection is not None:
        args = copy.copy(args)
        args.config_file = []
    return directory.Directory(cells.find(args))


def _locate(
    args: argparse.Namespace, texts: Sequence[str]
) -> dict[str, directory.Located]:
    """Find each instance once, in the order given."""
    lookup = _directory(args)
    uuids = [lookup.resolve(text) for text in texts]
    located = lookup.locate(uuids)
    try:
        return {uuid: located[uuid] for uuid in uuids}
    except KeyError as error:
        raise directory.not_found(*error.args) from None


def _guests_if_asked(
    args: argparse.Namespace, uuids: Sequence[str]
) -> dict[str, hypervisor.Guest]:
    return hypervisor.read(args.libvirt_uri, uuids) if args.libvirt_uri else {}


def _domain(
    instance: instances.Instance, guests: dict[str, hypervisor.Guest]
) -> domains.Domain | None:
    guest = guests.get(instance.uuid)
    return (
        None if not guest or guest.is_left_behind(instance) else guest.domain
    )


def _edit(
    args: argparse.Namespace,
    place: directory.Located,
    planner: edits.Planner,
    done: str,
) -> list[Sequence[Any]]:
    uuid = place.instance.uuid
    try:
        changes = edits.apply(place, planner, args.dry_run)
    except exceptions.Error as error:
        raise exceptions.Error(f'Instance {uuid}: {error}') from None
    if not changes:
        LOG.warning('Instance %s needs no change.', uuid)
    elif not args.dry_run:
        base.tell(args, done.format(uuid))
    return [(uuid, *dataclasses.astuple(change)) for change in changes]
