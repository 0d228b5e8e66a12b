"""Commands on a host take a server's name, which its tenant has chosen."""

import json
import subprocess

from tests.rigs.nova import grouped_cloud

EPHEMERAL = 'disk.eph0'
ELSEWHERE = 'cccccccc-3333-4333-8333-333333333333'


class ServerNamesTest(grouped_cloud.GroupedCloud):
    def run_command(self, *argv, code=0):
        host = self.directory / 'host.conf'
        host.write_text('[DEFAULT]\nhost = host1\n')
        files = (
            *(self.drives['host1'].config_file, host),
            self.directory / 'instances.conf',
        )
        done = subprocess.run(
            [
                *(self.receiver[0], *argv, '--format=json'),
                *(f'--config-file={file}' for file in files),
            ],
            capture_output=True,
            text=True,
        )
        self.assertEqual(code, done.returncode, done.stderr)
        return done.stderr if code else json.loads(done.stdout)

    def rename(self, server, name):
        self.api.put_server(server.id, {'server': {'name': name}})

    def test_a_name_leads_to_one_server_and_an_id_only_to_its_own(self):
        self.add_host(fast=[3200])
        flavor = self.grouped_flavor(ephemeral=1, ephemeral_in='fast')
        # The last one has room to grow into.
        theirs, ours = (self.boot(flavor, name='db') for _ in range(2))
        extend = ('volume', 'extend', '--size=1030M')

        said = self.run_command(*extend, 'db', EPHEMERAL, code=1)
        self.assertIn(', '.join(sorted((ours.id, theirs.id))), said)

        # The domain still has the old name.
        self.rename(theirs, ELSEWHERE)
        grown = self.run_command(*extend, 'db', EPHEMERAL)
        self.assertEqual(ours.id, grown['server'])
        self.assertEqual({EPHEMERAL: 1030}, ours.sizes)

        said = self.run_command('volume', 'move', 'db', 'disk', code=1)
        self.assertIn(f'give one of these: {EPHEMERAL}', said)
        said = self.run_command(*extend, ELSEWHERE, EPHEMERAL, code=1)
        self.assertIn('no grouped disk on this host', said)
        restore = ('backup', 'restore', ELSEWHERE, '--yes')
        self.assertIn('has no server', self.run_command(*restore, code=1))
        self.assertEqual({EPHEMERAL: 1024}, theirs.sizes)
