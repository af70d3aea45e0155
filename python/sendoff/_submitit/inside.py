"""A submitit function inside its job."""

from __future__ import annotations

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import DelayedSubmission, UncompletedJobError

from .. import _pickles
from .._context import Link, context
from .._errors import Stopped

#: `TorchDistributedEnvironment.export` refuses to replace these.
TORCH = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")
ID, ARRAY, ITEM = "SUBMITIT_SENDOFF_JOB_ID", "SUBMITIT_SENDOFF_ARRAY_ID", "SUBMITIT_SENDOFF_ITEM"


class SendoffJobEnvironment(submitit.JobEnvironment):  # type: ignore[misc]
    _env = {"job_id": ID, "array_job_id": ARRAY, "array_task_id": ITEM}

    hostnames = property(lambda _: context().hosts)
    num_tasks = property(lambda _: context().world_size)
    num_nodes = property(lambda _: len(context().hosts))
    node = property(lambda _: context().node_rank)
    global_rank = property(lambda _: context().rank)
    local_rank = property(lambda _: context().local_rank)

    def _requeue(self, countdown: int) -> None:
        raise Stopped


def pickled(submission: DelayedSubmission) -> bytes:
    return _pickles.dumps(submission, "the submission")


def _link(name: Path, target: str | Path) -> None:
    """Puts one of sendoff's files where submitit's `paths` name it. Nothing else needs that."""
    with suppress(OSError):
        name.parent.mkdir(parents=True, exist_ok=True)
        (new := name.with_name(f".{name.name}.{os.getpid()}")).symlink_to(target)
        new.replace(name)


def _enter(folder: str) -> Any:
    job_id = str(context().job_id)
    array, _, item = job_id.partition("_")
    for name in TORCH:
        os.environ.pop(name, None)
    os.environ.update({"SUBMITIT_EXECUTOR": "sendoff", "SUBMITIT_FOLDER": folder, ID: job_id})
    os.environ.update({ARRAY: array, ITEM: item} if item else {})
    paths = SendoffJobEnvironment().paths
    for stream, name in enumerate((paths.stdout, paths.stderr), 1):
        if os.path.isfile(log := os.readlink(f"/proc/self/fd/{stream}")):
            _link(name, log)
    return paths


def _save(path: Path, data: bytes) -> None:
    with (new := path.with_suffix(".new")).open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    new.replace(path)


def run(folder: str, submission: DelayedSubmission) -> Any:
    """Runs the submission, or the one that its `checkpoint` gave in an earlier attempt.

    As in submitit, only rank 0 saves, and all ranks resume from that.
    """
    ctx, link, paths = context(), Link.current, _enter(folder)
    assert link
    can_save = hasattr(submission.function, "checkpoint")
    saved = ctx.dir / "submission.pkl" if can_save else Path()
    if can_save and saved.exists():
        submission = _pickles.loads(saved.read_bytes(), takes_classes_by_name=True)
        if submission is None:
            raise UncompletedJobError("Job not requeued because: checkpoint function returned None.")

    def stop(number: int, frame: object) -> None:
        if (
            Link.current is not link
            or not link.is_in_function
            or ctx.rank
            or not hasattr(submission.function, "checkpoint")
        ):
            return
        if link.lock.locked():
            # Raising now would cut a request in two.
            threading.Timer(0.01, os.kill, (os.getpid(), number)).start()
            return
        _save(saved, pickled(submission._checkpoint_function()))
        _link(paths.submitted_pickle, saved)
        raise Stopped

    signal.signal(signal.SIGUSR2, stop)
    link.ask("signal_at_stop")
    return submission.result()
