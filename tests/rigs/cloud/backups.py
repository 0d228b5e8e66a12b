"""The cloud's place for backups: a directory that outlives every node."""

import os
import secrets

from nova_serials.flavors import flavor_specs
from tests.rigs.guests import tiny_guest

GROUP = {'name': 'files', 'policy': 'HOST', 're': ['/var/lib/files']}
PASSWORD_FILE = '/etc/nova/backup-password'


def place(cloud):
    return cloud.directory / 'backups'


def configure(cloud, seconds=30):
    """Give the nodes what the manual says, for the services that start later.

    :param seconds: between two looks of a host for the backups that are due.
    """
    # That is nova-compute's user.
    owner = cloud.hosts['host1'].instances.stat()
    place(cloud).mkdir(0o700, exist_ok=True)
    os.chown(place(cloud), owner.st_uid, owner.st_gid)
    known = cloud.control.path(PASSWORD_FILE)
    password = known.read_text() if known.exists() else secrets.token_hex(16)
    options = {'repository': place(cloud), 'password_file': PASSWORD_FILE}
    for machine in cloud.nodes.values():
        machine.write(PASSWORD_FILE, password, 0o400)
        os.chown(machine.path(PASSWORD_FILE), owner.st_uid, owner.st_gid)
        machine.configure({'backups': options})
    looks = {'update_resources_interval': seconds, 'periodic_fuzzy_delay': 0}
    for host in cloud.hosts.values():
        host.configure({'DEFAULT': looks})


def times(machine, server_id):
    """Return the time of each backup of a server, as ``backup list`` does."""
    argv = ('backup', 'list', server_id, '-f', 'value', '-c', 'time')
    return machine.run('nova-serials', *argv).stdout.split()


def specs(interval, *sizes):
    """Return the extra specs of a flavor that is backed up from the group."""
    asked = {
        flavor_specs.PREFIX + role: GROUP['name']
        for role in (flavor_specs.ROOT, flavor_specs.EPHEMERAL)
    }
    asked[flavor_specs.BACKUP] = interval
    return flavor_specs.parse(asked, *sizes).specs()


def create_flavor(client):
    sizes = (1, 1, 0)
    client.create_flavor(
        'backed-up', tiny_guest.MEMORY_MB, *sizes, specs=specs('10m', *sizes)
    )
