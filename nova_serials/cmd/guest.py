from nova_serials.cmd import base


class UserData(base.Command):
    """To be written."""

    def take_action(self, args: object) -> None:
        raise NotImplementedError
