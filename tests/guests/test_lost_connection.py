"""nova-compute outlives libvirtd."""

from tests.rigs.guests import real_guests  # isort: skip

import contextlib
import threading

from nova import exception

from tests.rigs.guests import libvirtd


def test_libvirtd_dies_while_nova_tests_its_connection(short_tmp_path):
    with (
        libvirtd.Libvirtd(short_tmp_path, respawn=True) as daemon,
        real_guests.running(short_tmp_path, daemon.uri) as cloud,
    ):
        host = cloud.compute.driver._host

        def connect():
            with contextlib.suppress(exception.HypervisorUnavailable):
                host.get_connection()

        caller = threading.Thread(target=connect, daemon=True)
        daemon.freeze()
        caller.start()
        caller.join(0.5)
        assert caller.is_alive()

        daemon.crash()

        caller.join(60)
        assert not caller.is_alive()
        assert host.list_instance_domains() == []
