"""Objects as frames. One that JSON holds exactly is sent plain, and any other as a pickle."""

from __future__ import annotations

import math

from ._errors import Error
from ._wire import PICKLED, PLAIN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._wire import Frame


def is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is int:
        return bool(-(2**63) <= value < 2**63)
    if kind is str:
        return bool(value.isascii() or value.isprintable())
    return value is None or kind is bool or (kind is float and math.isfinite(value))


def encode(value: Any, what: str) -> Frame:
    """`what` names the value in the error."""
    if is_plain(value):
        return PLAIN, value, b""
    from ._pickles import dumps
    from ._shown import shown

    return PICKLED, {"shown": shown(value)}, dumps(value, what)


def decode(frame: Frame, what: str, *, takes_classes_by_name: bool = False) -> Any:
    tag, about, data = frame
    if tag == PLAIN:
        return about
    from ._pickles import loads

    try:
        return loads(data, takes_classes_by_name)
    except Exception as cause:
        cure = "both sides need the same Python, and the same modules installed"
        raise Error(f"{what} cannot be unpickled ({type(cause).__name__}: {cause}); {cure}") from cause
