"""A job as a future."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

from . import _display, _wire
from ._command import TICK_SECONDS, Place, Request
from ._errors import Error
from ._exceptions import rebuild
from ._handle import Handle
from ._values import decode
from ._watcher import watch

Result = TypeVar("Result")
FINISHED = ("completed", "failed", "cancelled", "pruned")
#: A failure that is older than this is checked again, since anyone may have restarted the job.
TRUST_SECONDS = 2


class Job(Handle, futures.Future[Result]):
    """A job, or one item of an array. Nothing that happens to this object or its process ends the job."""

    __module__ = "sendoff"

    def __init__(self, place: Place, id: str) -> None:
        Handle.__init__(self, place, id)
        futures.Future.__init__(self)
        self._is_watched, self._was_told, self._run, self._checked = False, False, None, 0.0
        # It counts the times that the future was opened again, so that late news of an earlier run is dropped.
        self._round = 0

    @property
    def _condition(self) -> threading.Condition:
        """Every use of a future takes this first, also `wait` and asyncio. So the job is watched from then on."""
        with self._guard:
            if not self._is_watched:
                now = self._round
                watch(self._place, self.id, lambda problem: self._settle(now, problem))
                self._is_watched = True
        return self._guard

    @_condition.setter
    def _condition(self, condition: threading.Condition) -> None:
        self._guard = condition

    def _settle(self, round: int, problem: Exception | None) -> None:
        run, result = None, None
        try:
            if problem is None:
                with Request(self._request("result")) as asked:
                    frame = next(asked.answers())
                if frame[0] == _wire.ERROR:
                    problem, run = rebuild(*frame[1:]), self.info()["run"]
                else:
                    result = decode(frame, f"the result of job {self.id}")
        except Exception as error:
            problem = error
        self._finish(round, run, problem, result)

    def _finish(self, round: int, run: Any, problem: Exception | None, result: Any = None) -> None:
        with self._guard:
            if round != self._round:
                return
            self._round, self._run, self._checked = round + 1, run, time.monotonic()
        if problem is None:
            self.set_result(result)
        elif not isinstance(problem, futures.CancelledError) or problem.__cause__:
            self.set_exception(problem)
        elif futures.Future.cancel(self):
            self.set_running_or_notify_cancel()

    def _reopen(self) -> None:
        with self._guard:
            future = vars(self)
            if future["_state"] != "PENDING":
                future.update(_state="PENDING", _result=None, _exception=None, _done_callbacks=[])
            self._round, self._is_watched, self._was_told = self._round + 1, False, False

    def _drop_outdated_failure(self) -> None:
        has_failed = vars(self)["_state"].startswith("CANCELLED") or vars(self)["_exception"] is not None
        if has_failed and self._run is None:
            # The wait has failed, and not the job. It is tried again once the caller has been told.
            if self._was_told:
                self._reopen()
        elif has_failed and self._checked < max(Handle._last_restart, time.monotonic() - TRUST_SECONDS):
            self._checked = time.monotonic()
            with suppress(Error):
                info = self.info()
                if info["run"] != self._run or info["state"] == "completed":
                    self._reopen()

    def wait(self, timeout: float | None = None) -> str:
        """Waits until the job has finished, and gives its state."""
        began = time.monotonic()
        try:
            self.exception(timeout)
        except futures.CancelledError:
            # A cancel settles the future at once, while the job may still be saving.
            if self.state not in FINISHED:
                return super().wait(timeout and max(timeout - (time.monotonic() - began), 0))
        return self.state

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._drop_outdated_failure()
        with _display.Waiting(self, timeout) as waiting:
            while not futures.wait([self], waiting.at_most(TICK_SECONDS)).done:
                # A job that had finished before it was watched is about to be settled.
                if not (waiting.is_over() and self.state in FINISHED):
                    waiting.tick()
                else:
                    futures.wait([self])
        self._was_told = True
        return super().exception(0)

    def result(self, timeout: float | None = None) -> Result:
        """Waits for what the function returned, or raises what it raised. Of several ranks, it is rank 0's."""
        self.exception(timeout)
        return super().result(0)

    def results(self, timeout: float | None = None) -> list[Result]:
        """The same for every rank."""
        self.result(timeout)
        with Request(self._request("results_of_ranks")) as asked:
            return [_result_in(frame, self.id) for frame in asked.answers()]

    def done(self) -> bool:
        if self._run is not None:
            self._drop_outdated_failure()
        if not self._is_watched and self.state in FINISHED:
            futures.wait([self])
        return super().done()

    def running(self) -> bool:
        return self.state == "running"

    def cancelled(self) -> bool:
        return self.done() and super().cancelled()

    def cancel(self) -> bool:
        """Cancels the job, also while it runs. Gives False if it had already ended in another way."""
        self._drop_outdated_failure()
        now, before = self._round, self.info()
        if before["state"] in FINISHED:
            return bool(before["state"] == "cancelled")
        self._ask("cancel")
        if not super().done():
            self._finish(now, before["run"], futures.CancelledError())
        futures.wait([self])
        return super().cancelled()

    def restart(self, **options: Any) -> None:
        """Runs it again, with these options changed. This future then stands for the new run."""
        super().restart(**options)
        self._reopen()

    def metrics(self) -> list[dict[str, float]]:
        """The records that it has reported so far."""
        records = self._ask("metrics")
        return [{name: float(it) if isinstance(it, str) else it for name, it in each.items()} for each in records]

    def stdout(self, rank: int = 0) -> str:
        return str(self._ask({"log": (False, rank)}))

    def stderr(self, rank: int = 0) -> str:
        return str(self._ask({"log": (True, rank)}))

    def __await__(self) -> Generator[Any, None, Result]:
        """Cancelling the task that awaits, as interrupting a cell does, leaves the job running."""
        import asyncio

        self._drop_outdated_failure()
        loop = asyncio.get_running_loop()
        finished = asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(finished.set)

        self.add_done_callback(wake)
        yield from finished.wait().__await__()
        return self.result()

    def __reduce__(self) -> Any:
        return Job, (self._place_in_pickle(), self.id)

    def _repr_html_(self) -> str:
        return _display.job_table([self.info()])


def _result_in(frame: _wire.Frame, id: str) -> Any:
    if frame[0] == _wire.ERROR:
        raise rebuild(*frame[1:])
    return decode(frame, f"a result of job {id}")
