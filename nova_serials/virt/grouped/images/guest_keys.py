"""An instance's encrypted disks: their keys in libvirt, and their images."""

from collections.abc import Iterable
from typing import Any

from nova.virt.libvirt import guest as libvirt_guest
from nova.virt.libvirt import utils as libvirt_utils
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.flavors import encryption
from nova_serials.flavors import flavor_specs
from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.host.qemu import guest_secrets
from nova_serials.servers import disk_lists
from nova_serials.servers.access import gaps
from nova_serials.servers.access import libvirt_secrets
from nova_serials.virt import errors as faults
from nova_serials.volumes import api

LOG = logging.getLogger(__name__)

#: The property of an image that was made from an encrypted root.
WAS_ENCRYPTED = 'disk_group_was_encrypted'


class GuestKeys:
    """Its methods pass over the volumes that are not encrypted."""

    def __init__(self, driver: Any, volumes: api.Volumes) -> None:
        self._driver = driver
        self._volumes = volumes
        # It is kept, so that Nova's claims never wait for the drives.
        self._obstacle: str | None = ''
        #: The shared groups whose secret this host has, in lower case.
        self.keyed_groups: frozenset[str] = frozenset()
        #: Its own secret is missing, damaged or wrong, or cannot be made.
        self.lacks_secret = False

    def give(self, names: Iterable[str]) -> None:
        for name in filter(naming.is_encrypted, names):
            libvirt_secrets.define(self._connection(), self._volumes, name)

    def before_start(self, names: Iterable[str]) -> None:
        """Make sure that each would fit when full. No guest may have them."""
        for name in filter(naming.is_encrypted, names):
            try:
                gaps.close(self._volumes, name)
            except (exceptions.Error, OSError) as error:
                LOG.warning('Cannot check the tables of %s: %s', name, error)

    def require_in_qemu(self, instance: Any) -> None:
        """Refuse what could have QEMU reopen a disk with no passphrase."""
        home = libvirt_utils.get_instance_path(instance)
        with faults.as_fault():
            if disk_lists.exists(home) and self._volumes.is_rotating():
                guest = self._driver._host.get_guest(instance)
                if guest.is_active() and guest_secrets.missing(guest._domain):
                    raise errors.Unavailable(
                        "A rotation of this host's secret broke off; an "
                        'operator must run "nova-serials secret rotate" again'
                    )

    def take_back(self, names: Iterable[str]) -> None:
        for name in filter(naming.is_encrypted, names):
            try:
                libvirt_secrets.undefine(self._connection(), name)
            except libvirt_guest.libvirt.libvirtError as error:
                # It opens nothing once the volume's key is destroyed.
                LOG.info('libvirt keeps the secret of %s: %s', name, error)

    def require(self, needed: bool) -> None:
        """Refuse new encrypted disks that could not be made."""
        if needed and (obstacle := self._volumes.obstacle_to_encryption()):
            raise errors.Unavailable(obstacle)

    def require_groups(self, asked: flavor_specs.FlavorDisks) -> None:
        """Refuse a server whose shared disks this host could not open."""
        used = {asked.groups[r] for r in asked.groups if asked.sizes[r]}
        shared = self._volumes.shared.is_shared
        for group in filter(shared, sorted(used) if asked.encrypted else ()):
            if obstacle := self._volumes.obstacle_to_group_secret(group):
                raise errors.Unavailable(obstacle)

    def examine(self) -> None:
        """Find out whether this host could take a new encrypted disk."""
        if not self._volumes.groups.enabled:
            return
        self.keyed_groups = self._with_secret()
        try:
            self._connection().listAllSecrets(0)
            obstacle = self._volumes.obstacle_to_encryption()
            self.lacks_secret = obstacle is not None
        except libvirt_guest.libvirt.libvirtError as error:
            obstacle = f'libvirt keeps no secrets ({error}); start virtsecretd'
        except exceptions.Error as error:
            obstacle = str(error)
        if obstacle and obstacle != self._obstacle:
            LOG.warning('This host takes no encrypted disks: %s', obstacle)
        self._obstacle = obstacle

    def _with_secret(self) -> frozenset[str]:
        try:
            return frozenset(
                group.name.lower()
                for group in self._volumes.shared.groups
                if not self._volumes.obstacle_to_group_secret(group.name)
            )
        except exceptions.Error:
            return frozenset()

    def report(self, provider_tree: Any, nodename: str) -> None:
        if self._obstacle is None:
            provider_tree.add_traits(nodename, encryption.TRAIT)
        else:
            provider_tree.remove_traits(nodename, encryption.TRAIT)

    def _connection(self) -> Any:
        return self._driver._host.get_connection()


def mark_image(metadata: dict[str, Any], volume: str) -> None:
    if naming.is_encrypted(volume):
        metadata['properties'][WAS_ENCRYPTED] = 'true'


def had_encryption(instance: Any, volume: str, of_snapshot: bool) -> bool:
    """Tell whether a root's image may come from an encrypted disk."""
    # An older snapshot does not say what it was made from.
    return f'image_{WAS_ENCRYPTED}' in instance.system_metadata or (
        of_snapshot and naming.is_encrypted(volume)
    )
