"""Ceph's Python modules, which only the distribution has."""

import contextlib
import importlib
import importlib.machinery
import pathlib
import sys
import sysconfig

from tests.rigs.kernel import kernel_package

_DISTRIBUTION = pathlib.Path('/usr/lib/python3/dist-packages')
_NAMES = ('rados', 'rbd')


def install():
    """Link them into this virtual environment, for all of its processes."""
    if sys.prefix == sys.base_prefix:
        raise kernel_package.RigError('Ceph needs a virtual environment')
    suffix = importlib.machinery.EXTENSION_SUFFIXES[0]
    for name in _NAMES:
        source = _DISTRIBUTION / f'{name}{suffix}'
        if not source.exists():
            raise kernel_package.RigError(
                f'{source} is missing: install python3-{name}, and use the '
                "distribution's Python"
            )
        link = pathlib.Path(sysconfig.get_path('platlib'), source.name)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(source)
    importlib.invalidate_caches()
    # Nova looks for them only once.
    if nova := sys.modules.get('nova.storage.rbd_utils'):
        for name in _NAMES:
            setattr(nova, name, importlib.import_module(name))
