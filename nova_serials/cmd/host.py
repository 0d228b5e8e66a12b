"""``nova-serials host``."""

import abc
import argparse
from collections.abc import Iterable
import logging
import os

from nova_serials.cmd import base
from nova_serials.cmd import tables
from nova_serials.health import host_files
from nova_serials.host import mounts

LOG = logging.getLogger(__name__)

_Changes = Iterable[host_files.Change]

_AFTER_A_CHANGE = {
    host_files.RULES: 'Now run "udevadm control --reload" and "udevadm '
    'trigger -s block" on the host, and rebuild its initramfs',
    host_files.WATCH_UNIT: 'Now run "systemctl daemon-reload" on the host',
}


class _Command(base.Lister):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            '--root',
            metavar='DIR',
            default='/',
            help="where the host's files are, if not in /",
        )
        parser.add_argument(
            '--force',
            action='store_true',
            help='include the files that were edited; each is first renamed, '
            f'with {host_files.BACKUP} at its end',
        )

    @abc.abstractmethod
    def change(self, root: str, force: bool) -> _Changes: ...

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        rows = []
        try:
            for change in self.change(args.root, args.force):
                rows.append(change)
        except host_files.CannotInstall as error:
            if not rows:
                raise
            LOG.error('%s', error)
            self.exit_code = 1
        if mounts.is_in_container(os.path.join(args.root, 'etc')):
            LOG.warning(
                "These are a container's files, which the host does not see. "
                "Mount the host's / here, and give that with --root"
            )
        for path, result, backup in rows:
            if backup:
                base.tell(args, f'Kept your version as {backup}')
            if result == 'kept':
                LOG.warning('%s was edited, so it stays; see --force', path)
            elif result != 'unchanged':
                for name, advice in _AFTER_A_CHANGE.items():
                    if path.endswith(name):
                        LOG.warning('%s', advice)
        return host_files.Change._fields, rows


class Install(_Command):
    """Put the udev rule, the watcher's unit, alert rules and samples in place.

    Run it again after each upgrade. It leaves alone a file that you have
    edited, and starts nothing. The result is "installed", "updated",
    "unchanged" or "kept". Needs root.
    """

    views = (tables.View('file result'),)

    def change(self, root: str, force: bool) -> _Changes:
        return host_files.install(root, force)


class Uninstall(_Command):
    """Remove the files of "host install", except those that you have edited.

    Drives, volumes and the host's records stay as they are. Needs root.
    """

    views = (tables.View('file result', empty='Found no file to remove'),)

    def change(self, root: str, force: bool) -> _Changes:
        return host_files.uninstall(root, force)
