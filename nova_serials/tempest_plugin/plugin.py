"""What Tempest loads through the ``tempest.test_plugins`` entry point."""

import pathlib

from oslo_config import cfg
from tempest.test_discover import plugins

_GROUP = 'service_available'
_AVAILABLE = cfg.BoolOpt(
    'nova_serials',
    default=True,
    help='Whether the compute hosts run the nova-serials driver.',
)


class Plugin(plugins.TempestPlugin):
    def load_tests(self) -> tuple[str, str]:
        package = pathlib.Path(__file__).parent
        return str(package), str(package.parents[1])

    def register_opts(self, conf: cfg.ConfigOpts) -> None:
        conf.register_opt(_AVAILABLE, group=_GROUP)

    def get_opt_lists(self) -> list[tuple[str, list[cfg.Opt]]]:
        return [(_GROUP, [_AVAILABLE])]
