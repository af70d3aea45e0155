"""What a function can ask of its job."""

from __future__ import annotations

import _thread
import json
import os

from . import _signals, _wire
from ._errors import Error, Stopped
from ._values import decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from pathlib import Path
    from typing import IO, Any, SupportsFloat, TypeVar

    State = TypeVar("State")

_RANK_VARIABLE = "SENDOFF_PYTHON_RANK"


class Link:
    """An interpreter's connection to its job."""

    #: It is set in the process that runs the function, and not in its children.
    current: Link | None = None

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self.reader, self.writer = reader, writer
        # It is held except while the function runs, and then for each request.
        self.lock = _thread.allocate_lock()
        self.is_in_function = False

    def send(self, tag: bytes, about: Any = None, data: bytes = b"") -> None:
        _wire.write(self.writer, tag, about, data)
        self.writer.flush()

    def ask(self, request: Any, state: Any = None) -> _wire.Frame:
        failed: Error | None = None
        with self.lock:
            if not self.is_in_function:
                raise Error("the job's function has returned, so its context can no longer be used")
            self.send(_wire.REQUEST, request)
            while (answer := _wire.read(self.reader))[0] == _wire.DUMP:
                try:
                    self.send(*encode(state, "the checkpoint"))
                except Error as error:
                    failed = error
                    self.send(_wire.ERROR, {"message": str(error)})
        if answer[0] == _wire.STOPPED:
            raise Stopped
        if answer[0] == _wire.ERROR:
            raise failed or Error(answer[1]["message"])
        return answer


def _ask(request: Any, state: Any = None) -> _wire.Frame:
    if Link.current:
        return Link.current.ask(request, state)
    if _RANK_VARIABLE in os.environ:
        raise Error("a child process of a job can read its ranks and CPUs; make other calls in the job's function")
    return _wire.END, None, b""


def _of_rank(name: str, outside: Any) -> Any:
    return json.loads(os.environ.get(_RANK_VARIABLE, "{}")).get(name, outside)


def context() -> Context:
    """The running job's context. Outside a job it is one of a single rank that keeps nothing."""
    if Link.current:
        _signals.shield_fork_server()
    return Context()


class Context:
    """Checkpoints, metrics and ranks. `sendoff.context()` gives it."""

    __module__ = "sendoff"

    def restore(self, default: State) -> State:
        """The last saved state, or else `default`. From this call on, the job resumes after an interruption."""
        answer = _ask("restore")
        if answer[0] == _wire.END:
            return default
        state: State = decode(answer, "the checkpoint", takes_classes_by_name=True)
        return state

    def checkpoint(self, state: object) -> None:
        """Saves when that is due. When the job is being stopped, saves and raises `Stopped`."""
        _ask("checkpoint", state)

    def save(self, state: object) -> None:
        """Saves now."""
        _ask("save", state)

    def report(self, record: Mapping[str, SupportsFloat] | None = None, /, **numbers: SupportsFloat) -> None:
        """Appends a record of named numbers to the job's metrics."""
        _ask({"report": [(str(name), _number(name, value)) for name, value in {**(record or {}), **numbers}.items()]})

    def progress(self, done: int, total: int) -> None:
        """Sets what a progress bar shows."""
        _ask({"progress": (max(int(done), 0), max(int(total), 0))})

    @property
    def interrupted(self) -> bool:
        """True once the job is being stopped. Save in your own way, and raise `Stopped`."""
        return bool(_ask("interrupted")[1])

    @property
    def job_id(self) -> str | None:
        """The id of this job or item, and None outside a job."""
        job_id: str | None = _ask("job_id")[1]
        return job_id

    @property
    def attempt(self) -> int:
        """Which start this is, from 1."""
        return int(_ask("attempt")[1] or 1)

    @property
    def time_left(self) -> float | None:
        """The seconds until the time limit, if there is one."""
        seconds: float | None = _ask("time_left")[1]
        return seconds

    @property
    def dir(self) -> Path:
        """A folder that lasts across attempts. Outside a job, each context has a new one until Python exits."""
        from pathlib import Path

        if (path := _ask("dir")[1]) is None and (path := vars(self).get("temporary")) is None:
            import atexit
            import shutil
            import tempfile

            path = vars(self)["temporary"] = tempfile.mkdtemp(prefix="sendoff-")
            atexit.register(shutil.rmtree, path, ignore_errors=True)
        return Path(path)

    @property
    def rank(self) -> int:
        return int(_of_rank("rank", 0))

    @property
    def local_rank(self) -> int:
        return int(_of_rank("local_rank", 0))

    @property
    def node_rank(self) -> int:
        return int(_of_rank("node_rank", 0))

    @property
    def world_size(self) -> int:
        return int(_of_rank("world_size", 1))

    @property
    def cpus(self) -> int:
        """This task's share of its allocation."""
        return int(_of_rank("cpus", len(os.sched_getaffinity(0))))

    @property
    def hosts(self) -> list[str]:
        return list(_of_rank("hosts", [os.uname().nodename]))

    @property
    def rendezvous(self) -> tuple[str, int]:
        """A host and a port at which the ranks can meet."""
        host, port = _of_rank("rendezvous", ("127.0.0.1", 29500))
        return host, port


def _number(name: str, value: Any) -> float | str:
    from ._shown import as_json

    try:
        if not isinstance(value, (str, bytes)):
            # A tensor that has a gradient warns if it is given to float.
            return as_json(float(value.item() if hasattr(value, "item") else value))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise TypeError(f"the metric {name!r} must be one number, and is a {type(value).__name__}")
