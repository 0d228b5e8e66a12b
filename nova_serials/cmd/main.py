"""The ``nova-serials`` command."""

from collections.abc import Sequence
from importlib import metadata
import itertools
import logging
import re
import sys
import warnings

from cliff import app
from cliff import commandmanager

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import terminal

_USAGE = 2
_INTERRUPTED = 130
# What may be a word of a command's name.
_WORD = re.compile(r'[A-Za-z]+(-[a-z]+)?')
_EPILOG = """
"nova-serials COMMAND --help" explains a command. On a compute host, start
with "nova-serials doctor". The commands that need Nova's configuration read
it as nova-manage does, and take its --config-file FILE and --config-dir DIR
before or after their name. The group, volume and replica commands read this
host's drives, and need root.
"""


class _OneLineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f'nova-serials: {terminal.printable(record.message)}'

    def format(self, record: logging.LogRecord) -> str:
        return terminal.without_passwords(super().format(record))


class _Commands(commandmanager.CommandManager):
    """cliff's own would import every command, and so Nova's libraries."""

    def load_commands(self, namespace: str) -> None:
        self.group_list.append(namespace)
        for entry in metadata.entry_points(group=namespace):
            self.commands[entry.name.replace('_', ' ')] = entry


class App(app.App):
    def __init__(self) -> None:
        super().__init__(
            description="Serial numbers and disk groups for Nova's local "
            'disks.',
            version=metadata.version('nova-serials'),
            command_manager=_Commands('nova_serials.commands'),
            deferred_help=True,
        )
        self.parser.usage = '%(prog)s [OPTION...] COMMAND [ARGUMENT...]'
        self.parser.epilog = _EPILOG
        self._exit_code: int | None = None

    def configure_logging(self) -> None:
        """Log warnings to standard error, and more with each ``-v``."""
        levels = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
        handlers: list[logging.Handler] = [logging.StreamHandler(self.stderr)]
        if self.options.log_file:
            handlers.append(logging.FileHandler(self.options.log_file))
        root = logging.getLogger()
        root.setLevel(levels[min(self.options.verbose_level, 3)])
        for handler in handlers:
            handler.setFormatter(_OneLineFormatter())
            root.addHandler(handler)

    def interact(self) -> None:
        self.run_subcommand(['help'])

    def clean_up(
        self, cmd: object, result: int, err: BaseException | None
    ) -> None:
        if isinstance(err, exceptions.Error):
            self._exit_code = err.exit_code

    def run_subcommand(self, argv: list[str]) -> int:
        if argv[0] == 'help':
            # "--help" may be added to a whole command line.
            _, argv = base.split_config_arguments(argv[1:])
            argv = ['help', *itertools.takewhile(_WORD.fullmatch, argv[:2])]
        # nova-manage takes these before the command's name.
        early, argv = base.split_config_arguments(argv)
        try:
            _, name, rest = self.command_manager.find_command(argv)
        except ValueError:
            # cliff would repeat the whole command line, passwords included.
            words = itertools.takewhile(_WORD.fullmatch, argv[:2])
            super().run_subcommand(list(words) or ['help'])
            return _USAGE
        self._exit_code = None
        result = super().run_subcommand([*name.split(), *early, *rest])
        return result if self._exit_code is None else self._exit_code


def main(argv: Sequence[str] | None = None) -> int:
    if not sys.warnoptions:
        # The libraries' deprecation warnings are nothing that a user can fix.
        warnings.simplefilter('ignore')
    try:
        return App().run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return _INTERRUPTED
