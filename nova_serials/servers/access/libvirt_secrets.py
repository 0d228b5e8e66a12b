"""The passphrases of a server's disks, which libvirt hands to QEMU.

libvirt keeps them in memory, shows them to nobody, and forgets them when it
restarts. So they are given again before each use.
"""

from typing import Any
import uuid
from xml.etree import ElementTree

from nova_serials.groups import naming
from nova_serials.servers.access import contents
from nova_serials.volumes import api


def uuid_of(volume: str) -> str:
    """It is the same on every host, as a live migration needs."""
    owner = naming.owner_of(volume)
    assert owner
    instance = uuid.UUID(owner.instance)
    return str(uuid.uuid5(instance, f'nova-serials {owner.disk}'))


def define(connection: Any, volumes: api.Volumes, volume: str) -> None:
    """Give libvirt a volume's passphrase, if it has one."""
    owner = naming.owner_of(volume)
    if not (owner and naming.is_encrypted(volume)):
        return
    passphrase = contents.passphrase(volumes, volume)
    secret = ElementTree.Element('secret', ephemeral='yes', private='yes')
    ElementTree.SubElement(secret, 'uuid').text = uuid_of(volume)
    usage = ElementTree.SubElement(secret, 'usage', type='volume')
    name = f'/nova-serials/{owner.instance}/{owner.disk}'
    ElementTree.SubElement(usage, 'volume').text = name
    xml = ElementTree.tostring(secret, encoding='unicode')
    connection.secretDefineXML(xml).setValue(passphrase.encode())


def undefine(connection: Any, volume: str) -> None:
    for secret in connection.listAllSecrets(0):
        if secret.UUIDString() == uuid_of(volume):
            secret.undefine()
