"""``nova-serials group bench``."""

import argparse
import itertools
import logging
import os
from typing import Any

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import group
from nova_serials.cmd import sizes
from nova_serials.cmd import tables
from nova_serials.cmd import terminal
from nova_serials.groups import model
from nova_serials.groups.pools import benching
from nova_serials.host import mounts
from nova_serials.host import nova_options
from nova_serials.host.devices import measuring

LOG = logging.getLogger(__name__)

_ETCD_MS = 10
# A drive's cache holds less.
_SOUND_SPAN = 512 * model.MIB
_COLUMNS = (
    *('disk', 'read_iops', 'write_iops', 'read_bandwidth', 'write_bandwidth'),
    *('sync_write_p99_ms', 'fits_etcd', 'iops', 'bandwidth', 'reason'),
)


class Bench(group.Lister):
    """Measure each drive of a group, and print the keys for the groups file.

    It loads one drive at a time, on a temporary volume in its free room, and
    touches no other volume. Guests on that drive are slow meanwhile, and make
    the figures too low. So it asks first, and with no terminal needs --yes.

    IOPS are of scattered 4 KiB requests. "sync_write_p99_ms" is of one 8 KiB
    write and its flush, for which etcd wants under 10 ms. The keys, "iops"
    and "bandwidth", are what the slowest drive can do under a mixed load;
    --long has them in each row. Needs root, and exits with 1 if a drive was
    left out; "reason" says why.
    """

    views = (
        tables.View(
            'disk read_iops write_iops read_bandwidth write_bandwidth '
            'sync_write_p99_ms reason',
            wrapped='reason',
        ),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('group', help='the name of the group')
        parser.add_argument(
            '--seconds',
            type=base.whole_number(1, 600),
            default=5,
            metavar='N',
            help='about how long each of the five loads lasts (default: 5). '
            'Take 60 for an SSD that slows down when its cache is full',
        )
        parser.add_argument(
            '--yes',
            action='store_true',
            help='load drives that have guests, without being asked',
        )

    def run(self, parsed_args: argparse.Namespace) -> int:
        code = super().run(parsed_args)
        self.app.stdout.flush()
        LOG.warning(
            'In the groups file, give group %s the keys "iops: %d" and '
            '"bandwidth: %dM"%s',
            *(parsed_args.group, self._keys.iops),
            self._keys.bandwidth // model.MIB,
            ', unless a drive that was left out is slower' * self.exit_code,
        )
        return code

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        instances = nova_options.instances_path(base.load_config(args))
        # Nova's own disks may be on a directory's file system.
        bench = group.open_volumes(args).groups.bench(
            args.group,
            lambda drive: (
                os.path.isdir(instances)
                and drive.file_system == mounts.room_of(instances)
            ),
        )
        drives = bench.plan()
        in_use = {str(d.disk) for d in drives if bench.is_in_use(d)}
        if in_use and not args.yes:
            named = ', '.join(sorted(in_use))
            terminal.require_consent(
                f'Guests on {named} will be slow for about '
                f'{2 * args.seconds * len(measuring.STEPS)} seconds each.',
                f'Nothing was done, since this would slow the guests on '
                f'{named}; add --yes to do it anyway',
            )
        total = len(drives) * len(measuring.STEPS)
        begun = itertools.count()
        with sizes.steps_bar(total) as bar:

            def show(drive: model.Drive, step: str) -> None:
                bar.update(bool(next(begun)))
                bar.set_description_str(
                    terminal.printable(f'{drive.disk}: {step}')
                )

            results = bench.run(
                args.seconds, lambda d: args.yes or d.disk in in_use, show
            )
        if not any(result.figures for result in results):
            raise exceptions.Error(
                f'Cannot measure {results[0].disk}: {results[0].reason}'
            )
        for result in results:
            if result.figures and result.figures.span < _SOUND_SPAN:
                LOG.warning(
                    'Only %s of %s were used, so its cache may have made it '
                    'look fast; give it more free room, or more --seconds',
                    *(model.format_size(result.figures.span), result.disk),
                )
        self.exit_code = int(not all(result.figures for result in results))
        self._keys = benching.keys(results)
        return _COLUMNS, [_row(args, each, self._keys) for each in results]


def _row(
    args: argparse.Namespace, result: benching.Result, keys: model.Speed
) -> tuple[Any, ...]:
    measured: tuple[Any, ...] = (None,) * 6
    if found := result.figures:
        p99 = round(found.p99 * 1000, 2)
        measured = (
            *(found.read_iops, found.write_iops),
            tables.size_cell(args, found.read_bandwidth),
            tables.size_cell(args, found.write_bandwidth),
            *(p99, p99 < _ETCD_MS),
        )
    bandwidth = tables.size_cell(args, keys.bandwidth)
    return result.disk, *measured, keys.iops, bandwidth, result.reason
