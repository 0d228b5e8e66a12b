"""A host whose drives are loop devices, and which sees no other disk."""

import contextlib
import errno
import io
import itertools
import json
import logging
import os
import pathlib
import shutil
import subprocess
import uuid

from nova_serials.cmd import main
from nova_serials.groups import spec
from nova_serials.groups.policies.lvm import lvmtags
from nova_serials.groups.policies.raw import marks
from nova_serials.groups.policies.raw import rawdrive
from nova_serials.groups.pools.extent import placement
from nova_serials.groups.pools.extent import pool
from nova_serials.groups.reading import survey
from nova_serials.host import retry
from nova_serials.host import sysfs
from nova_serials.host.devices import gpt
from nova_serials.host.devices import lvm
from tests.rigs.ceph import settings
from tests.rigs.drives import dead_drives
from tests.rigs.drives import library
from tests.rigs.drives import slow_drives

MIB = 1 << 20
_TOOLS = ('losetup', 'sfdisk', 'partx', 'wipefs', 'lvm')


def run(*argv, stdin=None):
    result = subprocess.run(
        list(map(str, argv)), input=stdin, capture_output=True, text=True
    )
    assert result.returncode == 0, f'{argv}: {result.stderr}'
    return result.stdout


def read(device, offset=0, size=-1):
    with open(device, 'rb') as file:
        file.seek(offset)
        return file.read(size)


def write(device, data, offset=0):
    with open(device, 'r+b') as file:
        file.seek(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class Host:
    """Use it in a ``with`` block, which detaches every disk at its end."""

    def __init__(self, directory):
        missing = [tool for tool in _TOOLS if not shutil.which(tool)]
        assert not missing, f'These tests need {", ".join(missing)}'
        assert os.geteuid() == 0, 'Loop devices need root'
        self.directory = pathlib.Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.groups_file = self.directory / 'disk-groups.json'
        self.config_file = self.directory / 'disk-groups.conf'
        self.images = {}
        #: The ``SlowFile`` of each disk that has one.
        self.slow = {}
        self._mortal = {}
        self._stack = contextlib.ExitStack()
        self._unplugged = {}
        self._sector_sizes = {}
        self._numbers = itertools.count()
        self._more_config = ''
        self._nova = {}
        self._shared_groups = []
        self.write_groups()
        self._write_config()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        with self._stack as stack:
            for image in self._sector_sizes.keys() - self._mortal.keys():
                stack.callback(image.unlink)
            for slow in self.slow.values():
                stack.callback(slow.close)
            for disk in list(self.images):
                stack.callback(self.unplug, disk)
            for slow in self.slow.values():
                stack.callback(slow.throttle, 0)

    @property
    def options(self):
        """The ``[disk_groups]`` section for the disks that are attached."""
        return {
            'groups_file': str(self.groups_file),
            # An empty list would mean every disk of this machine.
            'devices': list(self.images) or ['none'],
            'lock_path': str(self.directory / 'locks'),
        }

    @property
    def door(self):
        """A new ``Volumes``, for the disks that are attached now."""
        return library.open_volumes(nova=self._nova, **self.options)

    @property
    def groups(self):
        return self.door.groups

    def _write_config(self):
        options = self.options
        options['devices'] = ','.join(options['devices'])
        lines = (f'{key} = {value}\n' for key, value in options.items())
        self.config_file.write_text(
            # A listing asks libvirt for names, and must not ask the machine's.
            '[libvirt]\nconnection_uri = '
            f'qemu+unix:///system?socket={self.directory}/none\n'
            f'[replicas]\nstate_path = {self.directory}/state\n'
            f'{settings.render(self._nova)}'
            f'[disk_groups]\n{"".join(lines)}{self._more_config}'
        )

    def configure(self, sections):
        """Add to the configuration of the commands."""
        self._more_config += sections
        self._write_config()

    def write_groups(self, **groups):
        """Write the groups file from ``name=(policy, patterns)``."""
        selector = [
            {'name': name, 'policy': policy, 're': list(patterns)}
            for name, (policy, patterns) in groups.items()
        ]
        self.write_selector(selector)

    def write_selector(self, selector, **more):
        """The groups of ``use_ceph`` stay."""
        selector = [*selector, *self._shared_groups]
        self.groups_file.write_text(
            json.dumps({'diskSelector': selector, **more})
        )

    def use_ceph(self, cluster, *groups, name='host1'):
        """Have these shared groups beside the others, as the host ``name``."""
        self._nova = {'DEFAULT': {'host': name}, 'libvirt': cluster.options}
        self._write_config()
        self._shared_groups = groups
        content = json.loads(self.groups_file.read_text())
        selector = content.pop('diskSelector')
        local = [each for each in selector if each['policy'] != 'RBD']
        self.write_selector(local, **content)

    def make_group(self, name, policy, *sizes, **options):
        """Make the host's only group of new disks, and return those."""
        disks = [self.add_disk(size, **options) for size in sizes]
        self.write_groups(**{name: (policy, disks)})
        assert not self.groups.apply().failures
        return disks

    def add_disk(self, mib=64, sector_size=512, fill=None, slow=False):
        """Attach a new disk, of zeros or else of the byte ``fill``.

        A ``slow`` one can be throttled, or made to hang.
        """
        image = self.directory / f'disk{next(self._numbers)}.img'
        with image.open('wb') as file:
            file.truncate(mib * MIB)
            for _ in range(mib if fill else 0):
                file.write(fill * MIB)
        self._sector_sizes[image] = sector_size
        if not slow:
            return self._attach(image)
        self.slow[image] = file = slow_drives.SlowFile(image)
        disk = self._attach(image, file.path)
        self.slow[disk] = self.slow.pop(image)
        return disk

    def add_mortal_disk(self, mib=64):
        """Attach a disk that ``kill`` can make fail, while it stays there."""
        name = f'disk{next(self._numbers)}'
        mortal = self._stack.enter_context(
            dead_drives.MortalFile(self.directory / name, mib)
        )
        self._sector_sizes[mortal.path] = 512
        self._mortal[mortal.path] = mortal
        return self._attach(mortal.path)

    def kill(self, disk):
        """Let every request fail, until the disk is unplugged."""
        self._mortal[self.images[disk]].fail()

    def _attach(self, image, through=None):
        # With --partscan the kernel drops the partitions on detaching.
        disk = run(
            'losetup',
            '--find',
            '--show',
            '--partscan',
            f'--sector-size={self._sector_sizes[image]}',
            *['--direct-io=on'] * (image in self._mortal),
            through or image,
        ).strip()
        self.images[disk] = image
        self._write_config()
        return disk

    @contextlib.contextmanager
    def hung(self, disk):
        """Let a slow disk answer no request until the block ends."""
        # Or the page cache would answer. But QEMU 7.2's FUSE export mixes up
        # the writes that direct I/O sends together, so it cannot stay on.
        run('losetup', '--direct-io=on', disk)
        with self.slow[disk].stopped():
            yield
        run('losetup', '--direct-io=off', disk)

    def unplug(self, disk):
        self._unplugged[disk] = self.images.pop(disk)
        self._write_config()
        try:
            # partx cannot read a dead disk.
            if self._unplugged[disk] not in self._mortal:
                _stop_stack(os.path.basename(disk))
        finally:
            run('losetup', '--detach', disk)

    def replug(self, disk):
        """Attach an unplugged disk, and return its new path."""
        image = self._unplugged.pop(disk)
        if image in self._mortal:
            self._mortal[image].recover()
        return self._attach(image)

    def reinstall(self):
        """Lose the host's records."""
        shutil.rmtree(self.directory / 'state')

    def reboot(self):
        """Take away every volume's device, as a reboot may."""
        for disk in self.images:
            _stop_stack(os.path.basename(disk))

    def cli(self, *argv):
        """Run ``nova-serials`` here; return its status and both outputs."""
        out, err = io.StringIO(), io.StringIO()
        root = logging.getLogger()
        handlers, level = root.handlers[:], root.level
        try:
            with (
                contextlib.redirect_stdout(out),
                contextlib.redirect_stderr(err),
            ):
                code = main.main(
                    [*map(str, argv), f'--config-file={self.config_file}']
                )
        finally:
            root.handlers[:] = handlers
            root.setLevel(level)
        return code, out.getvalue(), err.getvalue()

    def rows(self, *argv, columns):
        """Return some columns of a listing."""
        code, out, err = self.cli(*argv, '-f', 'json')
        assert code == 0, err
        return [
            tuple(map(row.get, columns.split())) for row in json.loads(out)
        ]

    def states(self):
        return [(v.name, v.state) for v in self.door.overview().volumes]

    def service(self):
        """Return a ``Volumes`` that sees the disks which are plugged later."""
        door = self.door
        door.groups.settings = lambda strict=False: self.groups.settings()
        return door

    def add_volume(self, name, group, mib):
        """Make a volume unzeroed, which LVM can without device-mapper."""
        drives = survey.Survey(self.groups.settings())
        with drives.locked():
            found = drives.group(group)
            order = spec.Order(spec.VolumeSpec(name, group, mib * MIB))
            pool.ExtentPool(drives, found).add(
                *placement.place(found, [order])
            )

    def call_clean(self, group):
        """Tag an LVM group's free space as zeros, as an erase would."""
        drives = self.door.overview().group(group).drives
        (vg,) = lvm.report([drive.disk for drive in drives])
        free = [part for drive in drives for part in drive.free]
        tags = lvmtags.clean_tags(free, vg.seqno + 1)
        options = [f'--addtag={tag}' for tag in tags]
        lvm.run('vgchange', vg.devices, *options, vg.name)


def holds(disk, text):
    """Tell whether a text is anywhere on a disk, whatever the cache says."""
    with open(disk, 'rb') as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return any(text in mib for mib in iter(lambda: file.read(MIB), b''))


def find(path, texts):
    """Return the texts that are in a file, without reading its holes."""
    found = set()
    with open(path, 'rb', buffering=0) as file:
        while True:
            try:
                file.seek(file.tell(), os.SEEK_DATA)
            except OSError as error:
                assert error.errno == errno.ENXIO
                return found
            data = file.read(4 * MIB)
            found.update(text for text in texts if text in data)


def populate(disk, count, new_name=None):
    """Give an empty RAW drive so many volumes of 1 MiB, in one write."""
    (found,) = sysfs.disks(lambda aliases: disk in aliases)
    drive = rawdrive.read(found)
    kind = rawdrive.TYPES['ready']
    entries = [
        gpt.Entry(number, kind, str(uuid.uuid4()), number * MIB, MIB, 'v')
        for number in range(1, count + 1)
    ]
    with drive.opened() as descriptor:
        for entry in entries:
            marks.write(
                descriptor,
                marks.volume(entry.number),
                entry.uuid,
                name=new_name()
                if new_name
                else f'{found.name}.{entry.number}',
                exclusive=False,
            )
        drive.write_table(descriptor, entries)
    run('partx', '--update', disk)


def _stop_stack(name):
    """Stop what is built on a device, and remove its partitions."""
    base = f'/sys/class/block/{name}'
    partitions = [n for n in sysfs.entries(base) if n.startswith(name)]
    for partition in partitions:
        _stop_stack(partition)
    for holder in sysfs.entries(base, 'holders'):
        _stop_stack(holder)
        if holder.startswith('md'):
            run('mdadm', '--stop', f'/dev/{holder}')
        else:
            mapped = sysfs.read(sysfs.BLOCK, holder, 'dm/name')
            run('dmsetup', 'remove', '--retry', mapped)
    if partitions:
        # The eraser of a service that is stopping may take one more step.
        retry.call(
            lambda: run('partx', '--delete', f'/dev/{name}'), attempts=40
        )
