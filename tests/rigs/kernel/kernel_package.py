"""The distribution's generic kernel, and initramfs images for it.

The kernel is unpacked into a cache and never installed, because installing
it would change how the machine boots. The cloud flavour will not do: it
lacks AHCI and USB.
"""

import dataclasses
import fcntl
import os
import pathlib
import re
import shutil
import subprocess
import tempfile

# Debian's, then Ubuntu's.
_METAPACKAGES = ('linux-image-amd64', 'linux-image-generic')
# Debian 12 has a newer kernel beside its own.
_NEWER_METAPACKAGES = ('linux-image-6.12-amd64', *_METAPACKAGES)
_KERNEL_PART = re.compile(
    r'^\s*Depends: (linux-(?:image|binary|modules|modules-extra)-\d\S+)$',
    re.MULTILINE,
)
_DECOMPRESSORS = {'.gz': 'gzip', '.xz': 'xz', '.zst': 'zstd'}


class RigError(Exception):
    """A rig cannot run; the message says what it lacks."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    version: str
    image: pathlib.Path
    #: Holds ``lib/modules``; this is what ``modprobe -d`` takes.
    root: pathlib.Path

    @property
    def modules(self):
        return self.root / 'lib/modules' / self.version


def which(program):
    """Find a program, in the sbin directories too."""
    search = os.pathsep.join([*os.get_exec_path(), '/usr/sbin', '/sbin'])
    found = shutil.which(program, path=search)
    if not found:
        raise RigError(
            f'{program} is missing: install the packages in bindep.txt, '
            f'as tools/test does'
        )
    return found


def run(program, *args, **kwargs):
    """Run a program to its end and return its standard output."""
    result = subprocess.run(
        [which(program), *map(str, args)],
        capture_output=True,
        text=True,
        env={**os.environ, 'LC_ALL': 'C'},
        **kwargs,
    )
    if result.returncode:
        raise RigError(f'{program} failed: {result.stderr.strip()}')
    return result.stdout


def cached(name, build):
    """Return the cache's entry, calling ``build(path)`` if it is not there.

    Concurrent callers wait for one build, and an interrupted build leaves no
    entry.
    """
    home = os.environ.get('XDG_CACHE_HOME') or pathlib.Path.home() / '.cache'
    cache = pathlib.Path(home, 'nova-serials')
    cache.mkdir(parents=True, exist_ok=True)
    entry = cache / name
    with open(cache / f'{name}.lock', 'w') as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                draft = pathlib.Path(scratch, name)
                build(draft)
                draft.rename(entry)
    return entry


def fetch(newer=False):
    """Return the kernel, downloading it on the first call."""
    if newer:
        root = cached(
            'newer-kernel', lambda r: _unpack(r, _NEWER_METAPACKAGES)
        )
    else:
        root = cached('kernel', _unpack)
    image, version = _find_image(root)
    return Kernel(version, image, root)


def _find_image(root):
    (image,) = root.glob('boot/vmlinuz-*')
    return image, image.name.removeprefix('vmlinuz-')


def _parts_of(package):
    """List the packages with the image and modules that a package needs."""
    if not run('apt-cache', 'policy', package):
        return set()
    parts = set(_KERNEL_PART.findall(run('apt-cache', 'depends', package)))
    return parts.union(*(_parts_of(part) for part in parts))


def _unpack(root, metapackages=_METAPACKAGES):
    packages = next(filter(None, map(_parts_of, metapackages)), None)
    if not packages:
        raise RigError(
            f'apt knows neither {" nor ".join(_METAPACKAGES)}: the rigs need '
            f'Debian or Ubuntu on x86-64, after "apt-get update"'
        )
    try:
        run('apt-get', 'download', *sorted(packages), cwd=root.parent)
    except RigError as error:
        raise RigError(f'{error}; try "apt-get update"') from None
    for package in root.parent.glob('*.deb'):
        run('dpkg-deb', '--extract', package, root)
    if not (root / 'lib').exists():
        (root / 'lib').symlink_to('usr/lib')
    run('depmod', '--basedir', root, _find_image(root)[1])


def build_initramfs(kernel, output, init, modules=(), programs=(), files=None):
    """Write an uncompressed initramfs to ``output``.

    :param init: the text of ``/init``. It starts with ``#!/bin/sh``; every
        busybox applet is in ``/bin``.
    :param modules: names of modules. ``modprobe -a $(cat /etc/modules)``
        loads those that are not built in, with what they depend on.
    :param programs: names or absolute paths of this machine's programs. Each
        keeps its path, and brings its libraries.
    :param files: maps a path in the image to a file of this machine.
    """
    with tempfile.TemporaryDirectory() as scratch:
        tree = pathlib.Path(scratch)
        _add_skeleton(tree)
        for program in programs:
            _add_program(tree, which(program))
        _add_busybox(tree)
        _add_modules(tree, kernel, modules)
        for path, source in (files or {}).items():
            _copy(source, tree, path)
        (tree / 'init').write_text(init)
        (tree / 'init').chmod(0o755)
        run(
            'cpio',
            *('--create', '--format=newc', '--owner=0:0'),
            f'--file={pathlib.Path(output).absolute()}',
            input=run('find', '.', '-mindepth', 1, cwd=tree),
            cwd=tree,
        )


def _copy(source, tree, path):
    target = tree / str(path).lstrip('/')
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
    return target


def _add_skeleton(tree):
    for name in ('dev', 'etc', 'mnt', 'proc', 'run', 'sys', 'tmp'):
        (tree / name).mkdir()
    # A merged /usr makes a program's path right however it was spelled.
    for name in ('bin', 'lib', 'lib64', 'sbin'):
        (tree / 'usr' / name).mkdir(parents=True)
        (tree / name).symlink_to(f'usr/{name}')


def _add_program(tree, path):
    _copy(path, tree, path)
    # ldd fails on a static program, which needs nothing.
    listing = subprocess.run(['ldd', path], capture_output=True, text=True)
    for library in re.findall(r'(/\S+) \(0x', listing.stdout):
        _copy(library, tree, library)


def _add_busybox(tree):
    busybox = which('busybox')
    _add_program(tree, busybox)
    for applet in run('busybox', '--list').split():
        link = tree / 'bin' / applet
        if not link.exists():
            link.symlink_to(busybox)


def _add_modules(tree, kernel, names):
    directory = kernel.modules.relative_to(kernel.root)
    for index in kernel.modules.glob('modules.[bo]*'):
        _copy(index, tree, directory / index.name)
    loadable = []
    for name in names:
        paths = _module_files(kernel, name)
        if paths:
            loadable.append(name)
        for path in paths:
            copy = _copy(path, tree, directory / pathlib.Path(path).name)
            # Not every busybox reads compressed modules.
            if copy.suffix in _DECOMPRESSORS:
                run(_DECOMPRESSORS[copy.suffix], '-d', '-f', copy)
                copy.unlink(missing_ok=True)
    run('depmod', '--basedir', tree, kernel.version)
    (tree / 'etc/modules').write_text(''.join(f'{n}\n' for n in loadable))


def _module_files(kernel, name):
    plan = run(
        'modprobe',
        *('--config', os.devnull, '--dirname', kernel.root),
        *('--set-version', kernel.version, '--show-depends', name),
    )
    return re.findall(r'^insmod (.+\.ko\S*)', plan, re.MULTILINE)
