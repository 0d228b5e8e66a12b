"""The cloud's REST APIs, as its administrator."""

import hashlib
import hmac

from keystoneauth1 import adapter
from keystoneauth1 import exceptions
from keystoneauth1 import identity
from keystoneauth1 import session
import requests

from tests.rigs.cloud import node

#: The newest that Nova 31 has.
MICROVERSION = '2.100'


class Client:
    """Has an adapter for each API: ``client.compute.get(path).json()``."""

    def __init__(self, urls, password):
        self._urls = urls
        self._password = password
        self._http = requests.Session()
        # Whatever proxy the environment names, the APIs are on loopback.
        self._http.trust_env = False
        auth = identity.Password(
            auth_url=urls['identity'],
            username='admin',
            password=password,
            project_name='admin',
            user_domain_id='default',
            project_domain_id='default',
        )
        self.session = session.Session(
            auth, session=self._http, timeout=node.TIMEOUT
        )
        self.identity = self._adapter('identity')
        self.image = self._adapter('image')
        self.compute = self._adapter('compute', MICROVERSION)
        self.placement = self._adapter('placement', '1.39')

    def _adapter(self, api, microversion=None):
        return adapter.Adapter(
            self.session,
            service_type=api,
            endpoint_override=self._urls[api],
            default_microversion=microversion,
            raise_exc=True,
        )

    def create_identity(self, kind, **fields):
        reply = self.identity.post(f'/{kind}s', json={kind: fields})
        return reply.json()[kind]['id']

    def create_image(self, name, path, **properties):
        """Upload a raw image, and return its id."""
        fields = {
            'name': name,
            'disk_format': 'raw',
            'container_format': 'bare',
            'visibility': 'public',
            **properties,
        }
        image = self.image.post('/v2/images', json=fields).json()
        self.image.put(
            image['file'],
            data=path.read_bytes(),
            headers={'Content-Type': 'application/octet-stream'},
        )
        return image['id']

    def create_flavor(self, name, ram, disk=1, ephemeral=0, swap=0, specs=()):
        """Make a flavor whose id is its name. Sizes are in Nova's units."""
        fields = {'id': name, 'name': name, 'vcpus': 1, 'ram': ram}
        fields |= {'disk': disk, 'swap': swap}
        fields['OS-FLV-EXT-DATA:ephemeral'] = ephemeral
        self.compute.post('/flavors', json={'flavor': fields})
        if specs:
            self.compute.post(
                f'/flavors/{name}/os-extra_specs', json={'extra_specs': specs}
            )
        return name

    def force_down(self, host, down):
        """Tell Nova that a host is dead, or that it is back."""
        query = {'host': host, 'binary': 'nova-compute'}
        found = self.compute.get('/os-services', params=query).json()
        [service] = found['services']
        self.compute.put(
            f'/os-services/{service["id"]}', json={'forced_down': down}
        )

    def exists(self, path):
        try:
            self.compute.get(path)
        except exceptions.NotFound:
            return False
        return True

    def metadata(self, server_id):
        """Ask the metadata service for meta_data.json, as Neutron would."""
        signature = hmac.new(
            self._password.encode(), server_id.encode(), hashlib.sha256
        )
        reply = self._http.get(
            f'{self._urls["metadata"]}/openstack/latest/meta_data.json',
            headers={
                'X-Instance-ID': server_id,
                'X-Instance-ID-Signature': signature.hexdigest(),
                'X-Tenant-ID': self.session.get_project_id(),
            },
            timeout=node.TIMEOUT,
        )
        reply.raise_for_status()
        return reply.json()
