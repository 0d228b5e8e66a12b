"""``python benchmarks``, as tools/bench starts it."""

import pathlib
import sys

if __name__ == '__main__':
    # The checkout comes last, so that the installed wheel is what we measure.
    sys.path.append(str(pathlib.Path(sys.path.pop(0)).resolve().parent))

    from benchmarks.harness import runner

    sys.exit(runner.main(sys.argv[1:]))
