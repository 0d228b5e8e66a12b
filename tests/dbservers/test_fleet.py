"""The fleet's list and the flavors' check, with a read-only account."""

# ruff: noqa: F401
from tests.db.test_fleet import cloud
from tests.db.test_fleet import test_a_reader_sees_the_hosts_and_checks_flavors
