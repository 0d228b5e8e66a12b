"""Configuration options: one module for each section of nova.conf."""

import importlib
import pkgutil

from oslo_config import cfg


def list_opts() -> list[tuple[cfg.OptGroup, list[cfg.Opt]]]:
    """Return every section's options, as oslo-config-generator asks."""
    sections = (
        importlib.import_module(f'{__name__}.{module.name}')
        for module in pkgutil.iter_modules(__path__)
    )
    return [(section.GROUP, section.OPTS) for section in sections]


def register_opts(conf: cfg.ConfigOpts) -> None:
    for group, opts in list_opts():
        conf.register_group(group)
        conf.register_opts(opts, group=group)
