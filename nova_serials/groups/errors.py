"""What can go wrong with a disk group or a volume."""

from nova_serials import exceptions


class InvalidGroupsFile(exceptions.Error):
    """The groups file cannot be read, or says something impossible."""


class InvalidRequest(exceptions.Error):
    """The request could not be met on any host."""


class SlowPattern(exceptions.Error):
    """It is not known which disks match, since finding out took too long."""


class NoSpace(exceptions.Error):
    """The group has no room for this."""


class NotFound(exceptions.Error):
    """There is no such thing on this host."""


class GroupNotFound(NotFound):
    """There is no such group on this host."""


class VolumeNotFound(NotFound):
    """No drive that is present holds the volume."""


class Busy(exceptions.Error):
    """The volume or the drive is in use."""


class Conflict(exceptions.Error):
    """The name belongs to something other than what was asked for."""


class Exists(Conflict):
    """A volume that was to be new is there already."""


class HeldElsewhere(Conflict):
    """Another host has taken a shared volume."""


class Unavailable(exceptions.Error):
    """The group or the volume needs an operator before it can be used."""


class NoAnswer(Unavailable):
    """A shared group's time limit has passed. A change may still be made."""


class Lost(Unavailable):
    """The volume is on a drive that is missing, or has failed."""


def quote(text: str) -> str:
    """Return a user's text for a message, cut if it is long."""
    return '"' + (text if len(text) <= 60 else text[:60] + '...') + '"'


def in_use(volume: str, user: str) -> Busy:
    return Busy(f'Volume {volume} is {user}; stop using it first')


def exists(volume: str) -> Exists:
    return Exists(
        f'Volume {volume} exists already, and was left alone; start the '
        'operation again'
    )


def not_whole_drives(group: str, policy: str) -> InvalidRequest:
    return InvalidRequest(
        f'Only a RAW group gives a whole drive, and {group} is {policy}'
    )


def has_no_drives(what: str, group: str) -> InvalidRequest:
    return InvalidRequest(
        f'{what} is in the shared group {group}, which has no drives on this '
        'host; use Ceph\'s own commands for its drives, and "nova-serials '
        'replica" for its copies'
    )


def changed_by_another(path: str) -> Unavailable:
    return Unavailable(f'Something else has changed {path}; try again')


def changed_since_plan() -> Busy:
    return Busy('it has changed since the plan was made')
