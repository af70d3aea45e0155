"""What a cache and a key compare. Equal objects can have different pickles, so this walks their values.

As for Rust, the task's code is left out: it counts by its name and by the data that it takes along. A function that
is itself data, or that another one has made, counts by its code too, since its name may be another's as well.
"""

from __future__ import annotations

import copyreg
import hashlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ._handle import Handle
from ._pickles import dumps


def digest(value: Any, task: Any = None) -> str:
    """`task` is the function that is submitted, if it is in `value`."""
    return _Walk(task).digest(value).hex()


def _hash(kind: str, parts: Iterable[Any]) -> bytes:
    state = hashlib.sha256(kind.encode() + b"\0")
    for part in parts:
        state.update(part)
    return state.digest()


def _all_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _all_code(constant)


def _is_from_a_cell(code: Any) -> bool:
    """Whether this function or class is pickled whole, with its variables, and not by its name."""
    return bool(code.__module__ in ("__main__", None) or "<" in code.__qualname__)


class _Walk:
    def __init__(self, task: Any) -> None:
        self.task = task
        # Each object is kept, so that no other gets its id.
        self.seen: dict[int, tuple[Any, bytes]] = {}

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind is int:
            return _hash("int", [hex(value).encode()])
        if value is None or kind in (bool, float, complex, str):
            return _hash(kind.__name__, [ascii(value).encode()])
        if kind in (bytes, bytearray):
            return _hash(kind.__name__, [value])
        if id(value) not in self.seen:
            self.seen[id(value)] = value, _hash("enclosing", [b"%d" % len(self.seen)])
            self.seen[id(value)] = value, self.of_parts(value)
        return self.seen[id(value)][1]

    def of_parts(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (list, tuple):
            return _hash(kind.__name__, map(self.digest, value))
        if kind in (dict, set, frozenset):
            return _hash(kind.__name__, sorted(map(self.digest, value.items() if kind is dict else value)))
        return _hash("object", [self.digest(self.reduce(value))])

    def reduce(self, value: Any) -> Any:
        if isinstance(value, Handle):
            return value._ask("identity")[0]
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, (type, types.FunctionType)):
            return value.__module__, value.__qualname__, self.code_of(value), self.data_of(value, set())
        if (torch := sys.modules.get("torch")) and torch.is_tensor(value):
            # A tensor's pickle holds its address.
            dense = value.detach().cpu().to_dense().contiguous().flatten()
            return str(value.dtype), tuple(value.shape), dense.view(torch.uint8).numpy()
        try:
            own: Any = copyreg.dispatch_table.get(type(value))
            parts = own(value) if own else value.__reduce_ex__(4)
        except Exception:
            # A cell's file has another name in each kernel.
            return dumps(value, "a value under a cache or a key", with_sources=False)
        if isinstance(parts, str):
            return getattr(value, "__module__", None), parts
        return [list(part) if at in (3, 4) and part is not None else part for at, part in enumerate(parts)]

    def code_of(self, value: Any) -> Any:
        is_named_task = value is self.task and "<" not in value.__qualname__
        if isinstance(value, type) or is_named_task or not _is_from_a_cell(value):
            return None
        return [
            (code.co_code, code.co_names, [it for it in code.co_consts if not isinstance(it, types.CodeType)])
            for code in _all_code(value.__code__)
        ]

    def data_of(self, code: Any, visited: set[int]) -> frozenset[bytes]:
        """The variables that a function or a class uses, also through its helpers."""
        if id(code) in visited or not _is_from_a_cell(code):
            return frozenset()
        visited.add(id(code))
        found: set[bytes] = set()
        for name, value in _variables(code):
            value = getattr(value, "__wrapped__", value) if callable(value) else value
            is_a_helper = isinstance(value, (type, types.FunctionType)) and value.__name__ == name
            if is_a_helper and (isinstance(code, type) or "<" not in value.__qualname__):
                found |= self.data_of(value, visited)
            elif not isinstance(value, types.ModuleType):
                found.add(self.digest((name, value)))
        return frozenset(found)


def _variables(code: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(code, type):
        yield from ((base.__name__, base) for base in code.__bases__)
        for name, value in list(vars(code).items()):
            value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
            is_data = not name.startswith("_") and not hasattr(value, "__get__")
            if is_data or (isinstance(value, types.FunctionType) and value.__code__.co_filename != "<string>"):
                yield name, value
        return
    import dis

    loads = (step for part in _all_code(code.__code__) for step in dis.get_instructions(part))
    names = {step.argval for step in loads if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    yield from ((name, code.__globals__[name]) for name in sorted(names) if name in code.__globals__)
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or ()):
        if cell != types.CellType():
            yield name, cell.cell_contents
    if code.__defaults__ or code.__kwdefaults__:
        yield "", (code.__defaults__, code.__kwdefaults__)
