"""Guest XML generation beside stock Nova's, in one run.

    python benchmarks/guest_xml.py

Both drivers run on Nova's fake libvirt with the real qcow2 image backend, on
the same instance. Stock Nova's copy of it has no record. A sample is the CPU
time to lay out the disks and make the XML. The second ratio adds the check of
the record that each of our operations makes before it touches the guest.
"""

import pathlib
import statistics
import sys
import time
import unittest
from unittest import mock

import nova.tests.functional  # noqa: F401
from nova.virt import driver as virt_driver
from nova.virt.libvirt import blockinfo
from nova.virt.libvirt import imagebackend
import sqlalchemy

sys.path.append(str(pathlib.Path(__file__).parents[1]))

from nova_serials.virt.serials import guest_disks
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server

ROUNDS = 300
REAL_BACKEND = imagebackend.Backend.backend


class Contender:
    def __init__(self, server, host):
        self.ours = host == 'ours'
        self.driver = server.cloud.computes[host].driver
        self.instance = server.instance
        self.bdms = server.bdms
        if not self.ours:
            for key in server.record:
                del self.instance.system_metadata[key]
        self.samples = []
        self.queries = 0

    def generate(self):
        instance = self.instance
        info = virt_driver.get_block_device_info(instance, self.bdms)
        start = time.thread_time()
        if self.ours:
            guest_disks.prepare(instance, info, None)
        checked = time.thread_time()
        image_meta = instance.image_meta
        layout = blockinfo.get_disk_info('kvm', instance, image_meta, info)
        self.driver._get_guest_xml(
            instance.obj_context,
            instance,
            [],
            layout,
            image_meta,
            block_device_info=info,
        )
        end = time.thread_time()
        return end - checked, end - start


class Benchmark(fake_cloud.FakeCloud):
    def measure(self, disks):
        image = self.image()
        server = fake_server.Server.boot(
            self,
            host='ours',
            imageRef=image,
            flavorRef=self.flavor(ephemeral=disks),
            bdms=[
                fake_server.root(image),
                *[fake_server.ephemeral()] * (disks - 2),
                fake_server.swap(),
            ],
        )
        stock, ours = pair = [Contender(server, h) for h in ('stock', 'ours')]

        def count(*args):
            contender.queries += 1

        engine = sqlalchemy.engine.Engine
        with mock.patch.object(imagebackend.Backend, 'backend', REAL_BACKEND):
            for contender in pair:
                contender.generate()
            sqlalchemy.event.listen(engine, 'before_cursor_execute', count)
            for _ in range(ROUNDS):
                pair.reverse()
                for contender in pair:
                    contender.samples.append(contender.generate())
            sqlalchemy.event.remove(engine, 'before_cursor_execute', count)

        ratio, with_check = (
            statistics.median(
                mine[part] / theirs[part]
                for mine, theirs in zip(
                    ours.samples, stock.samples, strict=True
                )
            )
            for part in (0, 1)
        )
        milliseconds = statistics.median(xml for xml, _ in stock.samples) * 1e3
        print(
            f'{disks:2} disks: stock {milliseconds:.1f} ms, '
            f'ratio {ratio:.3f}, with the check {with_check:.3f}; '
            f'queries {stock.queries} and {ours.queries}',
            file=sys.__stdout__,
        )

    def runTest(self):
        self.start_host('stock', fake_cloud.STOCK)
        self.start_host('ours')
        for disks in (3, 30):
            self.measure(disks)


if __name__ == '__main__':
    unittest.main(defaultTest='Benchmark.runTest')
