"""nova-serials-guest under real udev and systemd, on virtio, SCSI and SATA."""

import base64
import gzip
import json
import pathlib
import random
import subprocess
import sys
import uuid

import pytest
import yaml

from nova_serials import guest
from tests.rigs import kernel
from tests.rigs import kernel_package

pytestmark = pytest.mark.host

MiB = 1 << 20
CHECKOUT = pathlib.Path(__file__).parents[2]
SERVICE = 'http://127.0.0.1:8775'
BUSES = {
    'scratch': 'virtio',
    '..': 'virtio',
    'db': 'scsi',
    'my "données" $(x)': 'scsi',
    'logs': 'sata',
    'spare': 'sata',
}
LINKS = {
    'scratch': 'scratch',
    r'\x2e.': '..',
    'db': 'db',
    r'my\x20\x22données\x22\x20\x24\x28x\x29': 'my "données" $(x)',
    'logs': 'logs',
    'spare': 'spare',
}


def serial(tag):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, tag))


def metadata(tags):
    devices = [{'type': 'nic', 'mac': '02:00:00:00:00:01', 'tags': ['db']}]
    devices += [
        {'type': 'disk', 'serial': serial(tag), 'tags': [tag]} for tag in tags
    ]
    return json.dumps({'devices': devices})


def make_disk(directory, tag, bus):
    """Make an ext4 disk that also holds its own tag, in its first bytes."""
    path = directory / serial(tag)
    disk = kernel.Disk.blank(path, 8 * MiB, bus=bus, serial=serial(tag))
    kernel_package.run('mkfs.ext4', '-q', path)
    with path.open('r+b') as image:
        image.write(tag.encode() + b'\n')
    return disk


def make_config_drive(directory):
    document = directory / 'tree' / guest.DOCUMENT
    document.parent.mkdir(parents=True)
    document.write_text(metadata(BUSES))
    image = directory / 'config.iso'
    kernel_package.run(
        'genisoimage', '-r', '-V', 'config-2', '-o', image, directory / 'tree'
    )
    return kernel.Disk(image, bus='sata')


@pytest.fixture
def disks(tmp_path):
    made = [make_disk(tmp_path, tag, bus) for tag, bus in BUSES.items()]
    random.Random(1).shuffle(made)
    return made


@pytest.fixture
def user_data():
    script = CHECKOUT / 'etc/guest/make-user-data'
    return yaml.safe_load(subprocess.check_output([script]))


def write(machine, path, text, mode='0644'):
    machine.run(['install', '-D', '-m', mode, '/dev/fd/0', path], input=text)


def install(machine, user_data):
    """Do as cloud-init's write_files does, and keep the tool on loopback."""
    write(
        machine,
        '/etc/default/nova-serials-guest',
        f'NOVA_SERIALS_METADATA="{SERVICE} config-drive"\n',
    )
    for file in user_data['write_files']:
        text = gzip.decompress(base64.b64decode(file['content'])).decode()
        write(machine, file['path'], text, file['permissions'])
    python = pathlib.Path(sys.executable).resolve()
    machine.run(['ln', '-sf', python, '/usr/local/bin/python3'])


def wait(machine, condition):
    machine.run(f'until {condition}; do sleep 1; done', timeout=240)


def tags_behind_links(machine, count):
    """Read each disk through its link, once udev has announced so many."""
    announced = 'sed -n s,^S:disk/by-tag/,,p /run/udev/data/b*'
    made = f'ls {guest.LINKS}'
    for listing in announced, made:
        wait(machine, f'test $({listing} | wc -l) = {count}')
    names = machine.run(announced).stdout.split()
    assert sorted(machine.run(made).stdout.split()) == sorted(names)
    heads = machine.run(['head', '-qn1', *names], cwd=guest.LINKS).stdout
    return dict(zip(names, heads.splitlines(), strict=True))


def mounted_on(machine, directory):
    command = f'head -n1 $(findmnt -no SOURCE {directory})'
    return machine.run(command).stdout.strip()


def test_fstab_names_tags_from_the_config_drive_at_boot(
    boot, disks, user_data, tmp_path
):
    machine = boot([make_config_drive(tmp_path), *disks])
    install(machine, user_data)
    tags = ('scratch', 'db', 'logs')
    options = 'ext4 x-systemd.device-timeout=240'
    fstab = [f'{guest.LINKS}/{tag} /srv/{tag} {options}\n' for tag in tags]
    write(machine, '/etc/fstab', ''.join(fstab))

    machine.start_systemd('local-fs.target')

    assert tuple(mounted_on(machine, f'/srv/{tag}') for tag in tags) == tags
    assert tags_behind_links(machine, 6) == LINKS
    listing = machine.run(
        '/usr/local/bin/nova-serials-guest list -f json --timeout 60 '
        '--metadata config-drive'
    )
    assert {
        tag: row['serial']
        for row in json.loads(listing.stdout)
        for tag in row['tags']
    } == {tag: serial(tag) for tag in BUSES}


def test_the_cloud_init_example_follows_the_metadata_service(
    boot, disks, user_data, tmp_path
):
    machine = boot([*reversed(disks), make_config_drive(tmp_path)])
    document = f'/run/www/{guest.DOCUMENT}'
    write(machine, document, metadata(BUSES))
    service = machine.start('busybox httpd -f -p 127.0.0.1:8775 -h /run/www')
    machine.start_systemd()
    machine.run('udevadm settle')

    install(machine, user_data)
    machine.run('\n'.join(user_data['runcmd']))
    assert mounted_on(machine, '/scratch') == 'scratch'
    assert tags_behind_links(machine, 6) == LINKS

    # As in Nova, the disk comes first and its metadata after.
    volume = make_disk(tmp_path, 'volume', 'virtio')
    machine.attach(volume)
    write(machine, document, metadata([*BUSES, 'volume']))
    assert tags_behind_links(machine, 7) == {**LINKS, 'volume': 'volume'}

    # The config drive has never heard of the volume.
    service.kill()
    machine.run(
        '/usr/local/bin/nova-serials-guest link --timeout 60 '
        f'--metadata {SERVICE} --metadata config-drive\n'
        f'echo , | sfdisk -q {guest.LINKS}/volume'
    )
    wait(machine, f'test {guest.LINKS}/volume-part1 -ef /dev/vdc1')

    machine.detach(volume)
    assert tags_behind_links(machine, 6) == LINKS
