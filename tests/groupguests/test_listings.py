"""The listings name a real domain's server, and outlast a hung libvirt."""

import json
import os
import pathlib
import signal
import subprocess
import sys

from tests.groupguests import writing

NAME = '=1+1, b=<x> & "\N{LATIN SMALL LETTER E WITH ACUTE}"'


def test_a_volume_has_its_servers_name_if_libvirt_answers(host):
    server = host.boot(host.upload(writing.IMAGE))
    host.api.put_server(server.id, {'server': {'name': NAME}})
    server.act('reboot', {'type': 'HARD'})

    def run(line, *more):
        program = pathlib.Path(sys.executable).with_name('nova-serials')
        return subprocess.run(
            [program, *host.arguments(*line.split(), *more)],
            capture_output=True,
            check=True,
            text=True,
            timeout=120,
        )

    def servers(result):
        rows = json.loads(result.stdout)
        ours = (row for row in rows if row['server'] == server.id)
        return [row['server_name'] for row in ours]

    listed = run('volume list -f json')
    assert (servers(listed), listed.stderr) == ([NAME], '')
    assert '"\'=1+1' in run('volume list -f csv').stdout
    (drive,) = json.loads(run('group show fast -f json').stdout)
    quoted = json.dumps(NAME, ensure_ascii=False)
    assert f'a={server.id} {quoted}' in drive['servers']
    # With no host in its configuration, the command asks libvirt.
    extended = run('volume extend --size=1G -f json', NAME, 'disk')
    assert json.loads(extended.stdout)['server'] == server.id

    libvirtd = int((host.daemon.directory / 'run/libvirtd.pid').read_text())
    os.kill(libvirtd, signal.SIGSTOP)
    try:
        listed = run('volume list -f json')
    finally:
        os.kill(libvirtd, signal.SIGCONT)
    assert servers(listed) == [None]
    assert 'no answer in' in listed.stderr
