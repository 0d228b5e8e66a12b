"""``nova-serials doctor``."""

import argparse
import dataclasses

from nova_serials.cmd import base
from nova_serials.cmd import tables
from nova_serials.health import doctor


class Doctor(base.Lister):
    """Check that this host is set up correctly, and say what to do if not.

    Exits with 1 if any check has failed.
    """

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        findings = list(doctor.examine(base.load_config(args)))
        if any(finding.status == 'failed' for finding in findings):
            self.exit_code = 1
        return (
            ('check', 'status', 'detail'),
            [dataclasses.astuple(finding) for finding in findings],
        )
