"""Pickling with cloudpickle, which is imported only when it is needed, since that doubles a job's start."""

from __future__ import annotations

import functools
import io
import pickle

from ._errors import Error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def dumps(value: Any, what: str, *, with_sources: bool = True) -> bytes:
    try:
        _pickler(with_sources)(data := io.BytesIO()).dump(value)
    except Exception as cause:
        cure = "only data can travel, so keep a file, a connection, a lock or a generator within the function"
        raise Error(f"{what} cannot be pickled ({cause}){_culprit(value)}; {cure}") from cause
    return data.getvalue()


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


@functools.cache
def _pickler(with_sources: bool) -> Any:
    from types import CodeType

    import cloudpickle

    from . import _sources

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # A function under `functools.cache` would be pickled by its name, which a job cannot look up.
            if type(value) is type(_pickler) and (value.__module__ == "__main__" or "<" in value.__qualname__):
                return _cached, (value.__wrapped__, value.cache_parameters())
            if with_sources and type(value) is CodeType:
                return _sources.reduce(value, self.dispatch_table[CodeType](value))
            return super().reducer_override(value)

    return Pickler


def _culprit(value: Any) -> str:
    """Names the variable that a function takes along and that cannot be pickled."""
    import inspect

    import cloudpickle

    function = getattr(value, "func", value)
    try:
        used = inspect.getclosurevars(function)
    except (TypeError, ValueError):
        return ""
    for name, variable in {**used.globals, **used.nonlocals}.items():
        try:
            if variable is not function:
                cloudpickle.dumps(variable)
        except Exception:
            return f", since it uses the variable `{name}`"
    return ""


def loads(data: bytes, takes_classes_by_name: bool = False) -> Any:
    if b"_make_skeleton_class" not in data:
        return pickle.loads(data)
    return _ClassKeeper(data, takes_classes_by_name).load()


class _ClassKeeper(pickle.Unpickler):
    """Leaves the classes that this process has as they are.

    cloudpickle would replace their methods with the pickle's, which see old values of the globals.
    A checkpoint also takes classes by name, so that it is resumed with today's code.
    """

    def __init__(self, data: bytes, takes_classes_by_name: bool) -> None:
        super().__init__(io.BytesIO(data))
        self.takes_classes_by_name = takes_classes_by_name
        self.kept: set[int] = set()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name == "_make_skeleton_class":
            return lambda *parts: self._known(parts[1], parts[4]) or found(*parts)
        if module.startswith("cloudpickle") and name == "_class_setstate":
            return lambda cls, state: cls if id(cls) in self.kept else found(cls, state)
        return found

    def _known(self, name: str, tracking_id: str) -> Any:
        from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID as classes

        known = classes.get(tracking_id)
        if known is None and self.takes_classes_by_name:
            namesakes = [cls for cls in list(classes.values()) if cls.__name__ == name]
            known = namesakes[0] if len(namesakes) == 1 else None
        self.kept.add(id(known))
        return known
