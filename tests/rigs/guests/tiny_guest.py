"""A guest that boots in seconds and reports its disks on the console.

It runs real udev, so the by-id links are those that a full distribution
would make. It also leaves a random marker on each disk, by which a later
boot shows whether the data is the same. The marker suits blank disks, ext4,
FAT32 and swap; it would damage XFS.
"""

import dataclasses
import functools
import hashlib
import json
import pathlib
import re
import time

from tests.rigs.kernel import kernel_package

_INIT = pathlib.Path(__file__).with_name('tiny_guest_init.sh')
# Host adapters come before sd_mod and sr_mod, whose loading then waits for
# the disks to be probed.
_MODULES = (
    *('virtio_pci', 'virtio_blk', 'virtio_scsi', 'ata_piix', 'ahci'),
    *('uhci_hcd', 'xhci_pci', 'usb_storage', 'sd_mod', 'sr_mod'),
    *('isofs', 'vfat', 'nls_cp437', 'nls_ascii', 'nls_iso8859-1'),
    *('button', 'evdev', 'virtio_console'),
)
_PROGRAMS = (
    'udevadm',
    '/lib/systemd/systemd-udevd',
    '/lib/udev/ata_id',
    '/lib/udev/scsi_id',
)
_RULES = '/lib/udev/rules.d/60-persistent-storage.rules'
# Without cdrom_id, udev does not look for the config drive's label.
_CONFIG_DRIVE_RULE = 'KERNEL=="sr*", ENV{ID_CDROM_MEDIA_TRACK_COUNT_DATA}="1"'
KERNEL_ARGUMENTS = (
    'console=ttyS0 quiet no_timer_check mitigations=off cryptomgr.notests '
    'scsi_mod.scan=sync usb_storage.delay_use=0'
)
_SYSLINUX_CFG = f"""\
DEFAULT guest
LABEL guest
  LINUX vmlinuz
  INITRD initrd
  APPEND {KERNEL_ARGUMENTS}
"""
_IMAGE_KIB = 40 * 1024
_REPORT = re.compile(
    r'TINY-GUEST-BEGIN (\S+)\s(.*?)TINY-GUEST-END \1', re.DOTALL
)

#: Enough for the kernel of either distribution.
MEMORY_MB = 256


@dataclasses.dataclass(frozen=True)
class Disk:
    #: The kernel's name, such as ``vda``.
    name: str
    #: In bytes.
    size: int
    #: As sysfs gives it, so cut short on some buses; None if there is none.
    serial: str | None
    #: Names in ``/dev/disk/by-id``.
    links: tuple[str, ...]
    #: None on a read-only disk that had no marker.
    marker: str | None
    #: True if this boot wrote the marker, false if it found it.
    marker_is_new: bool


@dataclasses.dataclass(frozen=True)
class Report:
    boot_id: str
    #: Every disk but the config drive.
    disks: tuple[Disk, ...]
    #: The config drive's ``meta_data.json``; None without a config drive.
    metadata: dict | None

    def disk_with_serial(self, serial):
        """Return the disk that shows this serial, whole or cut, or None."""
        shown = (serial, serial[:20])
        return next((d for d in self.disks if d.serial in shown), None)


@functools.cache
def image():
    """Return the path of the raw, bootable image. Do not write to it."""
    kernel = kernel_package.fetch()
    recipe = hashlib.sha256(kernel.version.encode())
    for source in (__file__, kernel_package.__file__, _INIT):
        recipe.update(pathlib.Path(source).read_bytes())
    return kernel_package.cached(
        f'tiny-guest-{recipe.hexdigest()[:12]}.img',
        functools.partial(_build, kernel),
    )


def _build(kernel, output):
    scratch = output.parent
    rule = scratch / '59-config-drive.rules'
    rule.write_text(_CONFIG_DRIVE_RULE + '\n')
    kernel_package.build_initramfs(
        kernel,
        scratch / 'initramfs',
        _INIT.read_text(),
        modules=_MODULES,
        programs=_PROGRAMS,
        files={_RULES: _RULES, f'/lib/udev/rules.d/{rule.name}': rule},
    )
    run = functools.partial(kernel_package.run, cwd=scratch)
    # The BIOS reads IDE and USB disks more slowly than zstd unpacks.
    run('zstd', '-9', 'initramfs', '-o', 'initrd')
    (scratch / 'syslinux.cfg').write_text(_SYSLINUX_CFG)
    # The reserved sectors keep the marker out of the allocation table.
    run('mkfs.vfat', '-C', '-R', 8, output, _IMAGE_KIB)
    run('mcopy', '-i', output, kernel.image, '::vmlinuz')
    run('mcopy', '-i', output, 'initrd', 'syslinux.cfg', '::')
    run('syslinux', '--install', output)


def parse(console):
    """Return the complete reports in a console log, oldest first."""
    return [_parse_report(*found) for found in _REPORT.findall(console)]


def _parse_report(boot_id, body):
    disks = []
    metadata = None
    for line in body.splitlines():
        kind, _, rest = line.partition(' ')
        if kind == 'disk':
            disks.append(_parse_disk(rest))
        elif kind == 'metadata':
            metadata = json.loads(rest)
    return Report(boot_id, tuple(disks), metadata)


def _parse_disk(text):
    fields = dict(field.split('=', 1) for field in text.split())
    return Disk(
        name=fields['name'],
        size=int(fields['size']),
        serial=fields['serial'] or None,
        links=tuple(filter(None, fields['links'].split(','))),
        marker=fields['marker'] or None,
        marker_is_new=fields['state'] == 'new',
    )


def wait_for_report(read_console, seen=(), timeout=300):
    """Poll ``read_console()`` for a report whose boot id is not in ``seen``.

    Pass every earlier boot id of the server, not only the last: a move can
    bring an old console log back.
    """
    deadline = time.monotonic() + timeout
    while True:
        console = read_console()
        fresh = [r for r in parse(console) if r.boot_id not in seen]
        if fresh:
            return fresh[-1]
        if time.monotonic() > deadline:
            raise kernel_package.RigError(
                f'the guest made no new report in {timeout} s; its console '
                f'ends with {console[-2000:]!r}'
            )
        time.sleep(1)
