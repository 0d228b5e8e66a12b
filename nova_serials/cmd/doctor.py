"""``nova-serials doctor``."""

import argparse
import dataclasses
from typing import Any

from nova_serials.cmd import base
from nova_serials.health import doctor


class Doctor(base.Lister):
    """Check that this host is set up correctly, and say what to do if not.

    Exits with 1 if any check has failed.
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        base.add_config_arguments(parser)
        return parser

    def take_action(
        self, parsed_args: argparse.Namespace
    ) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        findings = list(doctor.examine(base.load_config(parsed_args)))
        if any(finding.status == 'failed' for finding in findings):
            self.exit_code = 1
        return (
            ('check', 'status', 'detail'),
            [dataclasses.astuple(finding) for finding in findings],
        )
