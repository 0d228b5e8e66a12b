"""An sshd on a node. One throw-away key is the hosts' and the user's."""

import os

from tests.rigs.cloud import kolla
from tests.rigs.cloud import node
from tests.rigs.kernel import kernel_package

_SSH_CONFIG = """\
IdentityFile /etc/ssh/key
GlobalKnownHostsFile /etc/ssh/known_hosts
"""
_SSHD_CONFIG = """\
HostKey /etc/ssh/key
AuthorizedKeysFile /etc/ssh/key.pub
PasswordAuthentication no
StrictModes no
SetEnv {variables}
Subsystem sftp internal-sftp
"""
# With a home of its own, root's real keys and shell profile stay out of it.
_PASSWD = f"""\
root:*:0:0::/var/lib/nova:/bin/sh
nova:*:{kolla.UID}:{kolla.UID}::/var/lib/nova:/bin/sh
sshd:*:100:65534::/run/sshd:/bin/false
"""


def create_key(key):
    kernel_package.run('ssh-keygen', '-q', '-t', 'ecdsa', '-N', '', '-f', key)


def start(machine, key, path=node.PATH, prefix=()):
    """Admit root and nova with the key, and look for commands in ``path``."""
    public = key.with_suffix('.pub').read_text()
    machine.write('/etc/ssh/key', key.read_text(), mode=0o600)
    os.chown(machine.path('/etc/ssh/key'), kolla.UID, -1)
    machine.write('/etc/ssh/key.pub', public)
    machine.write('/etc/ssh/known_hosts', f'* {public}')
    machine.write('/etc/ssh/ssh_config', _SSH_CONFIG)
    variables = {'PATH': path} | machine.variables
    words = ' '.join(f'"{key}={value}"' for key, value in variables.items())
    machine.write('/etc/ssh/sshd_config', _SSHD_CONFIG.format(variables=words))
    machine.write('/etc/passwd', _PASSWD)
    machine.path('/run/sshd').mkdir(exist_ok=True)
    machine.start('sshd', *prefix, kernel_package.which('sshd'), '-D', '-e')
    machine.wait_for_port('sshd', 22)
