# For its imports, which must come before anything else.
import tests.functional.conftest  # noqa: F401

# isort: split
from tests.rigs.ceph.fixtures import ceph  # noqa: F401
from tests.rigs.ceph.fixtures import running_ceph  # noqa: F401
