"""The lines of code that is pickled whole, for a job's tracebacks. The node has no file of a cell."""

from __future__ import annotations

import dis
import linecache
from types import CodeType
from typing import Any

#: The lines that have come with pickles, by their file's name and their number.
_received: dict[str, dict[int, str]] = {}


def reduce(code: CodeType, reduced: tuple[Any, Any]) -> Any:
    """Adds to cloudpickle's form of the code, which may lack even the file's name."""
    name = code.co_filename
    numbers = sorted({number for _, number in dis.findlinestarts(code) if number})
    known = _received.get(name, {})
    return _located, (*reduced, name, {at: known.get(at) or linecache.getline(name, at) for at in numbers})


def _located(make: Any, arguments: Any, name: str, lines: dict[int, str]) -> Any:
    """Job folders hold this function's name."""
    _received.setdefault(name, {}).update(lines)
    return make(*arguments).replace(co_filename=name)


def show_in_tracebacks() -> None:
    """Only a job calls this, since a kernel has the whole of these files."""
    for name, known in _received.items():
        # The rest of a module's file is still needed, for the functions that were imported from it.
        merged = {**dict(enumerate(linecache.getlines(name), 1)), **{at: it for at, it in known.items() if it}}
        lines = [merged.get(at, "\n") for at in range(1, max(merged, default=0) + 1)]
        linecache.cache[name] = (0, None, lines, name)
