"""tools/demo --groups: the same guest, with its ephemerals on a RAW group."""

import contextlib
import json
import os
import tempfile

from nova_serials.flavors import flavor_specs
from nova_serials.groups import naming
from tests.demo import scenario
from tests.rigs.kernel import kernel_package

GROUP = 'fast'
_DRIVES_MIB = (4096, 4200)


def extra_specs():
    """Return what ``nova-serials flavor specs`` prints for the demo."""

    def mib(kind):
        return sum(d.size_mb for d in scenario.DISKS if d.kind == kind)

    return flavor_specs.parse(
        {'disk_group:ephemeral': GROUP},
        mib('root') >> 10,
        mib('ephemeral') >> 10,
        mib('swap'),
    ).specs()


@contextlib.contextmanager
def drives():
    """Yield a host with the group on loop devices, and Nova's settings."""
    # Here, so that the plain demo loads nothing ahead of eventlet's patches.
    from tests.rigs.drives import loop_devices

    if os.geteuid() != 0:
        raise kernel_package.RigError('loop devices need root; use sudo')
    with (
        tempfile.TemporaryDirectory(prefix='serials-') as scratch,
        loop_devices.Host(scratch) as host,
    ):
        disks = [host.add_disk(mib) for mib in _DRIVES_MIB]
        host.write_groups(**{GROUP: ('RAW', disks)})
        yield (
            host,
            {
                'disk_groups': host.options,
                'grouped_disks': {'links_path': f'{scratch}/links'},
                'replicas': {'state_path': scratch},
            },
        )


def run(progress):
    """Return both boots' Sightings, and what the group then holds."""
    progress(f'Making the RAW group "{GROUP}" of two loop devices')
    with drives() as (host, settings):
        boots = scenario.run(progress, settings, extra_specs())
        volumes = json.loads(host.cli('volume', 'list', '-f', 'json')[1])
        columns = ('-c', 'disk', '-c', 'layout', '-c', 'volumes')
        layout = host.cli('group', 'show', GROUP, *columns, '-f', 'value')[1]
    held = sorted(naming.owner_of(v['name']).disk for v in volumes)
    if held != ['disk.eph0', 'disk.eph1']:
        raise kernel_package.RigError(f'the group holds {held}')
    return *boots, {
        'extra_specs': extra_specs(),
        'volumes': volumes,
        'layout': layout.splitlines(),
    }


def describe(group):
    specs = [f'  {key}={value}' for key, value in group['extra_specs'].items()]
    layout = [f'  {line}' for line in group['layout']]
    return '\n'.join(
        [
            "\nThe flavor's extra specs:",
            *specs,
            f'\nThe drives of the group "{GROUP}":',
            *layout,
        ]
    )
