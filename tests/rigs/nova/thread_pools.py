"""Nova 34's thread pools, which all the services of a process share."""

import sys


def keep_open():
    """Let no service that stops close the pools to later tests.

    Nova's fixture prevents that only until its test ends, and a service stops
    in a thread that may take longer.
    """
    if factory := sys.modules.get('nova.thread_pool_factory'):
        factory.shutdown_all_executors = lambda: None
