"""tools/demo: parse the arguments, run the scenario, print the outcome."""

import argparse
import dataclasses
import json
import os
import shutil
import signal
import sys
import time

import prettytable

from tests.demo import drain
from tests.demo import groups
from tests.demo import replicas
from tests.demo import scenario
from tests.rigs.guests import sightings
from tests.rigs.kernel import kernel_package

_HEADINGS = (
    'disk',
    'tag',
    'BDM uuid',
    'serial in metadata',
    'serial in guest',
    'link in /dev/disk/by-id',
    'after reboot',
)


def main(argv):
    parser = argparse.ArgumentParser(prog='tools/demo')
    parser.add_argument('--json', action='store_true')
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument('--groups', action='store_true')
    kinds.add_argument('--replicas', action='store_true')
    kinds.add_argument('--drain', action='store_true')
    kinds.add_argument('--ceph', action='store_true')
    kinds.add_argument('--backup', action='store_true')
    arguments = parser.parse_args(argv)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    started = time.monotonic()

    def progress(message):
        elapsed = time.monotonic() - started
        print(f'[{elapsed:3.0f} s] {message}', file=sys.stderr)

    try:
        if arguments.ceph or arguments.backup:
            # The other demos do without the cloud's libraries.
            from tests.demo import backup
            from tests.demo import ceph

            demo = ceph if arguments.ceph else backup
            return demo.run(progress, arguments.json)
        if arguments.replicas:
            return replicas.run(progress, arguments.json)
        if arguments.drain:
            return drain.run(progress, arguments.json)
        run = groups.run if arguments.groups else scenario.run
        first_boot, after_reboot, *group = run(progress)
    except kernel_package.RigError as error:
        print(f'tools/demo: {error}', file=sys.stderr)
        return 2
    return show(first_boot, after_reboot, arguments.json, *group)


def _interrupt(number, _frame):
    # A second Ctrl-C must not cut the clean-up short.
    signal.signal(number, signal.SIG_IGN)
    # The signal may come in the middle of a print, which cannot be nested.
    os.write(sys.stderr.fileno(), b'Interrupted; cleaning up\n')
    sys.exit(128 + number)


def show(first_boot, after_reboot, as_json, group=None):
    """Print the outcome and return the exit status."""
    problems = sightings.mismatches(first_boot) + [
        f'after the hard reboot, {change}'
        for change in sightings.changes(first_boot, after_reboot)
    ]
    if as_json:
        outcome = {
            'ok': not problems,
            'first_boot': [dataclasses.asdict(s) for s in first_boot],
            'after_reboot': [dataclasses.asdict(s) for s in after_reboot],
            'mismatches': problems,
        }
        outcome |= {'group': group} if group else {}
        print(json.dumps(outcome, indent=2))
    else:
        print(_table(first_boot, after_reboot))
        if not problems:
            print(
                "Every serial is its disk's BDM uuid (virtio shows the first "
                '20 characters),\nand held through a hard reboot.'
            )
        if group:
            print(groups.describe(group))
    for problem in problems:
        print(f'Mismatch: {problem}', file=sys.stderr)
    return 1 if problems else 0


def _table(first_boot, after_reboot):
    rows = list(map(_row, first_boot, after_reboot))
    table = prettytable.PrettyTable(_HEADINGS, align='l')
    table.add_rows(rows)
    width = len(str(table).partition('\n')[0])
    if width <= shutil.get_terminal_size(fallback=(width, 0)).columns:
        return table
    # Wrapped lines would be unreadable, so stack each disk's cells.
    table = prettytable.PrettyTable(header=False)
    for row in rows:
        table.add_row(['\n'.join(_HEADINGS), '\n'.join(row)], divider=True)
    table.align = 'l'
    return table


def _row(seen, again):
    cells = (
        f'{seen.disk} ({seen.guest_device or "missing"})',
        seen.tag,
        seen.bdm_uuid,
        seen.metadata_serial,
        seen.guest_serial,
        ' '.join(seen.by_id_links),
        'CHANGED' if sightings.changes([seen], [again]) else 'same',
    )
    return [cell or '-' for cell in cells]
