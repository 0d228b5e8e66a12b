"""Print the public surface of the installed nova-serials, as YAML."""

import argparse
import os
import pathlib
import sys
import tempfile

import yaml

_HEADER = '# Generated from {}; __init__.py says how. Do not edit.\n'


def describe(scratch):
    from tests.rigs.drives import ledger_policy
    from tests.unit.surface import command_line
    from tests.unit.surface import manual
    from tests.unit.surface import plugins
    from tests.unit.surface import python_names
    from tests.unit.surface import runs

    ledger_policy.install(scratch / 'policy')
    sys.path.append(str(scratch / 'policy'))
    surface = {
        'entry points': plugins.entry_points(),
        'commands': command_line.describe(),
        'runs': runs.describe(scratch),
        'options': plugins.options(),
        'extra specs': plugins.extra_specs(),
        'monitoring': plugins.monitoring(),
        'tempest': plugins.tempest(),
        'python': python_names.describe(manual.python_names()),
    }
    return yaml.safe_dump(surface, default_flow_style=None, width=200)


def describe_release(scratch):
    from tests.rigs.released import released
    from tests.unit import surface

    site = scratch / 'release'
    released.install(site)
    sys.path.insert(0, str(site))
    import nova_serials

    assert pathlib.Path(nova_serials.__file__).is_relative_to(site)
    from tests.unit.surface import mirror

    mirror.record()
    text = _HEADER.format(released.COMMIT) + describe(scratch)
    surface.RELEASED.write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        '--release',
        action='store_true',
        help="rewrite released.yaml from the release's code instead",
    )
    arguments = parser.parse_args()
    # The checkout goes last, so that it hides no installed package.
    sys.path.append(str(pathlib.Path(sys.path.pop(0)).resolve().parents[2]))
    with tempfile.TemporaryDirectory() as scratch:
        # stevedore would leave a file for each new sys.path.
        os.environ['XDG_CACHE_HOME'] = scratch
        if arguments.release:
            describe_release(pathlib.Path(scratch))
        else:
            print(describe(pathlib.Path(scratch)), end='')


if __name__ == '__main__':
    main()
