"""Run an OpenStack cloud with two compute hosts, to try things in."""

import argparse
import configparser
import os
import pathlib
import shlex
import shutil
import signal
import sys

from tests.rigs.cloud import deployment
from tests.rigs.cloud import node
from tests.rigs.kernel import kernel_package

_DEFAULT_DIRECTORY = '/var/tmp/nova-serials-cloud'
_USAGE = """\
The cloud is up. As root:

  . {openrc}
  openstack server create --image tiny --flavor small --no-network --wait one
  openstack console log show one      # the guest lists its disks' serials
  openstack server migrate --live-migration --wait one
  id=$(openstack server show one -f value -c id)
  {tool} run control nova-serials disk list $id
  {tool} down

Logs are in {directory}/*/log."""
_CEPH_USAGE = """
Both hosts have the group "ceph", and the flavor "shared" has its disks there.

  {tool} run host1 nova-serials group list
  {tool} run control ceph osd pool ls detail"""
_BACKUPS_USAGE = """
Backups go to {directory}/backups. Both hosts have the group "files".
The flavor "backed-up" has its disks there, and a backup every 10 minutes.

  {tool} run host1 nova-serials backup create SERVER
  {tool} run control nova-serials backup list --all-hosts"""


def up(cloud, arguments):
    if any(machine.is_up for machine in cloud.nodes.values()):
        raise node.CloudError(
            f'a cloud runs in {cloud.directory}; take it down, or give '
            'another --directory'
        )
    deployment.check_machine()
    extra = _read_settings(arguments.settings)
    _remove(cloud)
    print('Starting; this takes a minute or two.', file=sys.stderr)
    cloud.up(
        dict.fromkeys(cloud.nodes, extra),
        detached=True,
        with_ceph=arguments.ceph,
        with_backups=arguments.backups,
    )
    tool = ['tools/cloud']
    if str(cloud.directory) != _DEFAULT_DIRECTORY:
        tool += ['--directory', str(cloud.directory)]
    usage = [_USAGE, *[_CEPH_USAGE] * arguments.ceph]
    usage += [_BACKUPS_USAGE] * arguments.backups
    print(
        '\n'.join(usage).format(
            openrc=shlex.quote(str(cloud.directory / 'openrc')),
            tool=shlex.join(tool),
            directory=cloud.directory,
        )
    )


def down(cloud, arguments):
    cloud.down()
    _remove(cloud)


def run(cloud, arguments):
    command = cloud.nodes[arguments.node].command(*arguments.argv or ['bash'])
    os.execvp(command[0], command)


def _read_settings(path):
    parser = configparser.RawConfigParser(default_section='')
    if path:
        try:
            parser.read_string(path.read_text(), str(path))
        except (configparser.Error, UnicodeError) as error:
            reason = str(error).splitlines()[0]
            raise node.CloudError(
                f'{path} is not in the form of nova.conf: {reason}'
            ) from None
    return {name: dict(parser[name]) for name in parser.sections()}


def _remove(cloud):
    if cloud.exists:
        shutil.rmtree(cloud.directory)
    elif cloud.directory.exists():
        raise node.CloudError(
            f'{cloud.directory} is not a cloud; give a --directory that does '
            'not exist yet'
        )


def _parser():
    parser = argparse.ArgumentParser(prog='tools/cloud', description=__doc__)
    parser.add_argument(
        '--directory',
        default=_DEFAULT_DIRECTORY,
        help='where the cloud keeps everything (default: %(default)s)',
    )
    commands = parser.add_subparsers(dest='command', required=True)

    def add(function, summary):
        command = commands.add_parser(function.__name__, help=summary)
        command.set_defaults(function=function)
        return command

    command = add(up, 'start the cloud, and say how to use it')
    command.add_argument(
        '--settings', type=pathlib.Path, help='a file to add to each nova.conf'
    )
    command.add_argument(
        '--ceph', action='store_true', help='add a Ceph, and a group on it'
    )
    command.add_argument(
        '--backups',
        action='store_true',
        help='add a place for backups, and a group in a directory',
    )
    add(down, 'stop the cloud and delete it')
    command = add(run, 'run a command, or a shell, on a node')
    command.add_argument('node', choices=node.ADDRESSES)
    command.add_argument('argv', nargs=argparse.REMAINDER, metavar='command')
    return parser


def main():
    arguments = _parser().parse_args()
    # However a start is interrupted, it takes the half-made cloud down.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        arguments.function(deployment.Cloud(arguments.directory), arguments)
    except (kernel_package.RigError, OSError) as error:
        sys.exit(f'tools/cloud: {error}')
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == '__main__':
    main()
