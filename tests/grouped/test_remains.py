"""``disk recover`` removes what a server has left with no journal entry."""

import json
import os
import shutil
import uuid

import nova.conf
from oslo_concurrency import processutils
import pytest

from nova_serials.groups import spec
from nova_serials.servers import disk_lists
from tests.rigs.nova import grouped_cloud

CONF = nova.conf.CONF


class RemainsTest(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[1200])
        self.server = self.boot(self.grouped_flavor(root_in='fast'))
        self.server.write(b'mine')
        self.own = self.volumes()
        self.home = f'{CONF.instances_path}/{self.server.id}'

    def leave(self, server, directory=None, host='host1'):
        disk = spec.VolumeSpec(f'nova-{server}-0123abcd-disk', 'fast', 8 << 20)
        self.drives[host].door.ensure(disk)
        if directory:
            disk_lists.save(directory, {'disk': disk})

    def recover(self, server, *flags, host='host1', code=0):
        config = self.directory / 'host.conf'
        config.write_text(
            f'[DEFAULT]\nhost={host}\ninstances_path={CONF.instances_path}'
        )
        out, err = processutils.execute(
            *(self.receiver[0], 'disk', 'recover', server, *flags),
            *('-f', 'json', f'--config-file={config}'),
            check_exit_code=[code],
        )
        return json.loads(out) if out else err

    def test_what_was_left_goes_on_the_operators_word(self):
        self.assertIn('No move of', self.recover(self.server.id, code=1))
        stranger = str(uuid.uuid4())
        left = [f'{self.home}_resize', f'{CONF.instances_path}/{stranger}']
        self.leave(self.server.id, left[0])
        self.leave(stranger, left[1])

        self.assertTrue(self.recover(stranger, code=1)['needs_consent'])
        self.assertEqual(3, len(self.volumes()))
        self.recover(stranger, '--yes')
        self.recover(self.server.id, '--yes')

        self.assertEqual(self.own, self.volumes())
        self.assertEqual([], list(filter(os.path.exists, left)))
        self.server.hard_reboot()
        self.assertEqual(b'mine', self.server.read())

    @pytest.mark.periodic
    def test_a_directory_that_was_set_aside_is_put_back(self):
        self.server.domain.destroy()
        shutil.move(self.home, f'{self.home}_resize')
        os.mkdir(self.home)

        self.recover(self.server.id, '--yes')

        self.assertTrue(disk_lists.exists(self.home))
        self.server.hard_reboot()
        self.assertEqual(b'mine', self.server.read())

    @pytest.mark.periodic
    def test_a_directory_that_its_host_shares_stays(self):
        self.add_host('host2', fast=[100])
        self.leave(self.server.id, host='host2')

        plan = self.recover(self.server.id, '--yes', host='host2')

        self.assertEqual(["erase the server's volumes here"], plan['steps'])
        self.assertEqual([], self.volumes('host2'))
        self.assertTrue(disk_lists.exists(self.home))
