"""The executor that submitit finds by its entry point."""

from __future__ import annotations

import functools
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import DelayedSubmission, FailedSubmissionError, JobPaths

from . import inside, parameters

GENERIC = submitit.AutoExecutor._typed_parameters()


def _with_prefix(prefix: str, caller: str) -> dict[str, Any]:
    """The keywords that `AutoExecutor` was given for another cluster, which it does not pass on."""
    frame = sys._getframe(2)
    is_auto = frame.f_globals.get("__name__") == "submitit.auto.auto"
    if is_auto and (frame.f_code.co_name != caller or "kwargs" not in frame.f_locals):
        raise RuntimeError(f"sendoff cannot read the slurm_ parameters of submitit {submitit.__version__}; use 1.5")
    given = frame.f_locals["kwargs"] if is_auto else {}
    return {name.removeprefix(prefix): value for name, value in given.items() if name.startswith(prefix)}


class SendoffExecutor(submitit.Executor):  # type: ignore[misc]
    def __init__(self, folder: str | Path, **own: Any) -> None:
        """`own` may have `max_num_timeout` and any keyword of `sendoff.Executor`."""
        super().__init__(folder)
        self.own = {"max_num_timeout": 3} | _with_prefix("slurm_", "flexible_init") | own
        self.own["max_timeouts"] = self.own.get("max_timeouts", self.own.pop("max_num_timeout"))
        self.max_pickle_size_gb = self.own.pop("max_pickle_size_gb", None)

    @classmethod
    def affinity(cls) -> int:
        """Installing sendoff must not move a program that did not ask for it."""
        return -1

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        return {"options"}

    def _internal_update_parameters(self, options: dict[str, Any] | None = None, **generic: Any) -> None:
        slurm = _with_prefix("slurm_", "_internal_update_parameters")
        for_all = {name: slurm.pop(name) for name in GENERIC if name in slurm}
        new = parameters.for_slurm(generic | for_all) | parameters.for_slurm(slurm)
        parameters.as_options(new)
        self.parameters.update(new)
        self.own |= options or {}

    def _internal_process_submissions(self, submissions: list[DelayedSubmission]) -> list[Any]:
        from .._errors import Error
        from .._executor import Executor
        from .job import SendoffJob

        options = parameters.as_options(parameters.DEFAULTS | self.parameters)
        if len(submissions) == 1:
            del options["max_running"]
        if any(hasattr(each.function, "checkpoint") for each in submissions):
            options["resumable"] = True
        run = functools.partial(inside.run, str(self.folder))
        session = {name: value for name, value in self.own.items() if name in ("executor", "profile", "login")}
        try:
            executor = Executor(JobPaths.get_first_id_independent_folder(self.folder), **session, **options)
            executor = executor.with_options(**{name: it for name, it in self.own.items() if name not in session})
            handles = (
                [executor.submit(run, *submissions)] if len(submissions) == 1 else executor.map(run, submissions)[:]
            )
        except Error as error:
            raise FailedSubmissionError(str(error)) from error.__cause__
        ranks = range(handles[0].info()["ranks"])
        jobs = [SendoffJob(self.folder, handle.id, ranks, handle._place) for handle in handles]
        for job, submission in zip(jobs, submissions):
            # Only `submission()` reads this file, and a checkpoint may have taken its name already.
            with suppress(OSError):
                job.paths.folder.mkdir(parents=True, exist_ok=True)
                with job.paths.submitted_pickle.open("xb") as file:
                    file.write(inside.pickled(submission))
        return jobs
