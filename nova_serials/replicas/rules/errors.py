"""What can go wrong with a replica set, beside what can with a volume."""

from nova_serials.groups import errors


class InvalidEdit(errors.InvalidRequest):
    """A file does not describe a replica set."""


class Refused(errors.InvalidRequest):
    """The rules do not allow this change now."""


class NotCurrent(errors.Unavailable):
    """No replica can be shown to hold every acknowledged write."""
