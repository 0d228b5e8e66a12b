"""``nova-serials-compute``: nova-compute, wherever Nova is installed."""

import pathlib
import sys

import nova_serials
from nova_serials.cmd import wrappers

_HELP = """\
nova-serials-compute runs nova-compute, and lets it find the driver
serials.LibvirtDriver when Nova is installed in another directory.
"nova-serials doctor" tells you whether you need it. It takes the arguments
of nova-compute, and reads the same configuration files.
"""


def main() -> None:
    wrappers.introduce(_HELP)
    try:
        # First, because it may monkey-patch the standard library.
        from nova.cmd import compute
    except ModuleNotFoundError as error:
        sys.exit(
            f'nova-serials-compute: cannot import Nova ({error}). Run it with '
            'the Python that has Nova, or add that to PYTHONPATH.'
        )
    import nova.virt

    # Nova looks for drivers in its own directory only. The shim is installed
    # beside this package, which may be somewhere else.
    site = pathlib.Path(nova_serials.__file__).parent.parent
    nova.virt.__path__.append(str(site / 'nova' / 'virt'))
    wrappers.read_files_of('nova-compute')
    compute.main()
