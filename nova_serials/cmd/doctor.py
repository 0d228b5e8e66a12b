"""``nova-serials doctor``."""

import argparse

from nova_serials.cmd import base
from nova_serials.cmd import tables
from nova_serials.health import doctor


class Doctor(base.Lister):
    """Check that this host is set up correctly, and say what to do if not.

    Exits with 1 if any check has failed.
    """

    views = (tables.View('check status detail', wrapped='detail'),)

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        results = list(
            doctor.examine(
                base.load_config(args),
                lambda: base.load_config(args, like='nova-scheduler'),
            )
        )
        if any(status == 'failed' for _, status, _ in results):
            self.exit_code = 1
        return ('check', 'status', 'detail'), results
