"""Nova 34 runs on native threads by default, and older ones on eventlet.

Nova's test package takes eventlet in every release. Import this module before
it, and it takes what nova-compute would.
"""

from importlib import metadata
import os

IS_NATIVE = int(metadata.version('nova').partition('.')[0]) >= 34

os.environ['OS_NOVA_DISABLE_EVENTLET_PATCHING'] = str(IS_NATIVE)
