# Before anything else: Nova may monkey-patch the standard library.
import nova.tests.functional  # noqa: F401
