"""Notes where each Python process of a host takes nova_serials from."""

import json
import os
import sys


class Witness:
    @staticmethod
    def find_spec(name, path, target=None):
        if name.startswith('nova_serials.'):
            command = ' '.join([os.path.basename(sys.argv[0]), *sys.argv[1:3]])
            with open(os.environ['WITNESS_LOG'], 'a') as log:
                log.write(json.dumps([command, path[0]]) + '\n')


sys.meta_path.insert(0, Witness)
