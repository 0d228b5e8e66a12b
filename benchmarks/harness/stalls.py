"""The longest time between two writes of a guest that prints after each."""

import multiprocessing
import os
import time


def _watch(console, stop, longest):
    size, since = os.path.getsize(console), time.perf_counter()
    while not stop.wait(0.002):
        if (now := os.path.getsize(console)) != size:
            longest.value = max(longest.value, time.perf_counter() - since)
            size, since = now, time.perf_counter()


def time_with_stall(case, name, server, work):
    stop, longest = multiprocessing.Event(), multiprocessing.Value('d')
    arguments = (server.console, stop, longest)
    watcher = multiprocessing.Process(target=_watch, args=arguments)
    watcher.start()
    try:
        case.time(name, work)
        server.keeps_writing()
    finally:
        stop.set()
        watcher.join()
    case.add(**{f'{name}_stall': longest.value})
