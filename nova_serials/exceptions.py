"""The root of the errors that this package raises."""


class Error(Exception):
    """A failure that a person can fix.

    The message is one line that names the cause and the fix. Commands print
    it without a traceback and exit with ``exit_code``.
    """

    exit_code = 1
