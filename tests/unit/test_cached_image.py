"""What real qemu-img copies to a root disk from a tenant's cached image."""

import struct
import subprocess

from nova import exception
import nova.conf
import nova.privsep
import pytest

from nova_serials.host.qemu import qemu_images
from nova_serials.host.qemu.access import Access
from nova_serials.host.qemu.access import Kind
from nova_serials.virt.grouped.images import cached_image
from nova_serials.virt.grouped.images import live_copy

MIB = 1 << 20
SECRET = b'a file of the host'.ljust(512)
# A whole disk has the MBR's mark, and here one partition.
DISK = (
    bytes(446)
    + struct.pack('<4xB3xII', 0x83, 1, 9).ljust(64, b'\0')
    + b'U\xaa'
).ljust(MIB, b'x')


def qemu_img(*args):
    subprocess.run(['qemu-img', *args], check=True, capture_output=True)


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Copy the file "image", with "secret" beside it; return the disk."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(nova.privsep.sys_admin_pctxt, 'client_mode', False)
    nova.conf.CONF.set_override('instances_path', str(tmp_path))
    (tmp_path / 'secret').write_bytes(SECRET)
    disk = tmp_path / 'disk'

    def run(check_size=lambda size: None):
        def make(size):
            check_size(size)
            disk.write_bytes(bytes(size))

        def fill(path, image_format):
            access = Access('disk', disk.stat().st_size, Kind.FILE, str(disk))
            with qemu_images.opened(access, str) as image:
                qemu_images.fill(image, path, image_format)

        cached_image.copy(str(tmp_path / 'image'), fill, make)
        return disk.read_bytes()

    yield run
    nova.conf.CONF.clear_override('instances_path')


def descriptor(extent, comment=''):
    return (
        f'# Disk DescriptorFile\n{comment}version=1\nCID=fffffffe\n'
        'parentCID=ffffffff\ncreateType="monolithicFlat"\n'
        f'RW 1 FLAT "{extent}" 0\n'
    ).encode()


def flat_descriptor(image):
    image.write_bytes(descriptor(image.with_name('secret')).ljust(MIB, b'\n'))


def descriptor_behind_a_sparse_header(image):
    """The inspector reads the comment, and QEMU the real type."""
    header = struct.pack('<4sIIQQQQ', b'KDMV', 1, 0, 0, 128, 1, 1)
    text = descriptor('secret', '# createtype="monolithicSparse"\n')
    image.write_bytes((header.ljust(512, b'\0') + text).ljust(MIB, b'\0'))


def backed(image_format):
    def make(image):
        qemu_img('create', '-f', image_format, '-Fraw', '-bsecret', image)

    return make


def with_a_data_file(image):
    qemu_img('create', '-fqcow2', '-odata_file=secret', image, '512')


def vmdk_with_a_parent(image):
    qemu_img('create', '-fvmdk', 'parent', '1M')
    qemu_img('create', '-fvmdk', '-Fvmdk', '-bparent', image)


@pytest.mark.parametrize(
    'make',
    [
        flat_descriptor,
        descriptor_behind_a_sparse_header,
        with_a_data_file,
        vmdk_with_a_parent,
        pytest.param(backed('qcow2'), id='backed_qcow2'),
        pytest.param(backed('qed'), id='backed_qed'),
    ],
)
def test_an_image_that_names_another_file_is_refused(copy, tmp_path, make):
    make(tmp_path / 'image')

    with pytest.raises(exception.InvalidDiskInfo):
        copy()

    assert not (tmp_path / 'disk').exists()


@pytest.mark.parametrize(
    'kind', ['raw', 'qcow2', 'vmdk', 'vdi', 'vpc', 'vhdx']
)
def test_an_ordinary_image_gives_its_disk(copy, tmp_path, kind):
    (tmp_path / 'whole').write_bytes(DISK)
    options = ['-oforce_size=on'] if kind == 'vpc' else []
    qemu_img('convert', '-fraw', '-O', kind, *options, 'whole', 'image')
    sizes = []

    assert copy(sizes.append) == DISK
    assert sizes == [len(DISK)]


def test_a_format_that_only_qemu_knows_stays_plain_bytes(copy, tmp_path):
    qemu_img('create', '-fparallels', 'image', '1M')

    assert copy() == (tmp_path / 'image').read_bytes()


def test_a_hybrid_mbr_is_copied_though_nova_refuses_it_raw(copy, tmp_path):
    protective = struct.pack('<xBBBB3xII', 0, 2, 0, 0xEE, 1, 9)
    hybrid = DISK[:462] + protective + DISK[478:]
    (tmp_path / 'image').write_bytes(hybrid)
    (tmp_path / 'whole').write_bytes(DISK)

    assert copy() == hybrid
    assert not cached_image.passes_as_raw('image')
    assert cached_image.passes_as_raw('whole')


def test_a_header_cannot_make_a_whole_snapshot_be_read(tmp_path):
    # It says that the directory is at the end, 1 TiB away.
    header = struct.pack('<4sIIQQQQIQq', b'KDMV', 1, 0, 1, 1, 1, 1, 1, 0, -1)
    with open(tmp_path / 'image', 'wb') as image:
        image.write(header)
        image.truncate(1 << 40)

    assert not cached_image.passes_as_raw(str(tmp_path / 'image'))


def test_an_image_replaced_after_its_check_fails(copy, tmp_path, monkeypatch):
    (tmp_path / 'image').write_bytes(DISK)
    convert = qemu_images.fill

    def replace_first(*args, **kwargs):
        (tmp_path / 'secret').rename('image')
        convert(*args, **kwargs)

    monkeypatch.setattr(qemu_images, 'fill', replace_first)

    with pytest.raises(exception.InvalidDiskInfo, match='was replaced'):
        copy()


@pytest.mark.parametrize(
    ('label', 'confined'),
    [
        ('', False),
        ('<seclabel model="dac"><label>+1:+1</label></seclabel>', False),
        ('<seclabel type="none" model="apparmor"/>', False),
        ('<seclabel model="apparmor"><label>x</label></seclabel>', True),
        ('<seclabel model="selinux"><label>x</label></seclabel>', True),
    ],
)
def test_a_confined_guest_is_known_by_its_label(label, confined):
    assert live_copy.is_confined(f'<domain>{label}</domain>') is confined
