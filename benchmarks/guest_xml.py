"""Guest XML generation beside stock Nova's.

Both drivers run on Nova's fake libvirt with the real qcow2 image backend, on
the same instance. Stock Nova's copy of it has no record. A sample is the CPU
time to lay out the disks and make the XML. The second ratio adds the check of
the record that each of our operations makes before it touches the guest.
"""

import operator
import time
from unittest import mock

import nova.tests.functional  # noqa: F401
from nova.virt import driver as virt_driver
from nova.virt.libvirt import blockinfo
from nova.virt.libvirt import imagebackend
import sqlalchemy

from benchmarks.harness import places
from nova_serials.virt.serials import guest_disks
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server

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


def compare(cloud, case, disks, rounds):
    image = cloud.image()
    server = fake_server.Server.boot(
        cloud,
        host='ours',
        imageRef=image,
        flavorRef=cloud.flavor(ephemeral=disks),
        bdms=[
            fake_server.root(image),
            *[fake_server.ephemeral()] * (disks - 2),
            fake_server.swap(),
        ],
    )
    stock, ours = pair = [Contender(server, h) for h in ('stock', 'ours')]

    def count(*args):
        contender.queries += 1

    engine, times = sqlalchemy.engine.Engine, {}
    with mock.patch.object(imagebackend.Backend, 'backend', REAL_BACKEND):
        for contender in pair:
            contender.generate()
        sqlalchemy.event.listen(engine, 'before_cursor_execute', count)
        for _ in range(rounds):
            pair.reverse()
            for contender in pair:
                times[contender] = contender.generate()
            xml, checked = map(operator.truediv, times[ours], times[stock])
            case.add(stock=times[stock][0], xml=xml, xml_and_check=checked)
        sqlalchemy.event.remove(engine, 'before_cursor_execute', count)

    case.report_medians('stock')
    case.report_medians('xml', 'xml_and_check', unit='vs_stock')
    case.report('queries', ours.queries)
    case.report('stock_queries', stock.queries)


def on_two_hosts(cloud, bench):
    cloud.start_host('stock', fake_cloud.STOCK)
    cloud.start_host('ours')
    for disks in bench.size((3, 30), (3,)):
        compare(cloud, bench.case(disks, 'disks'), disks, bench.rounds(300))


def measure(bench):
    places.in_nova(fake_cloud.FakeCloud, on_two_hosts, bench)
