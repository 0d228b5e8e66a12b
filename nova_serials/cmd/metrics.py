"""``nova-serials metrics``."""

import argparse
import math
import re

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import orphans
from nova_serials.health import exporter
from nova_serials.health import readings
from nova_serials.host import nova_options

# Prometheus ends a scrape after 10 seconds, unless told otherwise.
_TIMEOUT = 8
_LONGEST_TIMEOUT = 3600
_ADDRESS = re.compile(r'(?:\[([^\[\]\s]+)\]|([^\[\]\s:*]+)):([0-9]{1,5})')


def _address(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise argparse.ArgumentTypeError(
            'give an address and a port, such as 192.0.2.7:9797 or '
            '[2001:db8::7]:9797'
        )
    return match[1] or match[2], int(match[3])


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise argparse.ArgumentTypeError(
            f'give seconds, more than 0 and at most {_LONGEST_TIMEOUT}'
        )
    return seconds


class Metrics(base.Command):
    """Print this host's groups, drives, mirrors and moves for Prometheus.

    It writes to no drive. If the drives are not read in time, it gives the
    last values that it has, and nova_serials_reading_fresh is 0. It does the
    same if they cannot be read at all, and then exits with 1. Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        where = parser.add_mutually_exclusive_group()
        where.add_argument(
            '--output',
            metavar='FILE',
            help='replace this file in one step, for the textfile collector '
            'of the node exporter; all users can read it',
        )
        where.add_argument(
            '--listen',
            metavar='ADDRESS:PORT',
            type=_address,
            help='answer HTTP requests there until stopped, without TLS or a '
            'password; put an IPv6 address in square brackets',
        )
        parser.add_argument(
            '--timeout',
            metavar='SECONDS',
            type=_seconds,
            default=_TIMEOUT,
            help=f'how long to wait for the drives (default: {_TIMEOUT})',
        )

    def take_action(self, args: argparse.Namespace) -> int:
        try:
            config = base.load_config(args)
            volumes = orphans.open_configured(config)
            volumes.groups.settings(strict=True)
        except exceptions.Error:
            if args.output:
                exporter.mark_stale(args.output)
            raise
        reader = readings.Reader(
            volumes,
            nova_options.instances_path(config),
            nova_options.host(config),
        )
        collector = exporter.Collector(reader, args.timeout)
        if args.listen:
            with exporter.Server(collector, *args.listen) as server:
                server.serve_forever()
        elif args.output is not None:
            exporter.write(collector, args.output)
        else:
            self.app.stdout.write(collector.text().decode())
        return int(collector.failed)
