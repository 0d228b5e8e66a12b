"""What every ``nova-serials`` command shares."""

import argparse
from collections.abc import Iterable
from collections.abc import Sequence
import functools
import re
from typing import Any
from typing import NoReturn

from cliff import command
from cliff import lister
from oslo_config import cfg

from nova_serials import conf
from nova_serials import exceptions
from nova_serials.cmd import terminal


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--config-file',
        action='append',
        default=[],
        metavar='FILE',
        help="Nova's configuration file; may be repeated "
        '(default: nova.conf, where Nova looks for it)',
    )


def load_config(
    args: argparse.Namespace, config: cfg.ConfigOpts | None = None
) -> cfg.ConfigOpts:
    """Read the files that ``add_config_arguments`` asked for."""
    config = cfg.ConfigOpts() if config is None else config
    conf.register_opts(config)
    options = [f'--config-file={path}' for path in args.config_file]
    try:
        config(options, project='nova', prog='nova-compute')
    except cfg.ConfigFileParseError as error:
        # Its message ends with the line, which may hold a password.
        cause = re.split(r': [\'"]', error.msg or '')[0]
        raise exceptions.Error(
            f'Cannot parse {error.config_file}: {cause}'
        ) from None
    except (cfg.Error, OSError, UnicodeError) as error:
        raise exceptions.Error(
            f'Cannot read the configuration: {error}'
        ) from error
    return config


class Command(command.Command):
    """A command that prints no table."""

    usage_exit_code = 2

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        vars(parser)['error'] = functools.partial(
            _usage_error, parser, self.usage_exit_code
        )
        return parser


class Lister(Command, lister.Lister):
    """A listing, with lower snake case columns, whose text stays text.

    A command that has rows to show and still has to fail sets ``exit_code``.
    """

    exit_code = 0

    def run(self, parsed_args: argparse.Namespace) -> int:
        return super().run(parsed_args) or self.exit_code

    def produce_output(
        self,
        parsed_args: argparse.Namespace,
        column_names: Sequence[str],
        data: Iterable[Sequence[Any]],
    ) -> int:
        # JSON and YAML have escapes of their own.
        if parsed_args.formatter not in ('json', 'yaml'):
            data = [
                [_cell(value, parsed_args.formatter) for value in row]
                for row in data
            ]
        return super().produce_output(parsed_args, column_names, data)


def _usage_error(
    parser: argparse.ArgumentParser, code: int, message: str
) -> NoReturn:
    # argparse repeats what was typed, which may be a database URL.
    message = terminal.printable(terminal.without_passwords(message))
    parser.exit(code, f'{parser.prog}: {message}. See --help.\n')


def _cell(value: Any, formatter: str) -> Any:
    if value is None:
        return ''
    if isinstance(value, list | tuple):
        value = ', '.join(map(str, value))
    if not isinstance(value, str):
        return value
    if formatter == 'csv':
        return terminal.csv_cell(value)
    return terminal.printable(value)
