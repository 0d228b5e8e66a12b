"""A few of Nova's own options, for commands that do not import Nova."""

import contextlib
from typing import Any

from oslo_config import cfg

from nova_serials import exceptions


def instances_path(config: cfg.ConfigOpts) -> str:
    # Nova's own default is inside its package, where no deployment has it.
    _get(config, cfg.StrOpt('state_path', default='/var/lib/nova'))
    option = cfg.StrOpt('instances_path', default='$state_path/instances')
    return str(_get(config, option))


def encrypts(config: cfg.ConfigOpts) -> bool:
    option = cfg.BoolOpt('enabled', default=False)
    return bool(_get(config, option, 'ephemeral_storage_encryption'))


def images_type(config: cfg.ConfigOpts) -> str:
    option = cfg.StrOpt('images_type', default='default')
    return str(_get(config, option, 'libvirt'))


def root_helper(config: cfg.ConfigOpts) -> list[str]:
    if _get(config, cfg.BoolOpt('disable_rootwrap'), 'workarounds'):
        return ['sudo']
    option = cfg.StrOpt('rootwrap_config', default='/etc/nova/rootwrap.conf')
    return ['sudo', 'nova-rootwrap', _get(config, option)]


def _get(
    config: cfg.ConfigOpts, option: cfg.Opt, section: str | None = None
) -> Any:
    with contextlib.suppress(cfg.DuplicateOptError):
        config.register_opt(option, section)
    try:
        return (config[section] if section else config)[option.dest]
    except cfg.Error as error:
        raise exceptions.Error(
            f'Cannot read the configuration: {error}'
        ) from error
