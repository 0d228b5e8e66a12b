"""The passphrases of a server's disks, which libvirt hands to QEMU.

libvirt keeps them in memory, shows them to nobody, and forgets them when it
restarts. So they are given again before each use.
"""

from typing import Any
import uuid
from xml.etree import ElementTree

from nova_serials.groups import naming


def uuid_of(instance_uuid: str, disk: str) -> str:
    """It is the same on every host, as a live migration needs."""
    return str(uuid.uuid5(uuid.UUID(instance_uuid), f'nova-serials {disk}'))


def define(connection: Any, volume: str, passphrase: str) -> str:
    """Return the secret's uuid."""
    owner = naming.owner_of(volume)
    assert owner
    secret_uuid = uuid_of(owner.instance, owner.disk)
    secret = ElementTree.Element('secret', ephemeral='yes', private='yes')
    ElementTree.SubElement(secret, 'uuid').text = secret_uuid
    usage = ElementTree.SubElement(secret, 'usage', type='volume')
    name = f'/nova-serials/{owner.instance}/{owner.disk}'
    ElementTree.SubElement(usage, 'volume').text = name
    xml = ElementTree.tostring(secret, encoding='unicode')
    connection.secretDefineXML(xml).setValue(passphrase.encode())
    return secret_uuid


def undefine(connection: Any, volume: str) -> None:
    owner = naming.owner_of(volume)
    assert owner
    wanted = uuid_of(owner.instance, owner.disk)
    for secret in connection.listAllSecrets(0):
        if secret.UUIDString() == wanted:
            secret.undefine()
