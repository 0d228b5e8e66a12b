"""A node that runs Nova's services, each with settings of its own."""

from tests.rigs.cloud import node
from tests.rigs.cloud import settings

NOVA_CONF = '/etc/nova/nova.conf'
# What a service logs once it takes calls from the message queue.
_READY = b'Join ServiceGroup membership'


class NovaNode(node.Node):
    def configure(self, extra):
        """Add to nova.conf, for services that start later. The last wins."""
        with self.path(NOVA_CONF).open('a') as file:
            file.write(settings.render(extra))

    def restart(self, service, extra=None, until=_READY):
        """Start a Nova service again, and wait until it logs a text.

        ``extra`` overrides nova.conf for this service, until its next restart.
        """
        self.stop(service)
        own_file = f'/etc/nova/{service}.conf'
        self.write(own_file, settings.render(extra or {}))
        log = self.log(service)
        log.touch()
        earlier = log.stat().st_size
        self.start(
            service,
            *self.program(service),
            *('--config-file', NOVA_CONF, '--config-file', own_file),
        )
        self.wait_until_ready(
            service, lambda: _has_logged(log, earlier, until)
        )

    def program(self, service):
        return [service]

    def wait_until_ready(self, service, has_joined):
        self.wait_for(service, has_joined)


def _has_logged(log, offset, text):
    with log.open('rb') as file:
        file.seek(offset)
        return text in file.read()
