"""Whether this host is set up for its part, and if not, what to do."""

from collections.abc import Callable
from collections.abc import Iterator
import functools
from importlib import util

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.health import backup_checks
from nova_serials.health import move_checks
from nova_serials.health import nova_checks
from nova_serials.health import results
from nova_serials.health.nova_checks import DRIVER
from nova_serials.health.results import Result
from nova_serials.host import nova_options


def examine(
    config: cfg.ConfigOpts, scheduler_config: Callable[[], cfg.ConfigOpts]
) -> Iterator[Result]:
    """:param scheduler_config: reads the files that nova-scheduler would."""
    try:
        scheduler = None
        if nova_options.has_api_database(config):
            scheduler = nova_options.scheduler(scheduler_config())
        # Some installers name the driver on controllers too.
        driver = nova_options.compute_driver(config)
        compute = not scheduler or bool(driver and util.find_spec('libvirt'))
    except exceptions.Error as error:
        yield 'configuration', 'failed', str(error)
        return
    if not compute:
        yield from nova_checks.examine(compute, scheduler)
        lacking = 'libvirt-python' if driver else 'compute_driver'
        yield (
            'configuration',
            'ok',
            'This host was checked as a controller, since it has an API '
            f'database and no {lacking}.',
        )
        return
    checks = [move_checks.examine, backup_checks.examine]
    if config.disk_groups.groups_file:
        from nova_serials.health import group_checks

        checks.append(group_checks.examine)
    # They wait for drives and programs, while this thread imports Nova.
    begun = [results.begin(functools.partial(c, config)) for c in checks]
    yield from nova_checks.examine(compute, scheduler)
    yield _configuration(config)
    for each in begun:
        yield from each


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
