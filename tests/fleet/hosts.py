"""Which code a compute host has installed, and which it really runs."""

import json
import os
import pathlib

import nova_serials
from tests.rigs.cloud import node

RELEASED, CURRENT = 'host1', 'host2'
#: Where today's wheel is installed.
CURRENT_SITE = pathlib.Path(nova_serials.__file__).parents[1]

_WITNESS = pathlib.Path(__file__).with_name('witness')


def other(name):
    return CURRENT if name == RELEASED else RELEASED


def install(host, site):
    """Have commands, SSH and the next nova-compute use the code in a site."""
    variables = {'PYTHONPATH': str(_WITNESS)}
    if site != CURRENT_SITE:
        variables['PYTHONPATH'] += f'{os.pathsep}{site}'
        variables['PATH'] = f'{site}/bin{os.pathsep}{node.PATH}'
    log = host.log('imports')
    log.write_text('')
    host.set_variables(variables | {'WITNESS_LOG': str(log)})


def sites_used(host, command):
    """Return where each run of a command since ``install`` found our code."""
    lines = host.log('imports').read_text().splitlines()
    return {
        pathlib.Path(directory.rpartition('/nova_serials')[0])
        for run, directory in map(json.loads, lines)
        if run.startswith(command)
    }
