"""``doctor``'s checks of the installed Nova, and of our plugins in it.

Nova is imported only inside the checks, since it may be absent or broken. That
takes seconds, so good results are kept until a file that was loaded changes.
"""

from collections.abc import Callable
from collections.abc import Iterator
import gc
import importlib
from importlib import metadata
import os
import sys

import psutil

from nova_serials import exceptions
from nova_serials.health import remembering
from nova_serials.health.results import Result
from nova_serials.host import nova_options

DRIVER = 'serials.LibvirtDriver'

_FILTER = 'nova_serials.scheduler.filters.DiskGroupFilter'
_WEIGHER = 'nova_serials.scheduler.weights.DiskGroupWeigher'
_NOVAS_FILTERS = 'available_filters = nova.scheduler.filters.all_filters'
_WHERE = "Under [filter_scheduler] in nova-scheduler's configuration"


def examine(
    compute: bool, scheduler: nova_options.Scheduler | None
) -> list[Result]:
    """:param scheduler: its options, if this is a controller."""

    def check() -> Iterator[Result]:
        yield (nova := _nova('virt.driver' if compute else 'virt.compat'))
        if nova[1] != 'ok':
            return
        yield _release()
        if compute:
            yield from (_hooks(), _loading(), _libvirt_bindings())
        if scheduler:
            yield _guarded('filter', lambda: _filter(scheduler))
            yield _guarded('weigher', lambda: _weigher(scheduler))
            yield _guarded('validators', _validators)

    def check_quickly() -> list[Result]:
        # The collector would take a large part of the time, and find little.
        gc.disable()
        try:
            with nova_options.IMPORTING:
                return list(check())
        finally:
            gc.freeze()
            gc.enable()

    if 'nova_serials.virt.compat' in sys.modules:
        # There is no time to save.
        return list(check())
    question = compute, scheduler, list(map(os.path.abspath, sys.path))
    return remembering.results(question, check_quickly, _loaded_files)


def _loaded_files() -> set[str]:
    """Return the modules and libraries, and where others could hide them."""
    named = (
        getattr(module, '__dict__', {}).get('__file__')
        for module in list(sys.modules.values())
    )
    modules = {path for path in named if isinstance(path, str)}
    maps = psutil.Process().memory_maps()
    libraries = {each.path for each in maps if '.so' in each.path}
    ours = metadata.distribution('nova-serials').files or ()
    return {
        *(*modules, *map(os.path.dirname, modules), *libraries),
        *map(os.path.abspath, sys.path),
        *(str(f.locate()) for f in ours if f.name == 'entry_points.txt'),
    }


def _nova(module: str) -> Result:
    try:
        version = metadata.version('nova')
        importlib.import_module(f'nova_serials.{module}')
    except metadata.PackageNotFoundError:
        return (
            'nova',
            'failed',
            'Nova is not installed for this Python. Install nova-serials '
            "with the Python that runs Nova's services.",
        )
    except Exception as error:
        return (
            'nova',
            'failed',
            f'Nova {version} or our plugins cannot be imported ({error!r}). '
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


def _guarded(name: str, check: Callable[[], Result]) -> Result:
    try:
        return check()
    except Exception as error:
        # oslo.utils adds a whole traceback.
        cause = str(error).partition(" (['")[0]
        return (
            name,
            'failed',
            f'Nova would not start ({cause}). Check the names in '
            '[filter_scheduler], and the installation.',
        )


def _filter(options: nova_options.Scheduler) -> Result:
    from nova_serials.scheduler import loading

    available = loading.available_filters(options.available_filters)
    enabled = list(loading.enabled_filters(options.enabled_filters))
    name = _FILTER.rpartition('.')[2]
    offer = f'add the line "available_filters = {_FILTER}"'
    if unknown := [each for each in enabled if each not in available]:
        if unknown != [name]:
            offer = f'check those names, and keep "{_NOVAS_FILTERS}"'
        return (
            'filter',
            'failed',
            'nova-scheduler would not start, since available_filters lacks '
            f'{", ".join(unknown)}. Under [filter_scheduler], {offer}.',
        )
    if any(available[each] for each in enabled):
        return 'filter', 'ok', f'{name} is enabled.'
    first = '' if any(available.values()) else f"{offer} beside Nova's, and "
    return (
        'filter',
        'warning',
        'Servers on disk groups may go to hosts where their disks do not fit. '
        f'{_WHERE}, {first}add {name} to enabled_filters.',
    )


def _weigher(options: nova_options.Scheduler) -> Result:
    from nova_serials.scheduler import loading

    if loading.has_weigher(options.weight_classes):
        return 'weigher', 'ok', f'{_WEIGHER.rpartition(".")[2]} is enabled.'
    return (
        'weigher',
        'warning',
        f'The schedulerStrategy of disk groups has no effect. {_WHERE}, add '
        f'{_WEIGHER} to weight_classes, after those that you have or '
        'nova.scheduler.weights.all_weighers.',
    )


def _validators() -> Result:
    from nova_serials.scheduler import loading

    if missing := loading.missing_validators():
        return (
            'validators',
            'failed',
            f'nova-api would not check {missing[0]} in flavors. Install '
            'nova-serials again, with the Python that runs nova-api.',
        )
    return 'validators', 'ok', 'nova-api can check our extra specs.'
