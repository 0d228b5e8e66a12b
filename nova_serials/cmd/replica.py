"""The ``replica`` commands."""

import argparse
from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import logging
import signal
import threading
import time

import tqdm

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import group
from nova_serials.cmd import moving
from nova_serials.cmd import sizes
from nova_serials.cmd import tables
from nova_serials.cmd import terminal
from nova_serials.groups import naming
from nova_serials.moves.drives import scaler
from nova_serials.replicas import api
from nova_serials.replicas import spec_file
from nova_serials.replicas.record import checks
from nova_serials.replicas.record import inventory
from nova_serials.replicas.rules import model

LOG = logging.getLogger(__name__)

_DIFFERENT = 3
_NO_MIRRORS = 'This host has no mirrored volumes'
_REPLICA_HELP = "the replica's id, or the path of its disk; on Ceph, none"

_Sets = api.ReplicaSets | scaler.Scaler


class _OnVolume(group.Command):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('name', help="the volume's name")


class _OnVolumes(group.Command):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            'name', nargs='?', help="a volume (default: all of this host's)"
        )


@contextlib.contextmanager
def _sets_of(args: argparse.Namespace, name: str) -> Iterator[_Sets]:
    volumes = group.open_volumes(args)
    if volumes.is_shared(name):
        with moving.open_mover(args) as mover:
            yield scaler.Scaler(mover)
    else:
        yield volumes.mirrors


def _chosen(args: argparse.Namespace) -> Sequence[model.ReplicaSet]:
    volumes = group.open_volumes(args)
    if not args.name:
        found = volumes.overview()
        for each in found.groups:
            if each.shared and each.broken:
                LOG.warning(
                    'Group %s is unavailable: %s', each.name, each.broken
                )
        entries = [volume.entry for volume in found.shared if volume.entry]
        return [*found.mirrors, *scaler.described(volumes, entries)]
    if volumes.is_shared(args.name):
        return [scaler.describe(volumes, args.name)]
    return _mirrors(args)


def _mirrors(args: argparse.Namespace) -> Sequence[model.ReplicaSet]:
    mirrors = group.open_volumes(args).overview().mirrors
    if not args.name:
        return mirrors
    naming.check(args.name)
    if found := [each for each in mirrors if each.name == args.name]:
        return found
    raise inventory.not_found(args.name)


def _summary(found: model.ReplicaSet) -> str:
    lines = [
        f'{found.name}: {found.status.phase}, with {found.healthy} of '
        f'{found.spec.desired} replicas healthy'
    ]
    for replica in found.status.replicas:
        where = replica.disk or 'a missing drive'
        its_id = f' {replica.id}'.rstrip()
        if replica.state == model.REMOVED:
            lines.append(
                f'The data of the removed replica on {where} stays until '
                f'"nova-serials replica delete {found.name}{its_id}"'
            )
        elif replica.state != model.HEALTHY:
            lines.append(f'Replica{its_id} on {where} is {replica.state}')
    if found.differs and found.check:
        lines.append(checks.told(found.check))
    # The copies that share an image would each give the same line.
    return ''.join(f'{terminal.printable(n)}\n' for n in dict.fromkeys(lines))


class Show(_OnVolume, group.Printer):
    """Print a volume's spec and status, as "apply" reads them.

    It must be mirrored, or on Ceph. "volume create --replicas N" makes such a
    volume. Needs root.
    """

    def take_action(self, args: argparse.Namespace) -> None:
        (found,) = _chosen(args)
        self.write(args, spec_file.dump(found))


class List(_OnVolumes, group.Lister):
    """List the replicas, with those that are removed and not yet deleted.

    A replica is one copy of a mirrored volume, on one drive, or one of the
    copies that Ceph keeps of an image. Needs root.
    """

    views = (
        tables.View(
            'volume state progress disk',
            empty=_NO_MIRRORS,
        ),
        tables.View(
            'phase id state progress group disk size',
            empty='The volume has no replicas',
            option='name',
        ),
    )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        columns = ('volume', 'phase', 'id', 'state', 'progress', 'group')
        return (*columns, 'disk', 'size'), [
            (
                found.name,
                found.status.phase,
                replica.id or None,
                replica.state,
                replica.progress,
                replica.group,
                replica.disk,
                tables.size_cell(args, replica.size),
            )
            for found in _chosen(args)
            for replica in found.status.replicas
        ]


class Events(_OnVolumes, group.Lister):
    """List what has happened to the replicas of volumes, oldest first.

    Times are in UTC. Needs root.
    """

    views = (
        tables.View(
            'time volume message', wrapped='message', empty='Found no events'
        ),
        tables.View(
            'time type reason count message',
            wrapped='message',
            empty='Found no events',
            option='name',
        ),
    )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        rows = [
            (
                spec_file.timestamp(e.time),
                found.name,
                e.type,
                e.reason,
                e.count,
                e.message,
            )
            for found in _chosen(args)
            for e in found.events
        ]
        rows.sort(key=lambda row: row[0])
        return ('time', 'volume', 'type', 'reason', 'count', 'message'), rows


class Apply(group.Command):
    """Take back the edited output of "replica show".

    Only the spec is read. If the volume has changed since "replica show", the
    file is refused. "replica add" and "replica remove" make the usual changes
    without a file. Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('file', help='YAML or JSON; - is standard input')

    def take_action(self, args: argparse.Namespace) -> None:
        path = '/dev/stdin' if args.file == '-' else args.file
        name, edit = spec_file.load(path)
        with _sets_of(args, name) as sets:
            found = sets.apply(name, edit)
        if found.revision == edit.revision:
            LOG.warning('The spec in %s is unchanged', args.file)
        else:
            base.tell(args, f'Saved the spec of {name}')
        self.app.stdout.write(_summary(found))


class Add(_OnVolume):
    """Add a replica, which counts once it is rebuilt.

    The volume stays in use, and "replica list" shows the progress. On Ceph,
    the command itself copies the volume to another pool, and Ctrl-C cancels
    that. The old image stays until "replica delete". Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            '--wait', action='store_true', help='wait for the rebuild'
        )
        choice = parser.add_mutually_exclusive_group()
        choice.add_argument(
            '--drive', help='the disk or drive id to put it on (default: any)'
        )
        choice.add_argument(
            '--cancel',
            action='store_true',
            help='instead, discard the replicas that are being added; on '
            'Ceph, cancel any change',
        )

    def take_action(self, args: argparse.Namespace) -> None:
        with _sets_of(args, args.name) as sets:
            if args.cancel:
                found = sets.cancel_add(args.name)
            else:
                found = sets.add(args.name, args.drive)
            if args.wait:
                found = _rebuilt(sets, found)
        done = (
            'Cancelled the change of' if args.cancel else 'Added a replica to'
        )
        base.tell(args, f'{done} {args.name}')
        self.app.stdout.write(_summary(found))


def _rebuilt(sets: _Sets, found: model.ReplicaSet) -> model.ReplicaSet:
    awaited = set(found.newcomers)
    layout = 'Rebuilding {percentage:3.0f}% {bar} {remaining} left'
    with tqdm.tqdm(
        total=100 * len(awaited), bar_format=layout, disable=None, leave=False
    ) as bar:
        while found.device and awaited.intersection(found.newcomers):
            time.sleep(1)
            found = sets.advance(found.name)
            replicas = (r for r in found.status.replicas if r.id in awaited)
            bar.update(sum(r.progress or 0 for r in replicas) - bar.n)
    if not awaited <= model.ids(found.status.known):
        raise exceptions.Error(
            'The rebuild did not finish; see "nova-serials replica events '
            f'{found.name}"'
        )
    return found


class Remove(_OnVolume):
    """Take a replica out of a volume that is in use. Its data stays.

    "replica list NAME" has the ids, and "replica delete" frees the space
    afterwards. On Ceph, name no replica: the command copies the volume to the
    pool with one copy fewer, and Ctrl-C cancels that. Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        choice = parser.add_mutually_exclusive_group()
        choice.add_argument('replica', nargs='?', help=_REPLICA_HELP)
        choice.add_argument(
            '--failed',
            action='store_true',
            help='remove every replica that has failed',
        )

    def take_action(self, args: argparse.Namespace) -> None:
        with _sets_of(args, args.name) as sets:
            if args.failed:
                found = sets.remove_failed(args.name)
            else:
                found = sets.remove(args.name, args.replica)
        which = 'the failed replicas' if args.failed else 'a replica'
        base.tell(args, f'Removed {which} from {args.name}')
        self.app.stdout.write(_summary(found))


class Delete(_OnVolume):
    """Erase a replica that has been removed, and free its space.

    Run "replica remove" first. On Ceph, this removes every old image of the
    volume. It cannot be undone. Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('replica', nargs='?', help=_REPLICA_HELP)

    def take_action(self, args: argparse.Namespace) -> None:
        with _sets_of(args, args.name) as sets:
            sets.delete_replica(args.name, args.replica)
        which = f'replica {args.replica}' if args.replica else 'the old images'
        base.tell(args, f'Deleted {which} of {args.name}')


class Start(_OnVolumes):
    """Assemble mirrored volumes from their current replicas.

    Use it after a reboot if "replica watch" does not run. Needs root, and
    exits with 1 if a volume cannot start.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            '--force',
            action='store_true',
            help='start from the newest replicas present, discarding for good '
            'any writes that only missing ones have; also ends a pause',
        )

    def take_action(self, args: argparse.Namespace) -> int:
        name, force = args.name, args.force
        if force and not name:
            raise exceptions.Error('--force can lose writes; name one volume')
        sets = group.open_volumes(args).mirrors
        return _for_each(
            args,
            'Started',
            lambda each: self.app.stdout.write(
                _summary(sets.activate(each, force))
            ),
        )


class Stop(_OnVolumes):
    """Stop mirrored volumes that are not in use.

    After such a stop, a volume can start even if a replica is missing.
    "replica watch" does this when systemd shuts the host down. Needs root, and
    exits with 1 if a volume cannot stop.
    """

    def take_action(self, args: argparse.Namespace) -> int:
        sets = group.open_volumes(args).mirrors
        return _for_each(args, 'Stopped', sets.stop)


def _for_each(
    args: argparse.Namespace, done: str, act: Callable[[str], object]
) -> int:
    """One volume that fails does not stop the work on the others."""
    status = 0
    names = [args.name] if args.name else [m.name for m in _mirrors(args)]
    if not names:
        base.tell(args, _NO_MIRRORS)
    for name in names:
        try:
            act(name)
            base.tell(args, f'{done} {name}')
        except exceptions.Error as error:
            LOG.error('%s', error)
            status = error.exit_code
    return status


class Check(_OnVolume):
    """Compare the replicas of a volume, which may be in use.

    It only reads, and never repairs: drop a wrong replica with "replica
    remove". "replica show" and "replica events" keep the result. Needs root.

    Exits with 0 if the replicas are equal, or differ harmlessly in a server's
    swap disk; with 3 if they differ; and with 1 if they could not be compared.
    """

    def take_action(self, args: argparse.Namespace) -> int:
        (found,) = _mirrors(args)
        sets = group.open_volumes(args).mirrors
        with sizes.progress_bar('Compared', found.size) as bar:
            check = sets.check(
                found.name,
                naming.is_swap(found.name),
                lambda done: bar.update(done - bar.n),
            )
        self.app.stdout.write(f'{found.name}: {checks.told(check)}\n')
        return _DIFFERENT if check.is_harmful else 0


class Zero(_OnVolume):
    """Write zeros over the sectors that no replica can read.

    Their data is lost already, and no replica is healthy until they are
    written. The volume must not be in use. It prints each range, so that you
    can tell the volume's user. Needs root.
    """

    def take_action(self, args: argparse.Namespace) -> None:
        sets = group.open_volumes(args).mirrors
        parts = sets.zero_lost(args.name)
        for part in parts:
            self.app.stdout.write(
                f'Zeroed {len(part)} bytes from byte {part.start}\n'
            )
        if not parts:
            self.app.stdout.write('Each sector is good on some replica\n')


class Watch(group.Command):
    """Start mirrored volumes, record failures, and check the replicas.

    It runs until it is stopped, and prints each event. Run it as a service on
    every host that has mirrored volumes: see
    nova-serials-replica-watch.service. Needs root.
    """

    def take_action(self, args: argparse.Namespace) -> None:
        from nova_serials.replicas import watcher

        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        watcher.Watcher(
            group.open_volumes(args).mirrors.settings,
            self._print,
            naming.is_swap,
        ).run(stop)

    def _print(self, name: str, event: model.Event) -> None:
        words = (
            spec_file.timestamp(event.time),
            name,
            event.type,
            event.reason,
        )
        line = terminal.printable(f'{" ".join(words)}: {event.message}')
        print(line, file=self.app.stdout, flush=True)
