"""The user data and its tool, under real cloud-init, udev and systemd."""

import json
import pathlib
import subprocess
import sys
import uuid

import pytest

from nova_serials import guest
from nova_serials.cmd.guest import PROGRAM
from tests.rigs.guests import cloud_init
from tests.rigs.kernel import kernel
from tests.rigs.kernel import kernel_package

pytestmark = pytest.mark.host

MiB = 1 << 20
SERVICE = 'http://127.0.0.1:8775'
BUSES = {
    'scratch': 'virtio',
    '..': 'virtio',
    'db': 'scsi',
    'my "données" $(x)': 'scsi',
    'logs': 'sata',
    'blank': 'sata',
    'raw': 'virtio',
}
LINKS = {
    'scratch': 'scratch',
    r'\x2e.': '..',
    'db': 'db',
    r'my\x20\x22données\x22\x20\x24\x28x\x29': 'my "données" $(x)',
    'logs': 'logs',
    'blank': 'blank',
    'raw': 'raw',
}
MOUNTS = {
    'scratch': '/scratch',
    'db': '/srv/db',
    'my "données" $(x)': "/srv/it's 100%n $(é) #",
    'blank': '/srv/blank',
    'raw': '/srv/raw',
    'volume': '/srv/volume',
}
#: What the first boot leaves on the root disk.
INSTALLED = (
    '/etc/fstab /etc/default/nova-serials-guest /etc/udev/rules.d/61-nova* '
    '/etc/systemd/system/nova* /etc/systemd/system/dev-* /usr/local/bin/nova*'
)


def serial(tag):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, tag))


def metadata(tags):
    devices = [{'type': 'nic', 'mac': '02:00:00:00:00:01', 'tags': ['db']}]
    devices += [
        {'type': 'disk', 'serial': serial(tag), 'tags': [tag]} for tag in tags
    ]
    return json.dumps({'uuid': serial('server'), 'devices': devices})


def make_disk(directory, tag, bus):
    """Make a disk that holds its own tag. All but two have ext4 as well."""
    path = directory / serial(tag)
    disk = kernel.Disk.blank(path, 8 * MiB, bus=bus, serial=serial(tag))
    if tag not in ('blank', 'raw'):
        # By this label cloud-init finds the disk that it would put on /mnt.
        label = 'ephemeral0' if tag == 'scratch' else ''
        kernel_package.run('mkfs.ext4', '-q', '-L', label, path)
    if tag != 'blank':
        with path.open('r+b') as image:
            image.seek(5 * MiB if tag == 'raw' else 0)
            image.write(tag.encode() + b'\n')
    return disk


def make_config_drive(directory):
    document = directory / 'tree' / guest.DOCUMENT
    document.parent.mkdir(parents=True)
    document.write_text(metadata(BUSES))
    user_data = subprocess.check_output(
        [
            pathlib.Path(sys.executable).with_name('nova-serials'),
            *('guest', 'user-data'),
            *(f'--metadata={SERVICE}', '--metadata=config-drive'),
            *(f'--mount={tag}:{path}' for tag, path in MOUNTS.items()),
        ]
    )
    document.with_name('user_data').write_bytes(user_data)
    image = directory / 'config.iso'
    kernel_package.run(
        'genisoimage', '-r', '-V', 'config-2', '-o', image, directory / 'tree'
    )
    return kernel.Disk(image, bus='sata')


def write(machine, path, text, mode='0644'):
    machine.run(['install', '-D', '-m', mode, '/dev/fd/0', path], input=text)


def wait(machine, condition):
    machine.run(f'until {condition}; do sleep 1; done', timeout=240)


def assert_links(machine, wanted):
    """Check each link's disk, once udev has announced so many."""
    announced = 'sed -n s,^S:disk/by-tag/,,p /run/udev/data/b*'
    made = f'ls {guest.LINKS}'
    for listing in announced, made:
        wait(machine, f'test $({listing} | wc -l) = {len(wanted)}')
        assert sorted(machine.run(listing).stdout.split()) == sorted(wanted)
    tags = {n: tag for n, tag in wanted.items() if tag not in ('blank', 'raw')}
    heads = machine.run(['head', '-qn1', *tags], cwd=guest.LINKS).stdout
    assert heads.splitlines() == list(tags.values())


def mounted(machine):
    """Return the tag of each mounted disk, by the serial that udev sees."""
    listing = machine.run('lsblk -J -o SERIAL,MOUNTPOINTS').stdout
    tags = {serial(tag)[:20]: tag for tag in [*BUSES, 'volume']}
    return {
        path: tags.get(disk['serial'][:20])
        for disk in json.loads(listing)['blockdevices']
        for path in filter(None, disk['mountpoints'])
    }


def mounts_of(*tags):
    return {MOUNTS[tag]: tag for tag in tags}


def test_user_data_through_a_first_boot_an_attach_and_a_reboot(boot, tmp_path):
    disks = {tag: make_disk(tmp_path, tag, bus) for tag, bus in BUSES.items()}
    raw = disks['raw'].path.read_bytes()
    config_drive = make_config_drive(tmp_path)
    usable = [tag for tag in MOUNTS if tag not in ('raw', 'volume')]
    machine = boot([*disks.values(), config_drive])
    document = f'/run/www/{guest.DOCUMENT}'
    write(machine, document, metadata(BUSES))
    service = machine.start('busybox httpd -f -p 127.0.0.1:8775 -h /run/www')
    machine.start_systemd()
    machine.run('udevadm settle')

    said = cloud_init.run(machine)

    assert mounted(machine) == mounts_of(*usable), said
    assert 'Cannot mount /dev/vdc on /srv/raw' in said
    assert 'No disk has the tag "volume"' in said
    log = machine.run(['cat', cloud_init.LOG]).stdout
    assert 'changed default device ephemeral0 => /dev/vda' in log
    assert 'Invalid cloud-config' not in log
    assert_links(machine, LINKS)
    machine.run('echo kept > /srv/blank/file; sync')

    # As in Nova, the disk comes first and its metadata after.
    volume = make_disk(tmp_path, 'volume', 'virtio')
    machine.attach(volume)
    write(machine, document, metadata([*BUSES, 'volume']))
    assert_links(machine, {**LINKS, 'volume': 'volume'})
    wait(machine, 'mountpoint -q /srv/volume')
    machine.run('umount /srv/volume')

    # The config drive has never heard of the volume.
    service.kill()
    machine.run(
        f'{PROGRAM} link --timeout 60 '
        f'--metadata {SERVICE} --metadata config-drive\n'
        f'echo , | sfdisk -q --wipe always {guest.LINKS}/volume'
    )
    wait(machine, f'test {guest.LINKS}/volume-part1 -ef /dev/vdd1')
    machine.detach(volume)
    assert_links(machine, LINKS)

    # The rig's root is in memory, so its files are carried to the next boot.
    # There the disks have other names, and only the config drive answers.
    archive = machine.run(f'tar -cP {INSTALLED} | base64').stdout
    machine.cut_power()
    machine = boot([config_drive, *reversed(disks.values())])
    machine.run('base64 -d | tar -xP', input=archive)
    needed = f'{guest.LINKS}/logs /srv/logs ext4 x-systemd.device-timeout=240'
    machine.run('cat >> /etc/fstab', input=needed)

    machine.start_systemd('local-fs.target', 'remote-fs.target')

    assert mounted(machine)['/srv/logs'] == 'logs'
    assert_links(machine, LINKS)
    wait(machine, 'test $(grep -c -e /srv/ -e /scratch /proc/mounts) = 5')
    assert mounted(machine) == {**mounts_of(*usable), '/srv/logs': 'logs'}
    assert machine.run('cat /srv/blank/file').stdout == 'kept\n'
    assert disks['raw'].path.read_bytes() == raw
    # The boot did not wait for the volume, and does not need it.
    needs = machine.run(
        'systemctl show -p After -p Requires local-fs.target remote-fs.target'
    ).stdout
    assert 'srv-logs.mount' in needs
    assert 'srv-volume.mount' not in needs
    listing = machine.run(
        f'{PROGRAM} list -f json --timeout 60 --metadata config-drive'
    )
    assert {
        tag: row['serial']
        for row in json.loads(listing.stdout)
        for tag in row['tags']
    } == {tag: serial(tag) for tag in BUSES}
