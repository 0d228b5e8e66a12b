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

from nova_serials.backups import requests
from nova_serials.flavors import flavor_specs
from tests.rigs.ceph import cluster
from tests.rigs.drives import loop_devices
from tests.rigs.drives import small_disk
from tests.rigs.guests import libvirtd
from tests.rigs.guests import new_qemu
from tests.rigs.guests import real_guests
from tests.rigs.guests import tiny_guest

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
        # The way to a group's directory must be open to QEMU's user.
        directory.chmod(0o711)
        files = directory / 'files'
        if drives is None:
            drives = enter(loop_devices.Host(directory / 'drives'))
            # Guests see sectors of 512 bytes all the same.
            disk = drives.add_disk(1100, sector_size=4096)
            drives.pair = [drives.add_disk(2200, size) for size in (512, 4096)]
            drives.frail = [drives.add_disk(1100)]
            drives.frail += (drives.add_mortal_disk(1100) for _ in range(4))
            enter(small_disk.on_a_loop_device(files, drives.add_disk(4500)))
            cow = directory / 'cow'
            enter(
                small_disk.on_a_loop_device(
                    cow, drives.add_disk(2500), 'btrfs'
                )
            )
            drives.vault = [drives.add_disk(3300) for _ in range(3)]
            drives.uneven = [drives.add_disk(1100, slow=s) for s in (0, 1)]
            drives.write_groups(
                uneven=('RAW', drives.uneven),
                files=('HOST', [str(files)]),
                cow=('HOST', [str(cow)]),
                vault=('RAW', drives.vault),
                fast=('RAW', [disk]),
                pair=('RAW', drives.pair),
                frail=('RAW', drives.frail),
            )
            # nova-compute marks no directory.
            assert drives.groups.apply().failures == ()
        emulator = new_qemu.Emulator(directory / 'bin')
        emulator.use_the_machines()
        # As on a real host, QEMU is in the network of nova-compute.
        daemon = enter(
            libvirtd.Libvirtd(
                directory,
                prefix=['env'],
                path=[emulator.directory],
                respawn=True,
            )
        )
        settings = {
            'DEFAULT': {
                'allow_resize_to_same_host': True,
                'shutdown_timeout': 1,
            },
            'libvirt': {'snapshots_directory': str(scratch)},
            'disk_groups': drives.options,
            'grouped_disks': {
                'links_path': f'{directory}/links',
                'snapshot_floor_mb': FLOOR_MIB,
            },
            'replicas': {'state_path': f'{drives.directory}/state'},
        }
        cloud = enter(real_guests.running(directory, daemon.uri, settings))
        host = Host(cloud, daemon, directory, scratch, drives)
        host.emulator = emulator
        enter(fixtures.MockPatchObject(host.glance, 'update', host.uploaded))
        yield host


def wait_for(what, condition, interval=0.2):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline, f'Timed out waiting for {what}'
        time.sleep(interval)
    return result


class Host:
    def __init__(self, cloud, daemon, directory, scratch, drives):
        self.drives = drives
        self.api = cloud.api
        self.compute = cloud.compute
        self.glance = cloud._glance
        self.daemon = daemon
        self.directory = directory
        self.scratch = scratch
        self.files = directory / 'files'
        self.cow = directory / 'cow'
        self._update = self.glance.update
        self.grouped = self.flavor({'disk_group:root': 'fast'})
        self.plain = self.flavor({})

    def arguments(self, *argv):
        """Return those of a command, with this host's configuration."""
        config = self.directory / 'nova.conf'
        config.write_text(
            f'[DEFAULT]\ninstances_path = {CONF.instances_path}\n'
            f'[libvirt]\nconnection_uri = {self.daemon.uri}\n'
            f'[grouped_disks]\nlinks_path = {self.directory}/links\n'
        )
        files = (self.drives.config_file, config)
        return [*map(str, argv), *(f'--config-file={path}' for path in files)]

    def flavor(self, specs, ephemeral=0, swap=0, root=1):
        flavor = {
            'name': str(uuid.uuid4()),
            'vcpus': 1,
            'ram': tiny_guest.MEMORY_MB,
            'disk': root,
            'OS-FLV-EXT-DATA:ephemeral': ephemeral,
            'swap': swap,
        }
        flavor_id = self.api.post_flavor({'flavor': flavor})['id']
        if specs:
            asked = flavor_specs.parse(specs, root, ephemeral, swap)
            specs = asked.on({'ceph': max(cluster.POOLS)}).specs()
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
            'locations': [],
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

    def allocations(self):
        client = self.compute.manager.reportclient
        admin = context.get_admin_context()
        (node,) = objects.ComputeNodeList.get_all(admin)
        found = client.get_allocations_for_resource_provider(admin, node.uuid)
        return list(found.allocations.values())

    def report(self):
        admin = context.get_admin_context()
        self.compute.manager.update_available_resource(admin)

    def without_sweeper(self):
        """Let nova-compute end no move unasked, as if it had just started."""
        sweeper = self.compute.driver._reporter.sweeper
        return fixtures.MockPatchObject(sweeper, '_sweep')

    def reconnect(self):
        self.compute.driver._host.get_connection()

    def wait_for_volumes(self, count):
        """Wait until no move is left, and all that is retired is erased."""
        door = self.drives.door
        wait_for('the moves to end', lambda: not door.moves())
        assert self.drives.groups.apply().failures == ()
        wait_for('the erase', lambda: len(self.drives.states()) == count)
        assert all(state == 'ready' for _, state in self.drives.states())

    @contextlib.contextmanager
    def cordoned(self, *disks):
        for disk in disks:
            self.drives.groups.cordon(disk)
        try:
            yield
        finally:
            for disk in disks:
                self.drives.groups.cordon(disk, False)

    def delete_servers(self):
        for server in self.api.get_servers():
            self.api.delete_server(server['id'])
        wait_for('the deletes', lambda: not self.api.get_servers())

    def reset(self):
        """Leave the next test no server, and no data that is not erased."""
        self.delete_servers()
        self.wait_for_volumes(0)

    @contextlib.contextmanager
    def setting(self, group, **options):
        section = CONF[group] if group else CONF
        # The rig's own settings are overrides too, and must come back.
        before = {name: section[name] for name in options}
        for name, value in options.items():
            CONF.set_override(name, value, group)
        try:
            yield
        finally:
            for name, value in before.items():
                CONF.set_override(name, value, group)

    @contextlib.contextmanager
    def with_ceph(self, ceph):
        """Have the group "ceph" until the block ends, and then no server."""
        ceph.define_secret(self.daemon)
        with self.setting('libvirt', **ceph.options):
            self.drives.use_ceph(ceph, cluster.group(), name=self.compute.host)
            try:
                self.report()
                yield
            finally:
                ceph.heal()
                self.reset()
                self.drives.use_ceph(ceph, name=self.compute.host)
                self.report()

    @contextlib.contextmanager
    def with_backups(self, directory):
        """Yield the directory of the repositories."""
        place, password = directory / 'backups', directory / 'password'
        place.mkdir()
        password.write_text('a test')
        options = {'repository': str(place), 'password_file': str(password)}
        try:
            with self.setting('backups', **options):
                self.report()
                yield place
        finally:
            self.report()

    def back_up(self, server, progress=lambda done, total: None):
        return requests.ask(
            CONF.instances_path, self.compute.host, server, progress
        )

    def restore(self, server):
        return requests.ask_restore(
            CONF.instances_path,
            self.compute.host,
            server,
            None,
            lambda done, total: None,
        )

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
        self._fault_id = None

    def show(self):
        return self._api.get_server(self.id)

    def last_fault(self):
        """Read what the API shows only for a server in the state ERROR."""
        return self._fault().message

    def _fault(self):
        return objects.InstanceFault.get_latest_for_instance(
            context.get_admin_context(), self.id
        )

    def next_fault(self):
        """Wait for a fault that no earlier call has returned."""

        def new():
            fault = self._fault()
            return fault and fault.id != self._fault_id and fault

        fault = wait_for('a fault', new)
        self._fault_id = fault.id
        return fault.message

    def settle(self):
        def status():
            shown = self.show()
            busy = shown['OS-EXT-STS:task_state'] or shown['status'] == 'BUILD'
            return not busy and shown['status']

        # Each request takes time from the services in this process.
        return wait_for('the task to end', status, interval=0.5)

    def act(self, action, body=None):
        reply = self._api.post_server_action(self.id, {action: body})
        self.settle()
        return reply

    def confirm(self):
        self.act('confirmResize')
        wait_for('the confirm', lambda: self.settle() != 'VERIFY_RESIZE')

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
