"""``nova-serials volume receive``."""

import argparse
import sys

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.host import nova_options
from nova_serials.host import process
from nova_serials.moves.hosts import relay


class Receive(base.Command):
    """Take in the disks of a server. Another host's nova-compute runs this.

    It passes standard input on to this host's nova-compute during a cold
    migration or a resize, and is not for use by hand. It needs no rights but
    Nova's own, and no option but instances_path. The source host names it in
    [grouped_disks] receive_command.
    """

    def take_action(self, args: argparse.Namespace) -> None:
        if not sys.stdin or sys.stdin.isatty():
            raise exceptions.Error(
                'This command reads disks from nova-compute; to move a '
                'server, use "openstack server migrate"'
            )
        instances_path = nova_options.instances_path(base.load_config(args))
        with (
            process.as_host_error(),
            open(sys.stdin.fileno(), 'rb', buffering=0, closefd=False) as raw,
        ):
            relay.relay(instances_path, raw, sys.stdout.buffer)
