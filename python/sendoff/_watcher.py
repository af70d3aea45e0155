"""The one wait that all futures of a process share."""

from __future__ import annotations

import itertools
import os
import queue
import threading
from collections.abc import Callable
from typing import Optional

from . import _wire
from ._command import Place, Request
from ._errors import Error

#: It is told why the job cannot be waited for, or None once it has finished.
Listener = Callable[[Optional[Exception]], None]
#: This many listeners run at once, and more only while none of them makes progress.
THREADS, PATIENCE_SECONDS = 4, 1


class _Watcher:
    def __init__(self) -> None:
        self.lock, self.tokens = threading.Lock(), itertools.count()
        self.request: Request | None = None
        self.listeners: dict[int, Listener] = {}

    def watch(self, place: Place, id: str, listener: Listener) -> None:
        with self.lock:
            if self.request is None:
                self.request, self.listeners = Request("watch"), {}
                news: queue.SimpleQueue[tuple[Listener, Exception | None] | None] = queue.SimpleQueue()
                _start(self._follow, self.request, self.listeners, news)
                _start(_tell, news)
            token = next(self.tokens)
            self.listeners[token] = listener
            self.request.send([(_wire.PLAIN, (token, place, id), b"")])

    def _follow(self, request: Request, listeners: dict[int, Listener], news: queue.SimpleQueue[object]) -> None:
        ended = Error("the wait has ended unexpectedly; jobs run on, so try again")
        with request:
            try:
                for _, (token, state), _ in request.answers():
                    news.put((listeners.pop(token), Error(state["Err"]) if "Err" in state else None))
            except Error as error:
                ended = error
        with self.lock:
            self.request = None
        for listener in listeners.values():
            news.put((listener, Error(*ended.args)))
        news.put(None)


def _tell(news: queue.SimpleQueue[tuple[Listener, Exception | None] | None]) -> None:
    """A future's callback may wait for another future, so each listener has a thread."""
    free = threading.Semaphore(THREADS)

    def tell(listener: Listener, problem: Exception | None, has_a_place: bool) -> None:
        try:
            listener(problem)
        finally:
            if has_a_place:
                free.release()

    while piece := news.get():
        _start(tell, *piece, free.acquire(timeout=PATIENCE_SECONDS))
        del piece


def _start(target: Callable[..., None], *args: object) -> None:
    threading.Thread(target=target, args=args, name="sendoff-wait", daemon=True).start()


_watcher = _Watcher()
watch = _watcher.watch
os.register_at_fork(after_in_child=lambda: _Watcher.__init__(_watcher))
