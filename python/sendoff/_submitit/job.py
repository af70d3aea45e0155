"""submitit's `Job`, on sendoff's."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import JobPaths, UncompletedJobError

from .._command import Place
from .._errors import Error, JobError, RemoteTraceback
from .._job import Job

#: Slurm's words, where they differ from sendoff's in more than their case.
STATES = {"held": "PENDING", "pruned": "CANCELLED", "timed_out": "TIMEOUT", "node_failure": "NODE_FAIL"}
OWN_STATE = ("timed_out", "node_failure", "out_of_memory")


class SendoffJob(submitit.Job):  # type: ignore[misc]
    def __init__(
        self, folder: str | Path, job_id: str, tasks: Sequence[int] = (0,), place: Place | None = None
    ) -> None:
        super().__init__(folder, job_id, tasks)
        self._place = place or (str(JobPaths.get_first_id_independent_folder(folder)), None)
        self._share(Job(self._place, job_id))

    def _share(self, job: Job[Any]) -> None:
        for each in [self, *self._sub_jobs]:
            each._place = job._place
            #: The same job, with sendoff's own interface.
            each.sendoff = job

    def __getstate__(self) -> dict[str, Any]:
        """In submitit, passing a job to another makes no dependency, as passing sendoff's would."""
        return {name: value for name, value in vars(self).items() if name != "sendoff"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._share(Job(self._place, self.job_id))

    def _register_in_watcher(self) -> None:
        """sendoff has a wait of its own."""

    @property
    def state(self) -> str:
        return str(self.get_info()["State"])

    def get_info(self, mode: str = "force") -> dict[str, str]:
        info = self.sendoff.info()
        kind = (info["failure"] or {}).get("kind")
        state = kind if kind in OWN_STATE else info["state"]
        return {"JobID": self.job_id, "State": STATES.get(state, state.upper()), "NodeList": ",".join(info["nodes"])}

    def done(self, force_check: bool = False) -> bool:
        return bool(self.sendoff.done())

    def wait(self) -> None:
        with suppress(CancelledError):
            self.sendoff.exception()

    def cancel(self, check: bool = True) -> None:
        with suppress(*[Error] * (not check)):
            self.sendoff.cancel()

    def __del__(self) -> None:
        if vars(self).get("_cancel_at_deletion"):
            self.cancel(check=False)

    def _interrupt(self, timeout: bool = False) -> None:
        self.sendoff.requeue()

    def _get_outcome_and_result(self) -> tuple[str, Any]:
        try:
            return "success", self.sendoff.results()[self.task_id] if self.task_id else self.sendoff.result()
        except Exception as error:
            if isinstance(error.__cause__, RemoteTraceback):
                return "error", str(error.__cause__)
            if isinstance(error, CancelledError):
                raise UncompletedJobError(f"Job {self.job_id} has not produced any output (state: CANCELLED)") from None
            if isinstance(error, JobError):
                message = f"Job {self.job_id} has not produced any output (state: {self.state})\n{error}"
                raise UncompletedJobError(message) from None
            if isinstance(error, Error):
                raise
            return "error", traceback.format_exc()

    def _get_logs_string(self, name: str) -> str | None:
        text: str = getattr(self.sendoff, name)(self.task_id)
        return text if text or self.sendoff.info()["attempts"] else None
