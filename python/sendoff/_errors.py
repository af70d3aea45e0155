"""The package's exceptions."""

from __future__ import annotations


class Error(Exception):
    """sendoff could not do what was asked."""

    __module__ = "sendoff"


class JobError(Error):
    """A job has no result, for another reason than an exception that could be brought back."""

    __module__ = "sendoff"

    def __init__(self, message: str, failure: dict[str, object]) -> None:
        super().__init__(message, failure)
        #: As in the command's JSON, such as `{"kind": "signal", "signal": 11}`.
        self.failure = failure
        #: The failure's kind, such as `out_of_memory`, `timed_out` or `pruned`.
        self.cause = str(failure["kind"])

    def __str__(self) -> str:
        return str(self.args[0])


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a job. Its text is the traceback there."""

    __module__ = "sendoff"


class Stopped(BaseException):
    """The job is being stopped, and has saved. It is no `Exception`, so that `except Exception` lets it pass."""

    __module__ = "sendoff"


class Pruned(BaseException):
    """Raise this in a job to give its trial up for good."""

    __module__ = "sendoff"
