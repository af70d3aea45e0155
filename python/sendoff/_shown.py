"""The JSON that the command prints in a pickle's place. It is cut short, since the pickle has the whole."""

from __future__ import annotations

import math
import numbers
import reprlib
from itertools import islice

from ._values import is_plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MOST_PARTS, MOST_DEPTH, MOST_CHARACTERS = 200, 6, 500
_short = reprlib.Repr()
_short.maxother = _short.maxstring = 80


def shown(value: Any) -> Any:
    left = MOST_PARTS

    def show(part: Any, depth: int) -> Any:
        nonlocal left
        left -= 1
        if hasattr(type(part), "item") and getattr(part, "ndim", None) == 0:
            part = part.item()
        if isinstance(part, str):
            return part if len(part) <= MOST_CHARACTERS else part[:MOST_CHARACTERS] + "…"
        if is_plain(part):
            return part
        if isinstance(part, numbers.Real) and not isinstance(part, int):
            return as_json(float(part))
        if hasattr(type(part), "__dataclass_fields__"):
            part = {name: getattr(part, name, None) for name in part.__dataclass_fields__}
        elif isinstance(part, tuple) and hasattr(part, "_asdict"):
            part = part._asdict()
        if not isinstance(part, (dict, list, tuple)):
            return _short.repr(part)
        if depth == MOST_DEPTH:
            return "…"
        count = min(len(part), max(left, 0))
        is_cut = count < len(part)
        if isinstance(part, dict):
            entries = {str(key): show(each, depth + 1) for key, each in islice(part.items(), count)}
            return {**entries, "…": "…"} if is_cut else entries
        return [show(each, depth + 1) for each in part[:count]] + ["…"] * is_cut

    try:
        return show(value, 0)
    except Exception:
        # An object's own methods may raise anything, and its pickle is still good.
        return f"<{type(value).__name__}>"


def as_json(number: float) -> float | str:
    """The command's form of a number that may not be finite."""
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
