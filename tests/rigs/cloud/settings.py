"""The services' configuration, as ``{section: {option: value}}``."""

from tests.rigs.cloud import mariadb
from tests.rigs.cloud import node

CONTROL = node.ADDRESSES['control']
PORTS = {
    'identity': 5000,
    'compute': 8774,
    'metadata': 8775,
    'placement': 8778,
    'image': 9292,
    'network': 9696,
}
_SUFFIXES = {'identity': '/v3', 'compute': '/v2.1'}
TRANSPORT_URL = f'rabbit://guest:guest@{CONTROL}:5672/'


def render(settings):
    """Return a configuration file. A list is an option given many times."""
    lines = []
    for section, options in settings.items():
        lines.append(f'[{section}]')
        for option, value in options.items():
            values = value if isinstance(value, list) else [value]
            lines += [f'{option} = {each}' for each in values]
        lines.append('')
    return '\n'.join([*lines, ''])


def url(service, address=CONTROL, port=None):
    port = port or PORTS[service]
    return f'http://{address}:{port}{_SUFFIXES.get(service, "")}'


def _service_user(password):
    return {
        'auth_type': 'password',
        'auth_url': url('identity'),
        'username': 'service',
        'password': password,
        'user_domain_id': 'default',
        'project_name': 'service',
        'project_domain_id': 'default',
    }


def _authtoken(password):
    return {
        **_service_user(password),
        'www_authenticate_uri': url('identity'),
    }


def keystone():
    return {
        'database': {'connection': mariadb.url('keystone')},
        'cache': {'enabled': True, 'backend': 'dogpile.cache.memory'},
        'identity': {'password_hash_rounds': 4},
        'token': {'expiration': 86400},
    }


def glance(password):
    def store(name):
        return {'filesystem_store_datadir': f'/var/lib/glance/{name}'}

    return {
        'DEFAULT': {
            'enabled_backends': 'files:file',
            'enabled_import_methods': '[]',
            'image_cache_driver': 'sqlite',
        },
        'database': {'connection': mariadb.url('glance')},
        'keystone_authtoken': _authtoken(password),
        'paste_deploy': {
            'flavor': 'keystone',
            'config_file': node.BIN.parent / 'etc/glance/glance-api-paste.ini',
        },
        'glance_store': {'default_backend': 'files'},
        'files': store('images'),
        'os_glance_staging_store': store('staging'),
        'os_glance_tasks_store': store('tasks'),
    }


def placement(password):
    return {
        'placement_database': {'connection': mariadb.url('placement')},
        'keystone_authtoken': _authtoken(password),
    }


def nova(password, machine):
    """Return what every Nova service needs."""
    user = _service_user(password)
    return {
        'DEFAULT': {
            'debug': True,
            'log_options': False,
            'host': machine.name,
            'my_ip': machine.address,
            'state_path': '/var/lib/nova',
            'transport_url': TRANSPORT_URL,
            # An idle cloud costs little, and a busy machine breaks nothing.
            'report_interval': 60,
            'service_down_time': 900,
            'rpc_response_timeout': 300,
        },
        'oslo_concurrency': {'lock_path': '/run/lock'},
        'oslo_messaging_rabbit': {'heartbeat_timeout_threshold': 0},
        'oslo_messaging_notifications': {'driver': 'noop'},
        'keystone_authtoken': _authtoken(password),
        'service_user': {**user, 'send_service_user_token': True},
        'placement': user,
        'neutron': {
            **user,
            'service_metadata_proxy': True,
            'metadata_proxy_shared_secret': password,
        },
    }


def nova_control():
    return {
        'api_database': {'connection': mariadb.url('nova_api')},
        'database': {'connection': mariadb.url('nova_cell1')},
        'api': {'metadata_cache_expiration': 0},
        'conductor': {'workers': 1},
        'scheduler': {'workers': 1},
        # One test's failed build must not steer the next away from a host.
        'filter_scheduler': {'build_failure_weight_multiplier': 0},
        'quota': {'driver': 'nova.quota.NoopQuotaDriver'},
        'DEFAULT': {
            'max_local_block_devices': 26,
        },
    }


def nova_compute(host, libvirt_uri):
    return {
        'DEFAULT': {
            'compute_driver': 'serials.LibvirtDriver',
            'force_config_drive': True,
            'mkisofs_cmd': 'genisoimage',
            'resume_guests_state_on_host_boot': True,
            'shutdown_timeout': 1,
            'cpu_allocation_ratio': 32,
            'max_concurrent_live_migrations': 8,
            # The disks are sparse, and all but empty.
            'disk_allocation_ratio': 100,
            'heal_instance_info_cache_interval': -1,
            'update_resources_interval': 600,
        },
        'libvirt': {
            'connection_uri': libvirt_uri,
            'virt_type': 'qemu',
            'cpu_mode': 'none',
            'live_migration_scheme': 'tcp',
            'live_migration_inbound_addr': host.address,
        },
        'grouped_disks': {'migration_network_is_encrypted': True},
        'vnc': {'enabled': False},
    }
