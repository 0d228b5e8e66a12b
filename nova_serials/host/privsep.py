"""The privsep context, which only ``volumes/channel.py`` uses."""

from oslo_config import cfg
from oslo_privsep import capabilities
from oslo_privsep import priv_context

_SECTION = 'nova_serials_privsep'


class _Context(priv_context.PrivContext):  # type: ignore[misc,unused-ignore]
    def helper_command(self, sockpath: str) -> list[str]:
        """The helper reads our options itself, so it needs Nova's files."""
        argv: list[str] = super().helper_command(sockpath)
        # oslo.privsep names them only in its own default command.
        if self.conf.helper_command:
            argv += config_arguments()
        return argv


def config_arguments() -> list[str]:
    """Name the configuration files that this process has read."""
    return [
        *(f'--config-file={path}' for path in cfg.CONF.config_file),
        *(f'--config-dir={path}' for path in cfg.CONF.config_dir or ()),
    ]


CONTEXT = _Context(
    'nova_serials',
    cfg_section=_SECTION,
    pypath=f'{__name__}.CONTEXT',
    capabilities=[
        capabilities.CAP_CHOWN,
        capabilities.CAP_DAC_OVERRIDE,
        capabilities.CAP_DAC_READ_SEARCH,
        capabilities.CAP_FOWNER,
        capabilities.CAP_SYS_ADMIN,
        # To see which process has a device open.
        capabilities.CAP_SYS_PTRACE,
        # To see in the kernel's log that a guest's write has failed.
        capabilities.CAP_SYSLOG,
    ],
)

# Each drive's eraser keeps a thread, and the default is one for each CPU.
cfg.CONF.set_default('thread_pool_size', 256, group=_SECTION)
