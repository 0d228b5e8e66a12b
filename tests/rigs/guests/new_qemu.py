"""QEMU 10 and libvirt 11.3 from Debian 12's backports, unpacked into a cache.

They are never installed, and apt keeps its state for this in a directory of
its own, so the machine's packages and sources stay as they are.
"""

import os
import pathlib
import shlex
import shutil

from tests.rigs.kernel import kernel_package

_PROGRAM = 'qemu-system-x86_64'
_QEMU = (
    *('qemu-system-x86', 'qemu-system-common', 'qemu-system-data'),
    'qemu-block-extra',
)
_LIBVIRT = (
    *('libvirt0', 'libvirt-daemon', 'libvirt-daemon-log'),
    *('libvirt-daemon-driver-qemu', 'libvirt-daemon-driver-secret'),
)
_LIBRARIES = 'usr/lib/x86_64-linux-gnu'
_KEYRING = '/usr/share/keyrings/debian-archive-keyring.gpg'
# The machine's hooks would refresh or clean the machine's own caches.
_APT_CONF = """
#clear APT::Update;
Dir::Etc::SourceList "{state}/sources.list";
Dir::Etc::SourceParts "{state}/none";
Dir::State::Lists "{state}/lists";
Dir::Cache "{state}/cache";
Debug::NoLocking "true";
"""


class Emulator:
    """A directory for libvirtd's PATH, whose QEMU can be upgraded in place."""

    def __init__(self, directory):
        self.directory = pathlib.Path(directory)
        self.directory.mkdir()

    def use_the_machines(self):
        self._install([kernel_package.which(_PROGRAM)])

    def use_qemu_10(self):
        root = kernel_package.cached('qemu-10', lambda r: _unpack(r, _QEMU))
        modules = self.directory / 'modules'
        shutil.copytree(
            root / _LIBRARIES / 'qemu', modules, dirs_exist_ok=True
        )
        # For a module that it lacks, QEMU tries the machine's and crashes.
        # An empty file in its place only fails to load.
        for module in pathlib.Path('/', _LIBRARIES).glob('qemu/*.so'):
            (modules / module.name).touch()
        self._install(
            [
                'env',
                f'LD_LIBRARY_PATH={root / _LIBRARIES}',
                f'QEMU_MODULE_DIR={modules}',
                root / 'usr/bin' / _PROGRAM,
                *('-L', root / 'usr/share/qemu'),
                *('-L', root / 'usr/share/seabios'),
            ]
        )

    def _install(self, command):
        draft = self.directory / 'draft'
        draft.write_text(
            f'#!/bin/sh\nexec {shlex.join(map(os.fspath, command))} "$@"\n'
        )
        draft.chmod(0o755)
        draft.replace(self.directory / _PROGRAM)


def libvirt_11():
    """Return the root of its files, for ``libvirtd.Libvirtd(unpacked=)``."""
    return kernel_package.cached('libvirt-11', lambda r: _unpack(r, _LIBVIRT))


def _mirror():
    mirrors = kernel_package.run(
        *('apt-get', 'indextargets', '--no-release-info'),
        *('--format', '$(REPO_URI)', 'Release: bookworm'),
    ).split()
    if not mirrors:
        raise kernel_package.RigError(
            "QEMU 10 and libvirt 11.3 come from Debian 12's backports, and "
            'apt has no source for bookworm: this suite needs Debian 12'
        )
    return mirrors[0]


def _unpack(root, packages):
    state = root.parent / 'apt'
    for name in 'none', 'lists/partial', 'cache/archives/partial':
        (state / name).mkdir(parents=True)
    source = f'deb [signed-by={_KEYRING}] {_mirror()}'
    (state / 'sources.list').write_text(
        f'{source} bookworm main\n{source} bookworm-backports main\n'
    )
    (state / 'apt.conf').write_text(_APT_CONF.format(state=state))
    apt = ('apt-get', '--config-file', state / 'apt.conf')
    kernel_package.run(*apt, 'update', '--error-on=any')
    # This also brings the libraries and the firmware that the machine lacks.
    kernel_package.run(
        *(*apt, 'install', '--download-only', '--reinstall', '--yes'),
        *('--no-install-recommends', '--target-release=bookworm-backports'),
        *packages,
    )
    for package in state.glob('cache/archives/*.deb'):
        kernel_package.run('dpkg-deb', '--extract', package, root)
