"""Import Nova once, which takes seconds, and fork for each nova-manage."""

import gc
import json
import os
import sys
import tempfile

from nova.cmd import manage as stock

from nova_serials.cmd import manage


def run(ours, argv):
    with (
        tempfile.TemporaryFile('w+') as out,
        tempfile.TemporaryFile('w+') as err,
    ):
        child = os.fork()
        if not child:
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            sys.argv = ['nova-manage', *argv]
            code = 99
            try:
                code = (manage if ours else stock).main() or 0
            finally:
                sys.stdout.flush()
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0)
        err.seek(0)
        return code, out.read(), err.read()


if __name__ == '__main__':
    # Or each child's collector would copy all of Nova's memory.
    gc.freeze()
    for line in sys.stdin:
        print(json.dumps(run(*json.loads(line))), flush=True)
