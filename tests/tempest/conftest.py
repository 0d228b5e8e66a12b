from tests.cloud.conftest import cloud  # noqa: F401
from tests.cloud.conftest import like_kolla  # noqa: F401
