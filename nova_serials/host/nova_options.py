"""Nova's configuration, for commands that also work without Nova."""

from collections.abc import Iterator
import contextlib
import functools
from importlib import metadata
import logging
import os
import socket
import threading
from typing import Any
from typing import NamedTuple

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.host.qemu import libvirt_login
from nova_serials.host.qemu.access import Cluster

LOG = logging.getLogger(__name__)

#: Held to import Nova. Its modules import each other, so one of two threads
#: could get a module that is half made.
IMPORTING = threading.RLock()

# Where distributions keep it, some by changing Nova's default.
_USUAL_STATE_PATH = '/var/lib/nova'


def default_paths(extension: str, program: str) -> list[str]:
    """Return what ``program`` reads unasked, after what the other one adds.

    The last value counts, so the other's files only fill gaps.
    """
    other = 'nova-compute' if program == 'nova-manage' else 'nova-manage'
    own: list[str] = cfg.find_config_files('nova', program, extension)
    return [
        path
        for path in cfg.find_config_files('nova', other, extension)
        # Nova's own user need not be able to read the administrator's file.
        if path not in own and os.access(path, os.R_OK)
    ] + own


class Config(cfg.ConfigOpts):
    """A configuration in which any option of Nova's is a ``$variable``.

    Importing Nova's options takes longer than most commands do, so each is
    registered only when a value refers to it. Any thread may do that.
    """

    class StrSubWrapper(cfg.ConfigOpts.StrSubWrapper):
        def __getitem__(self, key: str) -> Any:
            with self.conf.lock, self.conf.resolving(key, self.group):
                return super().__getitem__(key)

    def __init__(self) -> None:
        self.lock = threading.RLock()
        super().__init__()
        self._resolving: set[tuple[str | None, str]] = set()
        self._undeclared: set[tuple[str | None, str]] = set()

    def register_opt(self, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            return super().register_opt(*args, **kwargs)

    @contextlib.contextmanager
    def resolving(self, key: str, used_in: Any) -> Iterator[None]:
        section, name = self._define(key, getattr(used_in, 'name', used_in))
        if (section, name) in self._resolving:
            raise ValueError(f'${key} refers to itself; write the value out')
        self._resolving.add((section, name))
        try:
            options = self[section] if section else self
            if (section, name) in self._undeclared and options[name] is None:
                raise ValueError(
                    f'${key} is not set; set it, or write a "$" as "$$"'
                )
            yield
        finally:
            self._resolving.remove((section, name))

    def _define(self, key: str, used_in: str | None) -> tuple[str | None, str]:
        """Register the option that a variable means, and say which it is."""
        named, _, name = key.rpartition('.')
        sections = [named] if named else [used_in, None]
        for section in sections:
            if self._has(section, name):
                return section, name
            # Nearly every host sets this one, and so needs no default.
            if (section, name) == (None, 'state_path') and self._is_set(name):
                self.register_opt(cfg.StrOpt(name))
                return section, name
            if option := _novas_options().get((section, name)):
                self.register_opt(option, section)
                return section, name
        # It may belong to one of Nova's libraries, or Nova is not here.
        self.register_opt(cfg.StrOpt(name), section)
        self._undeclared.add((section, name))
        return section, name

    def _is_set(self, name: str) -> bool:
        """oslo.config has no public way to ask before it is registered."""
        assert self._namespace
        try:
            self._namespace._get_value([(None, name)])
        except KeyError:
            return False
        return True

    def _has(self, section: str | None, name: str) -> bool:
        if section is None:
            return name in self
        return section in self and name in self[section]


@functools.cache
def _novas_options() -> dict[tuple[str | None, str], cfg.Opt]:
    try:
        (entry_point,) = metadata.entry_points(
            group='oslo.config.opts', name='nova.conf'
        )
        with IMPORTING:
            listed = entry_point.load()()
    except Exception as error:
        # "doctor" must get far enough to report a Nova that is broken.
        LOG.debug("Cannot import Nova's options: %r", error)
        listed = [('DEFAULT', _usual_options())]
    found = {}
    for group, options in listed:
        name = getattr(group, 'name', group)
        section = None if name == 'DEFAULT' else name
        found.update({(section, option.dest): option for option in options})
    return found


def _usual_options() -> list[cfg.Opt]:
    from oslo_utils import netutils

    defaults = {
        'host': socket.gethostname(),
        'instances_path': '$state_path/instances',
        'my_block_storage_ip': '$my_ip',
        'my_ip': netutils.get_my_ipv4(),
        'my_shared_fs_storage_ip': '$my_ip',
        'state_path': _USUAL_STATE_PATH,
    }
    return [cfg.StrOpt(name, default=text) for name, text in defaults.items()]


def compute_driver(config: cfg.ConfigOpts) -> str | None:
    return _get(config, cfg.StrOpt('compute_driver')) or None


def has_api_database(config: cfg.ConfigOpts) -> bool:
    """Some packages leave a SQLite file in the nova.conf of every host."""
    try:
        url = _get(config, cfg.StrOpt('connection'), 'api_database')
    except exceptions.Error:
        # It is set. The error would quote what follows a "$" in a password.
        return True
    return bool(url) and not url.startswith('sqlite')


class Scheduler(NamedTuple):
    """None stands for Nova's default."""

    available_filters: list[str] | None
    enabled_filters: list[str] | None
    weight_classes: list[str] | None


def scheduler(config: cfg.ConfigOpts) -> Scheduler:
    options = (
        cfg.MultiStrOpt('available_filters'),
        cfg.ListOpt('enabled_filters'),
        cfg.ListOpt('weight_classes'),
    )
    return Scheduler(*(_get(config, o, 'filter_scheduler') for o in options))


def host(config: cfg.ConfigOpts) -> str:
    return str(_get(config, cfg.StrOpt('host', default=socket.gethostname())))


def instances_path(config: cfg.ConfigOpts) -> str:
    option = cfg.StrOpt('instances_path', default='$state_path/instances')
    path = str(_get(config, option))
    # Nova's own default is inside its package, where few deployments have it.
    names = ('instances_path', 'state_path', 'pybasedir')
    sources = [config.get_location(name) for name in names if name in config]
    is_default = all(
        source and source.location == cfg.Locations.opt_default
        for source in sources
    )
    if is_default and not os.path.isdir(path):
        return f'{_USUAL_STATE_PATH}/instances'
    return path


def encrypts(config: cfg.ConfigOpts) -> bool:
    option = cfg.BoolOpt('enabled', default=False)
    return bool(_get(config, option, 'ephemeral_storage_encryption'))


def images_type(config: cfg.ConfigOpts) -> str:
    option = cfg.StrOpt('images_type', default='default')
    return str(_get(config, option, 'libvirt'))


def ceph(config: cfg.ConfigOpts) -> tuple[Cluster, str]:
    """Return Nova's cluster, and the pool that Nova keeps for itself."""
    conf, user, secret_uuid, pool = (
        _get(config, option, 'libvirt') or ''
        for option in (
            cfg.StrOpt('images_rbd_ceph_conf', default=''),
            cfg.StrOpt('rbd_user'),
            cfg.StrOpt('rbd_secret_uuid'),
            cfg.StrOpt('images_rbd_pool', default='rbd'),
        )
    )
    return Cluster(conf, user, secret_uuid), pool


def libvirt_uri(config: cfg.ConfigOpts) -> str:
    uri = _get(config, cfg.StrOpt('connection_uri'), 'libvirt')
    return libvirt_login.as_nova(uri or 'qemu:///system')


def _get(
    config: cfg.ConfigOpts, option: cfg.Opt, section: str | None = None
) -> Any:
    with contextlib.suppress(cfg.DuplicateOptError):
        config.register_opt(option, section)
    try:
        return (config[section] if section else config)[option.dest]
    except (cfg.Error, ValueError) as error:
        raise exceptions.Error(
            f'Cannot read the configuration: {error}'
        ) from error
