"""An array: one function over many inputs."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, overload

from . import _display, _options, _wire
from ._command import Place, Request
from ._exceptions import rebuild
from ._handle import Handle
from ._job import Job, Result
from ._values import decode

if TYPE_CHECKING:
    import pandas


class Array(Handle, Generic[Result]):
    """Iterating gives the results in order, as they come. Indexing gives an item's `Job`."""

    __module__ = "sendoff"

    def __init__(self, place: Place, id: str, length: int, timeout: float | None = None) -> None:
        super().__init__(place, id)
        self._length = length
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._rest: Iterator[Result] | None = None

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Job[Result]: ...
    @overload
    def __getitem__(self, index: slice) -> list[Job[Result]]: ...
    def __getitem__(self, index: int | slice) -> Job[Result] | list[Job[Result]]:
        try:
            chosen = range(self._length)[index]
        except IndexError:
            raise IndexError(f"array {self.id} has {self._length} items, and none at {index}") from None
        return [self[at] for at in chosen] if isinstance(chosen, range) else Job(self._place, f"{self.id}_{chosen}")

    def __iter__(self) -> Iterator[Result]:
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        return (result for _, result in self._stream("results", timeout, False))

    def __next__(self) -> Result:
        """Other executors' `map` gives an iterator, so this is one too."""
        self._rest = self._rest or iter(self)
        return next(self._rest)

    def results(self, timeout: float | None = None, *, return_exceptions: bool = False) -> list[Result]:
        """All results in order. The first failure is raised, unless exceptions are to take their results' place."""
        return [result for _, result in self._stream("results", timeout, return_exceptions)]

    def as_completed(
        self, timeout: float | None = None, *, return_exceptions: bool = False
    ) -> Iterator[tuple[int, Result]]:
        """Each index with its result, in the order in which they finish."""
        return self._stream("as_completed", timeout, return_exceptions)

    def _stream(self, request: str, timeout: float | None, return_exceptions: bool) -> Iterator[tuple[int, Any]]:
        index, what = 0, f"a result of array {self.id}"
        with _display.Waiting(self, timeout) as waiting, Request(self._request(request), waiting.tick) as asked:
            for frame in asked.answers():
                if frame[0] == _wire.INDEX:
                    index = frame[1]
                    continue
                if frame[0] != _wire.ERROR:
                    yield index, decode(frame, what)
                elif return_exceptions:
                    yield index, rebuild(*frame[1:])
                else:
                    raise rebuild(*frame[1:])
                index += 1
                if not index % 256:
                    waiting.draw()

    def states(self) -> list[str]:
        """The state of each item."""
        return list(self._ask("states"))

    def cancel(self) -> None:
        """Cancels the items that have not finished."""
        self._ask("cancel")

    def restart_failed(self, **options: Any) -> int:
        """Runs the failed items again, with these options changed, and says how many."""
        return int(self._restart({"restart_failed": _options.as_json(options)}))

    def frame(self) -> pandas.DataFrame:
        """A row for each item as it is now, with its input, state, result and failure. It needs pandas.

        An input or a result that is a dict, a dataclass or a named tuple has a column for each field: `input.rate`.
        """
        import pandas

        rows = [_columns("input", given) for given in self._ask("inputs")]
        with Request(self._request("finished")) as asked:
            frames = asked.answers()
            for row, state in zip(rows, next(frames)[1]):
                row["state"] = state
            for _, index, _ in frames:
                if (frame := next(frames))[0] == _wire.ERROR:
                    rows[index]["failure"] = _display.failure(frame[1]["failure"])
                else:
                    rows[index].update(_columns("result", decode(frame, f"a result of array {self.id}")))
        names = dict.fromkeys(["state", *(name for row in rows for name in row), "failure"])
        if not any(name.startswith("result") for name in names):
            names["result"] = None
        order = ["input", "state", "result", "failure"]
        columns = sorted(names, key=lambda name: order.index(name.partition(".")[0]))
        return pandas.DataFrame(rows, columns=columns)

    def __reduce__(self) -> Any:
        return Array, (self._place_in_pickle(), self.id, self._length)

    def _repr_html_(self) -> str:
        shown = self[: _display.MOST_ROWS]
        inputs = self._ask({"first_inputs": len(shown)})
        return _display.array_table(self.info(), [item.info() for item in shown], inputs, self._length)


def _columns(prefix: str, value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    return {f"{prefix}.{key}": each for key, each in value.items()} if type(value) is dict else {prefix: value}
