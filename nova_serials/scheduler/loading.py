"""What Nova's own loaders make of our plugins, for ``doctor``.

Options that are not set are None. Nova raises its own errors.
"""

from collections.abc import Iterable
from collections.abc import Sequence
import importlib

import nova.conf
from nova.scheduler import filters as nova_filters
from nova.scheduler import weights as nova_weights

from nova_serials.scheduler import filters
from nova_serials.scheduler import tag_validators
from nova_serials.scheduler import validators
from nova_serials.scheduler import weights

CONF = nova.conf.CONF


def available_filters(paths: Sequence[str] | None) -> dict[str, bool]:
    """Tell of each name whether it is our filter, or a subclass."""
    classes = nova_filters.HostFilterHandler().get_matching_classes(
        CONF.filter_scheduler.available_filters if paths is None else paths
    )
    return {
        c.__name__: issubclass(c, filters.DiskGroupFilter) for c in classes
    }


def enabled_filters(names: Sequence[str] | None) -> Iterable[str]:
    default: list[str] = CONF.filter_scheduler.enabled_filters
    return default if names is None else names


def has_weigher(paths: Sequence[str] | None) -> bool:
    classes = nova_weights.HostWeightHandler().get_matching_classes(
        paths or ()
    )
    return any(issubclass(each, weights.DiskGroupWeigher) for each in classes)


def missing_validators() -> list[str]:
    # The import loads the plugins.
    api = importlib.import_module('nova.api.validation.extra_specs.validators')
    ours = (*validators.register(), *tag_validators.register())
    return [each.name for each in ours if each.name not in api.VALIDATORS]
