"""A Neutron with nothing in it: ``neutron.py PORT``.

The guests have no network, but Nova lists their ports all the same.
"""

import json
import sys

from werkzeug import exceptions
from werkzeug import serving
from werkzeug import wrappers


@wrappers.Request.application
def application(request):
    if request.method != 'GET':
        raise exceptions.NotImplemented('This cloud has no networks.')
    match request.path.removesuffix('.json').strip('/').split('/'):
        case ['']:
            link = {'rel': 'self', 'href': f'{request.host_url}v2.0/'}
            version = {'id': 'v2.0', 'status': 'CURRENT', 'links': [link]}
            body = {'versions': [version]}
        case ['v2.0', collection]:
            body = {collection.replace('-', '_'): []}
        case _:
            raise exceptions.NotFound()
    return wrappers.Response(json.dumps(body), mimetype='application/json')


if __name__ == '__main__':
    serving.make_server(
        '0.0.0.0', int(sys.argv[1]), application, threaded=True
    ).serve_forever()
