"""Debian's cloud-init, for the kernel rig's guest.

It is unpacked into a cache and never installed, so that it never runs on this
machine's own boot or files.
"""

import json
import subprocess

from tests.rigs.kernel import kernel_package

LOG = '/var/log/cloud-init.log'
_PYTHON = '/usr/bin/python3'
_LIBRARIES = 'usr/lib/python3/dist-packages'
# One stage runs the modules that bear on disks, in Debian's order, because
# each start of cloud-init is slow under emulation. It reads no other source.
_CONFIG = {
    'datasource_list': ['ConfigDrive'],
    'datasource': {'ConfigDrive': {'dsmode': 'local'}},
    'network': {'config': 'disabled'},
    'cloud_init_modules': ['write-files', 'mounts', 'runcmd', 'scripts-user'],
    'system_info': {'distro': 'debian'},
}
# It calls only the code that joins the parts, which touches no file.
_MERGE = """
import json, sys
from cloudinit import helpers
from cloudinit.handlers import cloud_config

handler = cloud_config.CloudConfigPartHandler(helpers.Paths({}))
handler.cloud_buf = {}
for part in sys.argv[1:]:
    handler.handle_part(None, 'text/cloud-config', 'part', part, None, {})
print(json.dumps(handler.cloud_buf))
"""


def merged(*parts):
    """Return what cloud-init makes of user data in several parts."""
    root = kernel_package.cached('cloud-init', _unpack)
    printed = subprocess.check_output(
        [_PYTHON, '-c', _MERGE, *parts],
        env={'PYTHONPATH': str(root / _LIBRARIES)},
    )
    return json.loads(printed)


def run(machine):
    """Apply the user data of the guest's config drive. Return the output."""
    root = kernel_package.cached('cloud-init', _unpack)
    machine.run(
        'mkdir -p /etc/cloud/cloud.cfg.d; cat > /etc/cloud/cloud.cfg\n'
        f'cp {root}/etc/cloud/cloud.cfg.d/05_logging.cfg /etc/cloud/*.d',
        input=json.dumps(_CONFIG),
    )
    process = machine.run(
        [_PYTHON, root / 'usr/bin/cloud-init', 'init', '--local'],
        env={'PYTHONPATH': str(root / _LIBRARIES)},
        timeout=600,
    )
    return process.stdout + process.stderr


def _unpack(root):
    archives = root.with_name('archives')
    (archives / 'partial').mkdir(parents=True)
    # This also brings the libraries that the machine lacks.
    kernel_package.run(
        *('apt-get', 'install', '--download-only', '--reinstall', '--yes'),
        *('--no-install-recommends', '-o', f'Dir::Cache::Archives={archives}'),
        *('-o', 'Debug::NoLocking=true', 'cloud-init'),
    )
    for package in archives.glob('*.deb'):
        kernel_package.run('dpkg-deb', '--extract', package, root)
    kernel_package.run(_PYTHON, '-m', 'compileall', '-q', root / _LIBRARIES)
