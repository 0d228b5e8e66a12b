# For its imports, which must come before anything else.
import tests.functional.conftest  # noqa: F401
