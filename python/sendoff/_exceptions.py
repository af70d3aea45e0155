"""An exception's way from a job to its caller."""

from __future__ import annotations

import sys
import traceback
from contextlib import suppress
from typing import Any

from . import _pickles, _sources, _wire
from ._errors import Error, JobError, RemoteTraceback

# A job's typed error may have 1 MB.
MOST_BYTES, MOST_CHARACTERS = 700_000, 40_000


def _rebuild(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    """Avoids `__init__`, which often takes other arguments than it passes on."""
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


class _WithoutInit:
    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __reduce__(self) -> Any:
        return _rebuild, self.parts


def _pickle(error: BaseException, text: str) -> bytes:
    """The fullest form that comes back as the same type with the same text, or nothing."""
    kind = type(error)
    for form in (error, _WithoutInit(kind, error.args, vars(error)), _WithoutInit(kind, (text,), {})):
        with suppress(Exception):
            data = _pickles.dumps(form, "the exception")
            is_whole = form is not error or str(_pickles.loads(data)) == text
            if len(data) < MOST_BYTES and is_whole and type(_pickles.loads(data)) is kind:
                return data
    return b""


def describe(error: BaseException) -> _wire.Frame:
    """Prints the traceback to the job's log, and gives the frame that tells of it."""
    _sources.show_in_tracebacks()
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == "sendoff":
        frames = frames.tb_next
    lines, text = "".join(traceback.format_exception(type(error), error, frames)), ""
    with suppress(Exception):
        text = str(error)[:MOST_CHARACTERS]
    with suppress(Exception):
        print(lines, end="", file=sys.stderr)
    message = f"{type(error).__name__}: {text[:2000]}".removesuffix(": ")
    return _wire.ERROR, {"message": message, "traceback": lines[-MOST_CHARACTERS:]}, _pickle(error, text)


def rebuild(about: dict[str, Any], data: bytes) -> Exception:
    """The exception for an error that the command has sent."""
    from concurrent.futures import CancelledError

    failure, message = about.get("failure"), about["message"]
    if not failure:
        return Error(message)
    if failure["kind"] == "cancelled":
        return CancelledError(message)
    error: Exception = JobError(message, failure)
    with suppress(Exception):
        # A job's SystemExit must not end its caller.
        if isinstance(own := _pickles.loads(data), Exception):
            error = own
    if about.get("traceback"):
        error.__cause__ = RemoteTraceback(f"{message.splitlines()[0]}\n{about['traceback']}".rstrip())
    return error
