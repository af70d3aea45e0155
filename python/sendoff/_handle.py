"""What jobs and arrays have in common."""

from __future__ import annotations

import json
import signal
import subprocess
import threading
import time
from typing import Any

from . import _command, _display, _options
from ._command import Place
from ._errors import Error

#: While a submission is pickled, its `ids` collects the handles that it holds.
captured = threading.local()


class Handle:
    #: When this process last restarted anything, after which a failure may no longer hold.
    _last_restart = 0.0

    def __init__(self, place: Place, id: str) -> None:
        self._place = place
        #: sendoff's id, which `Executor.attach` and the command take.
        self.id = id

    def _request(self, request: Any) -> Any:
        return {"job": (self._place, self.id, request)}

    def _ask(self, request: Any) -> Any:
        return _command.ask(self._request(request))

    def _restart(self, request: Any) -> Any:
        try:
            return self._ask(request)
        finally:
            Handle._last_restart = time.monotonic()

    def _place_in_pickle(self) -> Place:
        """A job that is given this handle runs after it, and on the cluster, where it needs no login."""
        if (ids := getattr(captured, "ids", None)) is None:
            return self._place
        ids.append(self.id)
        return (self._ask("identity")[1]["folder"], None) if self._place[1] else self._place

    @property
    def state(self) -> str:
        """Such as `pending`, `running`, `completed`, `failed` or `cancelled`."""
        return str(self._ask("state"))

    def wait(self, timeout: float | None = None) -> str:
        """Waits until it has finished, with all of its items, and gives its state."""
        request = self._request("wait")
        with _display.Waiting(self, timeout) as waiting, _command.Request(request, waiting.tick) as asked:
            return str(asked.answer()[1])

    def info(self) -> dict[str, Any]:
        """What `sendoff status --json` gives."""
        return dict(self._ask("info"))

    def events(self) -> list[dict[str, Any]]:
        """Its history, as `sendoff events --json` gives it."""
        return list(self._ask("events"))

    def hold(self) -> None:
        """Keeps it from starting."""
        self._ask("hold")

    def release(self) -> None:
        """Ends a hold."""
        self._ask("release")

    def requeue(self, *, hold: bool = False) -> None:
        """Has it save, and queues it again."""
        self._ask({"requeue": hold})

    def prune(self) -> None:
        """Gives it up for good, without failing what depends on it."""
        self._restart("prune")

    def signal(self, number: signal.Signals | int | str) -> None:
        """Sends its processes a signal."""
        self._ask({"signal": number if isinstance(number, str) else str(int(number))})

    def update(self, **options: Any) -> None:
        """Changes options while it waits."""
        self._ask({"update": _options.as_json(options)})

    def restart(self, **options: Any) -> None:
        """Runs it again, from its checkpoint if it did not complete, with these options changed."""
        self._restart({"restart": _options.as_json(options)})

    def restart_dependents(self) -> int:
        """Restarts what failed because this did, and says how many."""
        return int(self._restart("restart_dependents"))

    def plot(self, metric: str | None = None, *, against: str | None = None, log: bool = False) -> _display.Picture:
        """The timeline, or a curve of this metric for each item."""
        flags = {"folder": self._place[0], "login": self._place[1], "metric": metric, "against": against}
        words = [f"--{name}={value}" for name, value in flags.items() if value is not None] + ["--log"] * log
        done = subprocess.run([_command.program(), "plot", "--json", *words, self.id], capture_output=True)
        if not done.stdout:
            raise Error(done.stderr.decode(errors="replace").strip().removeprefix("sendoff: "))
        _display.notice(done.stderr)
        return _display.Picture(json.loads(done.stdout)["svg"])

    def __repr__(self) -> str:
        return f"<sendoff.{type(self).__name__} {self.id}>"
