"""Errors that the command line shows as a message and an exit code."""


class AmpdoctorError(Exception):
    exit_code = 2


class BadInput(AmpdoctorError):
    """A wrong call or an unreadable file."""


class ScriptFailed(AmpdoctorError):
    """The user's script failed as written before anything could be learned."""

    exit_code = 3


class GateFailed(AmpdoctorError):
    exit_code = 1


class OutOfMemory(ScriptFailed):
    """As written, the script does not fit."""
