"""Whether this host can run the driver, and if not, what to do.

Nova is imported only inside the checks, since it may be absent or broken.
"""

from collections.abc import Iterator
import importlib
from importlib import metadata

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.health import backup_checks
from nova_serials.health import move_checks
from nova_serials.health.results import Result
from nova_serials.host import nova_options

DRIVER = 'serials.LibvirtDriver'


def examine(config: cfg.ConfigOpts) -> Iterator[Result]:
    check, status, detail = _nova()
    yield check, status, detail
    if status == 'ok':
        yield _release()
        yield _hooks()
        yield _loading()
        yield _libvirt_bindings()
    yield _configuration(config)
    yield from move_checks.examine(config)
    yield from backup_checks.examine(config)
    if config.disk_groups.groups_file:
        from nova_serials.health import group_checks

        yield from group_checks.examine(config)


def _nova() -> Result:
    try:
        version = metadata.version('nova')
        importlib.import_module('nova_serials.virt.driver')
    except metadata.PackageNotFoundError:
        return (
            'nova',
            'failed',
            'Nova is not installed for this Python. Install nova-serials '
            'with the Python that runs nova-compute.',
        )
    except Exception as error:
        return (
            'nova',
            'failed',
            f'Nova {version} or the driver cannot be imported ({error!r}). '
            'Repair the installation, or install a supported Nova.',
        )
    return 'nova', 'ok', f'Nova {version} is installed.'


def _release() -> Result:
    from nova_serials.virt import compat

    if compat.is_supported_release():
        return 'release', 'ok', f'{compat.SUPPORTED} are supported.'
    return (
        'release',
        'failed',
        f'Nova {compat.nova_version()} is not supported. Install '
        f'{compat.SUPPORTED}, or a nova-serials that supports this one.',
    )


def _hooks() -> Result:
    from nova_serials.virt import compat
    from nova_serials.virt import driver

    try:
        compat.check_hooks(driver.LibvirtDriver)
    except exceptions.Error as error:
        return 'hooks', 'failed', str(error)
    return 'hooks', 'ok', "Nova's driver has the expected methods."


def _loading() -> Result:
    try:
        importlib.import_module('nova.virt.serials')
    except ImportError:
        return (
            'loading',
            'warning',
            'nova-compute cannot find the driver, which is not installed in '
            "Nova's directory. Start the service as nova-serials-compute.",
        )
    return 'loading', 'ok', f'Nova can load {DRIVER}.'


def _libvirt_bindings() -> Result:
    try:
        importlib.import_module('libvirt')
    except ImportError as error:
        return (
            'libvirt',
            'failed',
            f'libvirt-python cannot be imported ({error}). Install it.',
        )
    return 'libvirt', 'ok', 'libvirt-python is installed.'


def _configuration(config: cfg.ConfigOpts) -> Result:
    fix = f'Set "compute_driver = {DRIVER}" under [DEFAULT].'
    if not (config.config_file or config.config_dir):
        return (
            'configuration',
            'warning',
            'No nova.conf was found; name it with --config-file or '
            f'--config-dir. {fix}',
        )
    try:
        driver = nova_options.compute_driver(config)
        policy = config.serials.existing_instances
    except (cfg.Error, exceptions.Error) as error:
        return 'configuration', 'failed', str(error)
    if driver != DRIVER:
        return (
            'configuration',
            'failed',
            f'compute_driver is {driver or "not set"}. {fix}',
        )
    return (
        'configuration',
        'ok',
        f'The driver is enabled, and existing_instances is {policy}.',
    )
