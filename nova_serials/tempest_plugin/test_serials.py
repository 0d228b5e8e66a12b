"""The two tests that Nova's specification for local disk serials asks for."""

from typing import Any

from oslo_utils import units
from tempest import config
from tempest.api.compute import base
from tempest.common.utils.linux import remote_client
from tempest.lib import decorators
from tempest.lib.common.utils import test_utils

from nova_serials.tempest_plugin import probe

CONF = config.CONF

_SWAP_MIB = 16
# Virtio, SATA, IDE and USB show this many characters of a serial.
_SHORT_LENGTH = 20
# QEMU makes up serials such as QM00001, which must not pass for ours.
_UUID_START = r'^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]'


class LocalDiskSerialsTest(base.BaseV2ComputeAdminTest):
    """Each disk has a size of its own, which tells the test which it is."""

    # Tags on block devices work from this version on.
    min_microversion = '2.42'

    @classmethod
    def skip_checks(cls) -> None:
        super().skip_checks()
        if not CONF.service_available.nova_serials:
            raise cls.skipException('nova-serials is not available')
        if not (
            CONF.validation.run_validation
            or CONF.compute_feature_enabled.console_output
        ):
            raise cls.skipException('SSH or the console log is required')

    @classmethod
    def setup_credentials(cls) -> None:
        cls.create_default_network = CONF.service_available.neutron
        super().setup_credentials()

    def setUp(self) -> None:
        super().setUp()
        model = self.flavors_client.show_flavor(self.flavor_ref)['flavor']
        root_gib = model['disk'] or 1
        self.ephemeral_gib = 2 if root_gib == 1 else 1
        self.flavor = self.create_flavor(
            ram=model['ram'],
            vcpus=model['vcpus'],
            disk=root_gib,
            ephemeral=self.ephemeral_gib,
            swap=_SWAP_MIB,
        )
        self.sizes = {
            'root': root_gib * units.Gi,
            'ephemeral': self.ephemeral_gib * units.Gi,
            'swap': _SWAP_MIB * units.Mi,
        }

    @decorators.idempotent_id('adb3fbaa-eca1-416f-8453-1a2251582132')  # type: ignore[untyped-decorator]
    def test_local_disks_have_serials(self) -> None:
        """Root, ephemeral and swap disks each show a serial of their own."""
        serials = self._serials(self._boot_and_look())
        for role, serial in serials.items():
            self.assertRegex(serial, _UUID_START, f'the {role} disk')
        self.assertEqual(len(serials), len(set(serials.values())), serials)

    @decorators.idempotent_id('974a06af-febc-4102-90df-e4f296571d20')  # type: ignore[untyped-decorator]
    def test_metadata_of_tagged_disks_matches_the_guest(self) -> None:
        """A tag in the device metadata leads to the right disk's serial."""
        if not CONF.compute_feature_enabled.config_drive:
            raise self.skipException('A config drive is required')
        view = self._boot_and_look(block_device_mapping_v2=self._tagged())
        self.assertIsNotNone(view.devices, 'the guest read no config drive')
        promised = {
            tag: device.get('serial', '')
            for device in view.devices or ()
            for tag in device.get('tags', ())
        }
        self.assertEqual(set(self.sizes), set(promised))
        for tag, shown in self._serials(view).items():
            serial = promised[tag]
            self.assertRegex(serial, _UUID_START, f'the metadata of {tag}')
            self.assertIn(shown, (serial, serial[:_SHORT_LENGTH]), tag)

    def _tagged(self) -> list[dict[str, Any]]:
        blank = {'source_type': 'blank', 'boot_index': -1}
        image = {'source_type': 'image', 'boot_index': 0}
        disks = {
            'root': {**image, 'uuid': self.image_ref},
            'ephemeral': {**blank, 'volume_size': self.ephemeral_gib},
            'swap': {
                **blank,
                'volume_size': _SWAP_MIB,
                'guest_format': 'swap',
            },
        }
        return [
            {**disk, 'destination_type': 'local', 'tag': tag}
            for tag, disk in disks.items()
        ]

    def _serials(self, view: probe.View) -> dict[str, str]:
        serials = {}
        for role, size in self.sizes.items():
            found = [disk for disk in view.disks if disk.size == size]
            self.assertEqual(1, len(found), f'{role} disks in {view.disks}')
            serials[role] = found[0].serial
        return serials

    def _boot_and_look(self, **fields: Any) -> probe.View:
        fields['flavor'] = self.flavor['id']
        fields['config_drive'] = CONF.compute_feature_enabled.config_drive
        if CONF.validation.run_validation:
            view = self._look_over_ssh(fields)
        else:
            view = self._look_at_console(fields)
        if view is None:
            raise self.failureException(
                'the guest made no report; the image must be Linux, and run '
                'user data or allow sudo over SSH'
            )
        return view

    def _look_over_ssh(self, fields: dict[str, Any]) -> probe.View | None:
        resources = self.get_test_validation_resources(self.os_primary)
        server = self.create_test_server(
            validatable=True,
            validation_resources=resources,
            wait_until='SSHABLE',
            **fields,
        )
        self.addCleanup(self.delete_server, server['id'])
        shell = remote_client.RemoteClient(
            self.get_server_ip(server, resources),
            self.ssh_user,
            pkey=resources['keypair']['private_key'],
            server=server,
            servers_client=self.servers_client,
        )
        return probe.over_ssh(shell)

    def _look_at_console(self, fields: dict[str, Any]) -> probe.View | None:
        server = self.create_test_server(
            user_data=probe.user_data(), wait_until='ACTIVE', **fields
        )
        self.addCleanup(self.delete_server, server['id'])

        def look() -> probe.View | None:
            console = self.servers_client.get_console_output(server['id'])
            return probe.parse(console['output'] or '')

        test_utils.call_until_true(
            look, self.build_timeout, self.build_interval
        )
        return look()
