"""What every ``nova-serials`` command shares."""

import argparse
from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Sequence
import copy
import functools
import logging
import re
import shutil
from typing import Any
from typing import NoReturn

from cliff import command
from cliff import lister
from cliff import show
from oslo_config import cfg

from nova_serials import conf
from nova_serials import exceptions
from nova_serials.cmd import tables
from nova_serials.cmd import terminal
from nova_serials.host import nova_options

LOG = logging.getLogger(__name__)

SERVER_HELP = "the server's name or id"
_CONFIG_FLAGS = {
    '--config-file': (
        'FILE',
        "one of Nova's configuration files (default: nova.conf, "
        'nova-compute.conf and nova-manage.conf, where Nova looks for them)',
    ),
    '--config-dir': (
        'DIR',
        'a directory whose *.conf files are read in order of name (default: '
        'nova.conf.d and the like). Both options may be repeated, and the '
        'last value that is read counts',
    ),
}


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Gather oslo.config's arguments, in their order, in ``config_file``."""

    def add(*flags: str, meaning: str, **details: Any) -> None:
        parser.add_argument(
            *flags,
            action='append',
            default=[],
            dest='config_file',
            type=lambda path: f'{meaning}={path}',
            **details,
        )

    for flag, (metavar, text) in _CONFIG_FLAGS.items():
        add(flag, meaning=flag, metavar=metavar, help=text)
    # As abbreviations these would be ambiguous, and scripts use them.
    short = ('--conf', '--confi', '--config', '--config-')
    add(*short, meaning='--config-file', help=argparse.SUPPRESS)


def split_config_arguments(argv: list[str]) -> tuple[list[str], list[str]]:
    """Return the configuration's arguments at the start, and the rest."""
    end = 0
    while end < len(argv) and argv[end].partition('=')[0] in _CONFIG_FLAGS:
        end += 1 if '=' in argv[end] else 2
    return argv[:end], argv[end:]


def load_config(
    args: argparse.Namespace,
    config: cfg.ConfigOpts | None = None,
    like: str = 'nova-compute',
) -> cfg.ConfigOpts:
    """Read the files that ``add_config_arguments`` asked for.

    :param like: the program of Nova's whose default files win.
    """
    config = nova_options.Config() if config is None else config
    conf.register_opts(config)
    try:
        config(
            args.config_file,
            project='nova',
            default_config_files=nova_options.default_paths('.conf', like),
            default_config_dirs=nova_options.default_paths('.conf.d', like),
        )
    except cfg.ConfigFileParseError as error:
        # Its message ends with the line, which may hold a password.
        cause = re.split(r': [\'"]', error.msg or '')[0]
        if r'\ufeff' in (error.msg or ''):
            cause = 'Nova cannot read a byte order mark; save it without one'
        raise exceptions.Error(
            f'Cannot parse {error.config_file}: {cause}'
        ) from None
    except UnicodeDecodeError as error:
        raise exceptions.Error(
            f'A configuration file is not {error.encoding.upper()} text, '
            'which this locale expects. Save it as UTF-8, and use a UTF-8 '
            'locale such as LC_ALL=C.UTF-8.'
        ) from None
    except (cfg.Error, OSError, UnicodeError) as error:
        raise exceptions.Error(
            f'Cannot read the configuration: {error}'
        ) from error
    return config


def whole_number(least: int, most: int) -> Callable[[str], int]:
    """Return the ``type`` of an argument."""

    def parse(text: str) -> int:
        match = re.fullmatch(r'\+?0*([0-9]{1,20})', text.strip())
        if not (match and least <= int(match[1]) <= most):
            raise argparse.ArgumentTypeError(
                f'give a whole number from {least} to {most}'
            )
        return int(match[1])

    return parse


def tell(args: argparse.Namespace, text: str) -> None:
    """Tell a person what was done, in the past tense.

    It goes to standard error, since scripts read standard output. A program
    that asks for a format has its answer there, and is told nothing more.
    """
    if getattr(args, 'formatter', 'table') == 'table':
        LOG.warning('%s', text)


class _HelpFormatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        fill = super()._fill_text
        return '\n\n'.join(fill(p, width, indent) for p in text.split('\n\n'))


class Command(command.Command):
    """A command that prints no table."""

    usage_exit_code = 2

    def get_epilog(self) -> str:
        """cliff would read every installed package, to name a plugin."""
        return ''

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        # Keep the paragraphs of the class's docstring.
        parser.formatter_class = _HelpFormatter
        vars(parser)['error'] = functools.partial(
            _usage_error, parser, self.usage_exit_code
        )
        self.add_arguments(parser)
        return parser

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """By default, a command takes Nova's configuration files."""
        add_config_arguments(parser)


class Lister(Command, lister.Lister):
    """A listing, with lower snake case columns, whose text stays text.

    A command that has rows to show and still has to fail sets ``exit_code``.
    """

    exit_code = 0
    #: The last one counts whose option is given, or that has none.
    views: Sequence[tables.View]

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        self._formatter_group.add_argument(
            '--long',
            action='store_true',
            help='show every column in the table, as the other formats do',
        )
        return parser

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
        if parsed_args.formatter != 'table':
            return super().produce_output(parsed_args, column_names, data)
        *_, view = (
            each
            for each in self.views
            if not each.option or getattr(parsed_args, each.option)
        )
        rows = list(data)
        # After a failure, there may be rows that were not seen.
        if not rows and view.empty and not self.exit_code:
            tell(parsed_args, view.empty)
        if parsed_args.long or parsed_args.columns:
            return super().produce_output(parsed_args, column_names, rows)
        if rows or parsed_args.print_empty:
            self._show(parsed_args, view, (column_names, rows))
        return 0

    def _show(
        self, args: argparse.Namespace, view: tables.View, table: tables.Table
    ) -> None:
        args = copy.copy(args)
        args.columns = view.columns.split()
        names, rows = table
        places = list(map(names.index, args.columns))
        fitted = tables.fit(
            (args.columns, [[row[at] for at in places] for row in rows]),
            view.wrapped.split(),
            _width(self, args),
        )
        # --sort-column may name a column that is not shown.
        hidden = [at for at in range(len(names)) if at not in places]
        for shown, row in zip(fitted, rows, strict=True):
            shown += (row[at] for at in hidden)
        order = [names[at] for at in places + hidden]
        super().produce_output(args, order, fitted)


class ShowOne(Command, show.ShowOne):
    """A command that shows one thing, whose text stays text."""

    def produce_output(
        self,
        parsed_args: argparse.Namespace,
        column_names: Sequence[str],
        data: Sequence[Any],
    ) -> int:
        formatter = parsed_args.formatter
        if formatter not in ('json', 'yaml'):
            data = [
                _cell(value, formatter) if isinstance(value, str) else value
                for value in data
            ]
        if formatter == 'table' and not parsed_args.columns:
            fields = max(map(len, column_names)) + len('|  |  |')
            room = max(_width(self, parsed_args) - fields, 1)
            data = [tables.wrap(v, room, split_words=False) for v in data]
        return super().produce_output(parsed_args, column_names, data)


def _width(shown_by: Command, args: argparse.Namespace) -> int:
    if args.max_width > 0:
        return int(args.max_width)
    if args.fit_width or shown_by.app.stdout.isatty():
        return shutil.get_terminal_size((tables.WIDTH, 0)).columns
    return tables.WIDTH


def _usage_error(
    parser: argparse.ArgumentParser, code: int, message: str
) -> NoReturn:
    # argparse repeats what was typed, which may be a database URL.
    message = terminal.printable(terminal.without_passwords(message))
    parser.exit(code, f'{parser.prog}: {message}. See --help.\n')


class _Empty(str):
    """An empty cell, which --sort-column can compare with a number too."""

    def __lt__(self, other: object) -> bool:
        return other != ''

    def __gt__(self, other: object) -> bool:
        return False


def _cell(value: Any, formatter: str) -> Any:
    if value is None:
        return _Empty()
    if isinstance(value, list | tuple):
        value = ', '.join(map(str, value))
    if not isinstance(value, str):
        return value
    if formatter == 'csv':
        return terminal.csv_cell(value)
    if formatter == 'shell':
        # cliff puts it in double quotes, and escapes only those.
        return re.sub(r'[\\$`]', r'\\\g<0>', value)
    return terminal.printable(value)
