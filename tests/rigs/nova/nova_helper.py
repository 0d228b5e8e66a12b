"""Nova's privileged helper, in a process of its own, as on a real host.

There it has few capabilities, and knows nothing that nova-compute has loaded.
"""

import functools
import pathlib
import sys

import nova.conf
import nova.privsep


@functools.cache
def start():
    """Start it once. It ends with this process."""
    helper = pathlib.Path(sys.executable).with_name('privsep-helper')
    option = 'helper_command'
    context = nova.privsep.sys_admin_pctxt
    nova.conf.CONF.set_override(option, str(helper), context.cfg_section)
    context.start()
    nova.conf.CONF.clear_override(option, context.cfg_section)
