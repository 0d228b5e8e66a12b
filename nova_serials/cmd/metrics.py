from nova_serials.cmd import base


class Metrics(base.Command):
    """To be written."""

    def take_action(self, args: object) -> None:
        raise NotImplementedError
