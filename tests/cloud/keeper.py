"""A guest is slow to boot, so tests hand one on."""

import contextlib


class Keeper:
    """``make`` asks for a new guest, whenever there is none to hand on."""

    def __init__(self, make):
        self._make = make
        self._guest = None

    def get(self):
        if not (self._guest and self._guest.exists()):
            self._guest = self._make()
            self._guest.first_boot()
        return self._guest

    @contextlib.contextmanager
    def lend(self):
        """A guest that fails a test is not handed on to fail the next."""
        try:
            yield self.get()
        except BaseException:
            self.discard()
            raise

    def discard(self):
        guest, self._guest = self._guest, None
        if guest and guest.exists():
            guest.delete()
