"""Whether this host can run the driver, and if not, what to do.

Nova is imported only inside the checks, since it may be absent or broken.
"""

from collections.abc import Iterator
import contextlib
import dataclasses
import importlib
from importlib import metadata
from typing import Literal

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.host import nova_options
from nova_serials.moves.hosts import migration_notes

DRIVER = 'serials.LibvirtDriver'


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    status: Literal['ok', 'warning', 'failed']
    detail: str


def examine(config: cfg.ConfigOpts) -> Iterator[Finding]:
    nova = _nova()
    yield nova
    if nova.status == 'ok':
        yield _release()
        yield _hooks()
        yield _loading()
        yield _libvirt_bindings()
    yield _configuration(config)
    yield from _migrations(config)
    if config.disk_groups.groups_file:
        from nova_serials.health import group_checks

        yield from (Finding(*each) for each in group_checks.examine(config))


def _nova() -> Finding:
    try:
        version = metadata.version('nova')
        importlib.import_module('nova_serials.virt.driver')
    except metadata.PackageNotFoundError:
        return Finding(
            'nova',
            'failed',
            'Nova is not installed for this Python. Install nova-serials '
            'with the Python that runs nova-compute.',
        )
    except Exception as error:
        return Finding(
            'nova',
            'failed',
            f'Nova {version} or the driver cannot be imported ({error!r}). '
            'Repair the installation, or install a supported Nova.',
        )
    return Finding('nova', 'ok', f'Nova {version} is installed.')


def _release() -> Finding:
    from nova_serials.virt import compat

    if compat.is_supported_release():
        return Finding('release', 'ok', f'{compat.SUPPORTED} are supported.')
    return Finding(
        'release',
        'failed',
        f'Nova {compat.nova_version()} is not supported. Install '
        f'{compat.SUPPORTED}, or a nova-serials that supports this one.',
    )


def _hooks() -> Finding:
    from nova_serials.virt import compat
    from nova_serials.virt import driver

    try:
        compat.check_hooks(driver.LibvirtDriver)
    except exceptions.Error as error:
        return Finding('hooks', 'failed', str(error))
    return Finding('hooks', 'ok', "Nova's driver has the expected methods.")


def _loading() -> Finding:
    try:
        importlib.import_module('nova.virt.serials')
    except ImportError:
        return Finding(
            'loading',
            'warning',
            'nova-compute cannot find the driver, which is not installed in '
            "Nova's directory. Start the service as nova-serials-compute.",
        )
    return Finding('loading', 'ok', f'Nova can load {DRIVER}.')


def _libvirt_bindings() -> Finding:
    try:
        importlib.import_module('libvirt')
    except ImportError as error:
        return Finding(
            'libvirt',
            'failed',
            f'libvirt-python cannot be imported ({error}). Install it.',
        )
    return Finding('libvirt', 'ok', 'libvirt-python is installed.')


def _migrations(config: cfg.ConfigOpts) -> Iterator[Finding]:
    # The check of the configuration has reported its errors.
    with contextlib.suppress(cfg.Error, exceptions.Error):
        notes = migration_notes.find(nova_options.instances_path(config))
        for uuid, note in notes.items():
            detail = migration_notes.describe(uuid, note)
            yield Finding('live migration', 'warning', detail)


def _configuration(config: cfg.ConfigOpts) -> Finding:
    fix = f'Set "compute_driver = {DRIVER}" under [DEFAULT].'
    if not (config.config_file or config.config_dir):
        return Finding(
            'configuration',
            'warning',
            'No nova.conf was found; name it with --config-file or '
            f'--config-dir. {fix}',
        )
    try:
        driver = nova_options.compute_driver(config)
        policy = config.serials.existing_instances
    except (cfg.Error, exceptions.Error) as error:
        return Finding('configuration', 'failed', str(error))
    if driver != DRIVER:
        return Finding(
            'configuration',
            'failed',
            f'compute_driver is {driver or "not set"}. {fix}',
        )
    return Finding(
        'configuration',
        'ok',
        f'The driver is enabled, and existing_instances is {policy}.',
    )
