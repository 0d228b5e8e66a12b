"""The loop that delivers libvirt's events to this process."""

import functools
import sys
import threading

import libvirt


@functools.cache
def start_loop():
    """Run libvirt's loop as Nova would, but dispatch none of Nova's events."""

    def loop():
        while True:
            libvirt.virEventRunDefaultImpl()

    libvirt.virEventRegisterDefaultImpl()
    patcher = sys.modules.get('eventlet.patcher')
    native = patcher.original('threading') if patcher else threading
    native.Thread(target=loop, daemon=True).start()
