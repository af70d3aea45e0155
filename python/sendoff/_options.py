"""Keywords as the command's options. It knows their names, and checks them."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any


def as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    """An option that is None is not given."""
    return {name: _value(name, value) for name, value in options.items() if value is not None}


def _value(name: str, value: Any) -> Any:
    if isinstance(value, (str, bool)):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else str(value)
    if isinstance(value, timedelta):
        return f"{round(value.total_seconds() * 1000)}ms"
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%dT%H:%M:%S")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "_place"):
        return value.id
    if isinstance(value, Mapping) and name in ("env", "sbatch"):
        return {key: "" if each is True and name == "sbatch" else str(each) for key, each in value.items()}
    if isinstance(value, Mapping):
        return as_json(value)
    if isinstance(value, Iterable):
        return [_value(name, each) for each in value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"the option {name} cannot be a {type(value).__name__}") from None
