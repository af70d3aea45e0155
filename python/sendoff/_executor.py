"""Submitting functions."""

from __future__ import annotations

import copy
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any

from . import _command, _display, _options, _wire
from ._array import Array
from ._command import Place
from ._digest import digest
from ._handle import captured
from ._job import Job, Result
from ._values import encode

#: These keywords are the executor's own. All others are options of its jobs.
SESSION, OWN = ("executor", "profile", "login"), ("key", "cache", "python")


class Executor(futures.Executor):
    """Submits functions as jobs, whose files go into `folder`.

    The keywords are the options' own names, such as `partition="low"`, `cpus=4` and `timeout="2h"`. There are also
    `executor`, `profile`, `login`, `key` and `cache` as in the command, and `python`, the interpreter on the nodes.
    """

    __module__ = "sendoff"

    def __init__(self, folder: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._own: dict[str, Any] = {"folder": None if folder is None else os.fspath(folder)}
        self._layers: list[dict[str, Any]] = []
        # Both are shared with the executors that are made from this one.
        self._submitted: list[tuple[Place, str, int | None]] = []
        self._shutdowns: list[bool] = []
        self._take(options)

    def _take(self, options: dict[str, Any]) -> None:
        layer = _options.as_json(options)
        if self._layers and "login" in layer:
            raise TypeError("an executor's login cannot change; make a new Executor")
        self._own = self._own | {name: layer.pop(name) for name in SESSION + OWN if name in layer}
        self._layers = [*self._layers, layer]
        folder, login = _command.ask({"open": (self._session(), self._layers)})
        self._place: Place = (folder, login)
        self._own["folder"] = folder

    def _session(self) -> dict[str, Any]:
        return {name: self._own.get(name) for name in ("folder", *SESSION)}

    def with_options(self, **options: Any) -> Executor:
        """A new executor on the same folder, with these options on top."""
        other = copy.copy(self)
        other._take(options)
        return other

    def submit(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Job[Result]:
        """Runs `function(*args, **kwargs)` as a job. It runs after any job or array that it is given."""
        call = functools.partial(function, *args, **kwargs) if args or kwargs else function
        return Job(self._place, self._submit(call, 0, "none")[0])

    def map(
        self,
        function: Callable[..., Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Array[Result]:
        """Submits an item for each input, and gives the array at once.

        As for other executors, `timeout` limits iterating over it. `chunksize` has no effect: `workers` packs items.
        """
        if not iterables:
            raise TypeError("map needs the inputs, as in map(function, [1, 2, 3])")
        inputs = iter(iterables[0]) if len(iterables) == 1 else zip(*iterables)
        id, length = self._submit(function, len(iterables), "following", inputs)
        return Array(self._place, id, length, timeout)

    def map_results(self, function: Callable[[Any], Result], parents: Array[Any]) -> Array[Result]:
        """Submits an item for each result of `parents`, which waits for its own parent alone."""
        if not isinstance(parents, Array):
            raise TypeError("write map_results(function, array), with an array that map has given")
        return Array(self._place, *self._submit(function, 1, {"results_of": parents.id}))

    def attach(self, id: str) -> Job[Any] | Array[Any]:
        """The job, item or array with this id, name or key, whoever has submitted it."""
        return _handle(self._place, *_command.ask({"find": (self._place, str(id))}))

    def jobs(self, most: int = 20) -> list[Job[Any] | Array[Any]]:
        """The folder's latest jobs and arrays, newest first."""
        return _Jobs(_handle(self._place, *found) for found in _command.ask({"jobs": (self._place, most)}))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more functions. It can cancel what it has submitted and has not started, and wait for the rest."""
        self._shutdowns.append(True)
        handles = [_handle(*submitted) for submitted in self._submitted]
        for handle in handles if cancel_futures else ():
            states = handle.states() if isinstance(handle, Array) else [handle.state]
            waiting = [at for at, state in enumerate(states) if state in ("pending", "held")]
            if len(waiting) == len(states):
                handle.cancel()
            elif isinstance(handle, Array):
                for at in waiting:
                    handle[at].cancel()
        for handle in handles if wait else ():
            handle.wait()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(wait=kind is not KeyboardInterrupt)

    def __repr__(self) -> str:
        return f"<sendoff.Executor {':'.join(filter(None, reversed(self._place)))}>"

    def _submit(self, function: Any, arguments: int, source: Any, inputs: Iterator[Any] | None = None) -> Any:
        if self._shutdowns:
            raise RuntimeError("cannot submit after shutdown")
        if not callable(function):
            raise TypeError(
                f"{type(function).__name__} is not callable; write submit(function, argument), without a call"
            )
        named = getattr(function, "func", function)
        is_own_python = "python" not in self._own and not self._place[1]
        setup = {
            "version": f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}",
            "arguments": arguments,
            "cwd": os.getcwd(),
            "path": _added_to_path() if is_own_python else [os.getcwd()],
        }
        submission = {
            "session": self._session(),
            "options": self._layers,
            "key": self._own.get("key"),
            "cache": self._own.get("cache"),
            "name": getattr(named, "__name__", type(named).__name__).strip("<>"),
            "launch": {"python": self._own.get("python", sys.executable), "setup": setup},
            "inputs": source,
        }
        first = self._encode(function, "the function or an argument", named)
        rest = (self._encode(given, "an input") for given in inputs or ())
        with _command.Request({"submit": submission}) as asked:
            asked.send(itertools.chain([first], rest, [(_wire.END, None, b"")]))
            id, length = asked.answer()[1]
        self._submitted.append((self._place, id, length))
        return id, length

    def _encode(self, value: Any, what: str, task: Any = None) -> _wire.Frame:
        captured.ids = parents = list[str]()
        try:
            frame = encode(value, what)
        finally:
            captured.ids = None
        if frame[0] == _wire.PICKLED:
            is_compared = "key" in self._own or "cache" in self._own
            frame[1].update(parents=parents, digest=digest(value, task) if is_compared else None)
        return frame


class _Jobs(list[Any]):
    def __repr__(self) -> str:
        return "\n".join(_display.job_line(job.info()) for job in self) or "[]"

    def _repr_html_(self) -> str:
        return _display.job_table([job.info() for job in self])


def _handle(place: Place, id: str, length: int | None) -> Job[Any] | Array[Any]:
    return Job(place, id) if length is None else Array(place, id, length)


def _added_to_path() -> list[str]:
    """The entries of `sys.path` that the job's interpreter would not have by itself."""
    import site

    own = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    entries = (entry for entry in sys.path if isinstance(entry, str) and not entry.startswith(own))
    return [os.path.realpath(entry) for entry in entries if os.path.exists(entry or ".")]
