"""One host with real libvirt, whose servers have their roots on a group."""

import base64
import contextlib
import io
import os
import pathlib
import shlex
import shutil
import tempfile
import time
import uuid

import fixtures
from nova import context
from nova import objects
import nova.conf

from nova_serials.flavors import flavor_specs
from tests.rigs import libvirtd
from tests.rigs import loop_devices
from tests.rigs import real_guests
from tests.rigs import small_disk
from tests.rigs import tiny_guest

CONF = nova.conf.CONF

#: The file system of snapshots_directory is far smaller than a root disk.
SCRATCH_MIB = 400
FLOOR_MIB = 100


@contextlib.contextmanager
def running(drives=None):
    """:param drives: a ``loop_devices.Host`` that has the group "fast"."""
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        directory = pathlib.Path(
            enter(tempfile.TemporaryDirectory(prefix='serials-'))
        )
        scratch = enter(small_disk.mounted(directory / 'small', SCRATCH_MIB))
        if drives is None:
            drives = enter(loop_devices.Host(directory / 'drives'))
            # Guests see sectors of 512 bytes all the same.
            disk = drives.add_disk(1100, sector_size=4096)
            drives.write_groups(fast=('RAW', [disk]))
        # As on a real host, QEMU is in the network of nova-compute.
        daemon = enter(libvirtd.Libvirtd(directory, prefix=['env']))
        settings = {
            'libvirt': {'snapshots_directory': str(scratch)},
            'disk_groups': drives.options,
            'grouped_disks': {
                'links_path': f'{directory}/links',
                'snapshot_floor_mb': FLOOR_MIB,
            },
            'replicas': {'state_path': f'{drives.directory}/state'},
        }
        cloud = enter(real_guests.running(directory, daemon.uri, settings))
        host = Host(cloud, daemon, directory, scratch)
        enter(fixtures.MockPatchObject(host.glance, 'update', host.uploaded))
        yield host


def wait_for(what, condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline, f'Timed out waiting for {what}'
        time.sleep(0.2)
    return result


class Host:
    def __init__(self, cloud, daemon, directory, scratch):
        self.api = cloud.api
        self.glance = cloud._glance
        self.daemon = daemon
        self.directory = directory
        self.scratch = scratch
        self._update = self.glance.update
        self.grouped = self.flavor({'disk_group:root': 'fast'})
        self.plain = self.flavor({})

    def flavor(self, specs, ephemeral=0):
        flavor = {
            'name': str(uuid.uuid4()),
            'vcpus': 1,
            'ram': tiny_guest.MEMORY_MB,
            'disk': 1,
            'OS-FLV-EXT-DATA:ephemeral': ephemeral,
        }
        flavor_id = self.api.post_flavor({'flavor': flavor})['id']
        if specs:
            specs = flavor_specs.parse(specs, 1, ephemeral, 0).specs()
            self.api.post_extra_spec(flavor_id, {'extra_specs': specs})
        return flavor_id

    def uploaded(self, ctxt, image_id, metadata, data=None, **kwargs):
        """Keep a snapshot's bytes, which Nova's fake Glance throws away."""
        if data:
            self.glance._imagedata[image_id] = data.read()
        return self._update(ctxt, image_id, metadata, data, **kwargs)

    def upload(self, data, disk_format='raw', **properties):
        metadata = {
            'name': 'image',
            'container_format': 'bare',
            'disk_format': disk_format,
            'size': len(data),
            'min_disk': 0,
            'min_ram': 0,
            'properties': properties,
        }
        return self.glance.create(None, metadata, io.BytesIO(data))['id']

    def download(self, image_id, path):
        """Write an image as a raw disk, and return its format in Glance."""
        disk_format = self.glance.show(None, image_id)['disk_format']
        stored = path.with_suffix('.stored')
        self.glance.download(None, image_id, dst_path=stored)
        convert = ('qemu-img', 'convert', '-f', disk_format, '-O', 'raw')
        loop_devices.run(*convert, stored, path)
        stored.unlink()
        return disk_format

    def boot(self, image_id, flavor=None, script='', status='ACTIVE'):
        request = {
            'name': 'server',
            'imageRef': image_id,
            'flavorRef': flavor or self.grouped,
            'networks': 'none',
            'user_data': base64.b64encode(script.encode()).decode(),
        }
        server = Server(self, self.api.post_server({'server': request})['id'])
        assert server.settle() == status, server.show().get('fault')
        return server

    def delete_servers(self):
        for server in self.api.get_servers():
            self.api.delete_server(server['id'])
        wait_for('the deletes', lambda: not self.api.get_servers())

    @contextlib.contextmanager
    def setting(self, group, **options):
        for name, value in options.items():
            CONF.set_override(name, value, group)
        try:
            yield
        finally:
            for name in options:
                CONF.clear_override(name, group)

    @contextlib.contextmanager
    def qemu_img_calls(self):
        """Yield a list that gets the arguments of each run of qemu-img."""
        calls = []
        with tempfile.TemporaryDirectory() as directory:
            log = pathlib.Path(directory, 'log')
            log.touch()
            spy = pathlib.Path(directory, 'qemu-img')
            real = shlex.quote(shutil.which('qemu-img'))
            spy.write_text(f'#!/bin/sh\necho "$*" >>{log}\nexec {real} "$@"\n')
            spy.chmod(0o755)
            path = os.pathsep.join([directory, *os.get_exec_path()])
            with fixtures.EnvironmentVariable('PATH', path):
                yield calls
            calls += map(str.split, log.read_text().splitlines())


class Server:
    def __init__(self, host, server_id):
        self.id = server_id
        self.root = host.directory / 'links' / server_id / 'disk'
        self._api = host.api
        self._boot_ids = set()

    def show(self):
        return self._api.get_server(self.id)

    def last_fault(self):
        """Read what the API shows only for a server in the state ERROR."""
        return objects.InstanceFault.get_latest_for_instance(
            context.get_admin_context(), self.id
        ).message

    def settle(self):
        def status():
            shown = self.show()
            busy = shown['OS-EXT-STS:task_state'] or shown['status'] == 'BUILD'
            return not busy and shown['status']

        return wait_for('the task to end', status)

    def act(self, action, body=None):
        reply = self._api.post_server_action(self.id, {action: body})
        self.settle()
        return reply

    def snapshot(self):
        return self.act('createImage', {'name': 'snapshot'})['image_id']

    def console(self):
        action = {'os-getConsoleOutput': {}}
        return self._api.post_server_action(self.id, action)['output']

    def next_boot(self):
        """Return the root disk as the guest's next boot reports it."""
        report = tiny_guest.wait_for_report(self.console, self._boot_ids)
        self._boot_ids.add(report.boot_id)
        return report.disks[0]
