"""What the benchmarks share."""

import pathlib
import sys

FOLDER = pathlib.Path(__file__).resolve().parents[1]
#: What runs a benchmark in a new process.
COMMAND = (sys.executable, '-E', str(FOLDER))
