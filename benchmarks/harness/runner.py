"""Run one benchmark, or all of them, and print the figures."""

import argparse
import importlib
import json
import os
import signal
import subprocess
import sys
import warnings

from benchmarks import harness
from benchmarks.harness import figures


class Parser(argparse.ArgumentParser):
    def error(self, message):
        self.exit(2, f'{self.prog}: {message}; see --help\n')


def names():
    files = harness.FOLDER.glob('[a-z]*.py')
    return sorted(file.stem.replace('_', '-') for file in files)


def load(name):
    return importlib.import_module(f'benchmarks.{name.replace("-", "_")}')


def positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f'{text!r} is not a number over 0')
    return int(text)


def parser_for(prog, module=None):
    parser = Parser(
        prog,
        description=module and module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add('--json', action='store_true', help='print one object of figures')
    add('--quick', action='store_true', help='use the smallest sizes')
    add('--rounds', type=positive, metavar='N', help='how often to measure')
    if parts := getattr(module, 'PARTS', ()):
        only = {'choices': parts, 'nargs': '+', 'help': 'run these parts'}
        add('--only', dest='parts', default=parts, **only)
    if hasattr(module, 'add_options'):
        module.add_options(parser)
    return parser


def take_standard_output():
    """Return it, and send what rigs and children print to standard error."""
    stream = os.fdopen(os.dup(1), 'w')
    os.dup2(2, 1)
    return stream


def run_one(name, arguments):
    output = take_standard_output()
    # Nova's dependencies warn at length when they are imported.
    warnings.simplefilter('ignore')
    os.environ['PYTHONWARNINGS'] = 'ignore'
    module = load(name)
    parser = parser_for(f'tools/bench {name}', module)
    if {'-h', '--help'} & set(arguments):
        output.write(parser.format_help())
    else:
        options = parser.parse_args(arguments)
        options.name = name
        # Nova's test cases capture sys.stderr.
        shown = sys.__stderr__ if options.json else output
        bench = figures.Bench(options, shown)
        module.measure(bench)
        if options.json:
            print(json.dumps(bench.figures, allow_nan=False), file=output)
    output.flush()
    return 0


def run_all(arguments):
    as_json = parser_for('tools/bench').parse_args(arguments).json
    results, failed = {}, []
    for name in names():
        print(f'{name}:', file=sys.stderr if as_json else None, flush=True)
        with subprocess.Popen(
            [*harness.COMMAND, name, *arguments],
            stdout=subprocess.PIPE if as_json else None,
            # Ctrl-C reaches it once, through us, so it can clean up in peace.
            start_new_session=True,
        ) as child:
            try:
                printed, _ = child.communicate()
            except KeyboardInterrupt:
                child.terminate()
                child.wait()
                raise
        if child.returncode:
            failed.append(name)
        elif as_json:
            results[name] = json.loads(printed)
    if as_json:
        print(json.dumps(results))
    return f'tools/bench: these failed: {", ".join(failed)}' if failed else 0


def main(arguments):
    """The name comes first. tools/bench has checked it."""
    # Loop devices and servers must go, however we are asked to stop.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if arguments and arguments[0] in names():
            return run_one(arguments[0], arguments[1:])
        return run_all(arguments)
    except KeyboardInterrupt:
        print('tools/bench: interrupted', file=sys.stderr)
        return 130
