"""``nova-serials volume receive``."""

import argparse
import os
import sys
from typing import Any

from oslo_config import cfg
from oslo_privsep import priv_context

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.host import nova_options
from nova_serials.servers import admission
from nova_serials.servers import transfer_stream
from nova_serials.volumes import api


class Receive(base.Command):
    """Take in the disks of a server. Another host's nova-compute runs this.

    It reads the disks from standard input during a cold migration or a resize,
    and is not for use by hand. The source host names it in [grouped_disks]
    receive_command.
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        base.add_config_arguments(parser)
        return parser

    def take_action(self, args: argparse.Namespace) -> None:
        if sys.stdin.isatty():
            raise exceptions.Error(
                'This command reads disks from nova-compute; to move a '
                'server, use "openstack server migrate"'
            )
        config = base.load_config(args)
        if os.geteuid() != 0:
            # privsep reads the global configuration.
            base.load_config(args, cfg.CONF)
            priv_context.init(nova_options.root_helper(config))
        if nova_options.encrypts(config):
            raise admission.EncryptionWanted()
        transfer_stream.receive(
            api.Volumes(config), sys.stdin.buffer, sys.stdout.buffer
        )
