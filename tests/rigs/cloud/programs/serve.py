"""Serve a WSGI application: ``serve.py MODULE PORT [ARGUMENT...]``."""

import importlib
import sys


def main():
    module, port = sys.argv[1:3]
    # The applications parse the command line as they load.
    del sys.argv[1:3]
    application = importlib.import_module(module).application

    # Nova chooses its concurrency model on import, and must come first.
    from werkzeug import serving

    server = serving.make_server(
        '0.0.0.0', int(port), application, threaded=True
    )
    server.serve_forever()


if __name__ == '__main__':
    main()
