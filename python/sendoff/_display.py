"""Tables, pictures and progress bars in Jupyter. Every text of a user's is escaped."""

from __future__ import annotations

import json
import sys
import threading
import time
from collections.abc import Iterable
from concurrent import futures
from contextlib import suppress
from html import escape
from typing import TYPE_CHECKING, Any

from ._errors import Error

if TYPE_CHECKING:
    from ._handle import Handle

MOST_ROWS, MOST_CHARACTERS = 20, 200
UNFINISHED = ("pending", "held", "running", "suspended")


class Picture(str):
    """The text of an SVG file, which a notebook shows as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        return f"<an SVG picture of {len(self)} characters>"


def notice(text: bytes) -> None:
    print(text.decode(errors="replace"), end="", file=sys.stderr)


def failure(found: dict[str, Any] | None) -> str | None:
    """One line, such as `ValueError: diverged` or `signal 11`."""
    if found is None:
        return None
    details = [str(value) for name, value in found.items() if name != "kind" and value is not None]
    return ": ".join(found["chain"]) if "chain" in found else " ".join([found["kind"].replace("_", " "), *details[:1]])


def _text(value: Any) -> str:
    """MathJax leaves what is in `code` alone, so a dollar sign stays one."""
    if isinstance(value, dict):
        value = " ".join(
            f"{name}={each:.6g}" if isinstance(each, float) else f"{name}={each}" for name, each in value.items()
        )
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    cut = text if len(text) <= MOST_CHARACTERS else text[:MOST_CHARACTERS] + "…"
    return f'<code style="background:none;color:inherit;font-family:inherit;padding:0">{escape(cut)}</code>'


def _table(rows: list[dict[str, Any]]) -> str:
    names = [name for name in (rows[0] if rows else ()) if any(row[name] not in (None, "") for row in rows)]

    def line(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{_text(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(line("td", (row[name] for name in names)) for row in rows)
    return f"<table><thead>{line('th', names)}</thead><tbody>{body}</tbody></table>"


def _state(info: dict[str, Any]) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in (info["counts"] or {}).items() if count)
    return (counts or info["state"]) + " (stale)" * info["stale"]  # type: ignore[no-any-return]


def _columns(info: dict[str, Any]) -> dict[str, Any]:
    return {
        "state": _state(info),
        "attempts": info["attempts"] or None,
        "time": info["run_time"] and f"{info['run_time']:.1f} s",
        "nodes": ",".join(info["nodes"]),
        "metrics": info["metrics"],
        "note": failure(info["failure"]) or info["warning"] or info["reason"],
    }


def job_line(info: dict[str, Any]) -> str:
    return f"{info['id']}  {info['name']!r}  {_state(info)}"


def job_table(infos: list[dict[str, Any]]) -> str:
    return _table([{"job": info["id"], "name": info["name"], **_columns(info)} for info in infos])


def array_table(info: dict[str, Any], items: list[dict[str, Any]], inputs: list[Any], length: int) -> str:
    rows = [{"item": at, "input": given, **_columns(item)} for at, (item, given) in enumerate(zip(items, inputs))]
    more = f"<p>and {length - len(items)} more, which <code>frame()</code> has</p>" * (length > len(items))
    return f"<p><b>{_text(info['id'])}</b> {_text(info['name'])}: {_text(_state(info))}</p>{_table(rows)}{more}"


class Waiting:
    """A wait's deadline and, in a notebook, its progress bar."""

    def __init__(self, handle: Handle, timeout: float | None) -> None:
        self.handle, self.began = handle, time.monotonic()
        self.deadline = float("inf") if timeout is None else self.began + timeout
        self.bar: Any = None
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        is_seen = hasattr(shell, "kernel") and threading.current_thread() is threading.main_thread()
        self.next_drawing = self.began + 0.5 if is_seen else float("inf")

    def __enter__(self) -> Waiting:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self.next_drawing = 0
            self.draw()

    def at_most(self, seconds: float) -> float:
        return max(min(seconds, self.deadline - time.monotonic()), 0)

    def is_over(self) -> bool:
        return time.monotonic() >= self.deadline

    def tick(self) -> None:
        if self.is_over():
            raise futures.TimeoutError(f"job {self.handle.id} has not finished yet, and runs on")
        self.draw()

    def draw(self) -> None:
        if (now := time.monotonic()) < self.next_drawing:
            return
        from IPython.display import display

        with suppress(Error):
            info = self.handle.info()
            if counts := info["counts"]:
                total = sum(counts.values())
                done = total - sum(counts.get(state, 0) for state in UNFINISHED)
            elif info["progress"] and info["state"] in UNFINISHED:
                done, total = info["progress"]["done"], info["progress"]["total"]
            else:
                done, total = int(info["state"] not in UNFINISHED), 1
            text = f"{info['id']} {info['name'] or ''}: {_state(info)}"
            shown = {
                "text/html": f'<progress value="{done}" max="{total}"></progress> {_text(text)}',
                "text/plain": text,
            }
            self.bar = self.bar or display(shown, raw=True, display_id=True)
            self.bar.update(shown, raw=True)
        # A long wait, and a slow folder, are looked at less often.
        self.next_drawing = now + max(1, min((now - self.began) / 20, 10), 20 * (time.monotonic() - now))
