"""The privsep context. Root calls its entry points directly."""

import os

from oslo_config import cfg
from oslo_privsep import capabilities
from oslo_privsep import priv_context

_SECTION = 'nova_serials_privsep'

CONTEXT = priv_context.PrivContext(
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
    ],
)
CONTEXT.set_client_mode(os.geteuid() != 0)

# An erase keeps a thread for minutes, and the default is one for each CPU.
cfg.CONF.set_default('thread_pool_size', 64, group=_SECTION)
