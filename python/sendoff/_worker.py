"""A job's interpreter: it loads the function once, and calls it for each input that the command sends."""

from __future__ import annotations

import os
import sys

from . import _signals, _wire
from ._context import Link
from ._errors import Error, Pruned, Stopped
from ._values import decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _extend_path(setup: Any) -> None:
    """Adds what the submitter had added to `sys.path`, each entry behind its frozen copy."""
    entries = []
    for entry in setup["path"]:
        for frozen in setup["snapshot"] or ():
            original = os.path.realpath(os.path.join(setup["cwd"], frozen))
            root = os.environ["SENDOFF_SNAPSHOT"]
            if entry == os.path.dirname(original):
                entries.append(root)
            elif os.path.commonpath([entry, original]) == original:
                entries.append(os.path.join(root, os.path.relpath(entry, os.path.dirname(original))))
        entries.append(entry)
    sys.path[:0] = sorted(entries, key=lambda entry: entry in setup["path"])


def _load(setup: Any, function: _wire.Frame) -> Callable[[Any], Any]:
    here = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
    if setup["version"] != here:
        raise Error(
            f"the function was pickled by {setup['version']}, and {sys.executable} on {os.uname().nodename} is {here}; "
            "name a Python of the same version with python="
        )
    _extend_path(setup)
    call = decode(function, "the function")
    _signals.shield_fork_server()
    if setup["arguments"] == 1:
        return call  # type: ignore[no-any-return]
    return lambda arguments: call(*arguments or ())


def _reopen_logs() -> None:
    for stream in (1, 2):
        file = os.open(f"/proc/{os.getppid()}/fd/{stream}", os.O_WRONLY | os.O_APPEND)
        os.dup2(file, stream)
        os.close(file)


def _run(link: Link, call: Callable[[Any], Any], given: _wire.Frame) -> _wire.Frame:
    argument = decode(given, "the input")
    link.is_in_function = True
    link.lock.release()
    try:
        result = call(argument)
        if hasattr(type(result), "cr_await"):
            import asyncio

            result = asyncio.run(result)
    finally:
        link.lock.acquire()
        link.is_in_function = False
    return encode(result, "the result")


def __getattr__(name: str) -> Any:
    """This module is `__main__` in a job. Plain pickle looks a cell's functions and classes up here, as for a Pool."""
    if __name__ == "__main__" and not name.startswith("_"):
        import gc

        kinds = (type, type(main))
        for found in gc.get_objects():
            if issubclass(type(found), kinds) and found.__qualname__ == name and found.__module__ == __name__:
                return globals().setdefault(name, found)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def main() -> None:
    _signals.shield()
    connection = int(sys.argv.pop())
    os.set_inheritable(connection, False)
    # The process's end closes them.
    reader, writer = (open(connection, mode, closefd=False) for mode in ("rb", "wb"))  # noqa: SIM115
    link = Link.current = Link(reader, writer)
    link.lock.acquire()
    os.register_at_fork(after_in_child=lambda: setattr(Link, "current", None))
    link.send(_wire.END)
    setup, function, call = _wire.read(reader)[1], _wire.read(reader), None
    while True:
        try:
            given = _wire.read(reader)
        except EOFError:
            link.lock.release()
            return
        if given[0] == _wire.NEW_LOGS:
            _reopen_logs()
            continue
        answer: _wire.Frame
        try:
            if call is None:
                call, function = _load(setup, function), (_wire.END, None, b"")
            answer = _run(link, call, given)
        except Stopped:
            answer = _wire.STOPPED, None, b""
        except Pruned:
            answer = _wire.PRUNED, None, b""
        except BaseException as error:
            if Link.current is None:
                raise
            from ._exceptions import describe

            answer = describe(error)
        if Link.current is None:
            # A forked child has returned from the function, and must not answer for it.
            return
        link.send(*answer)


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    _signals.shield_child()
