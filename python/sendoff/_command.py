"""The command `sendoff serve-python`, which does all of the work. Each request has a connection of its own."""

from __future__ import annotations

import io
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Optional

from . import _wire
from ._errors import Error
from ._exceptions import rebuild

#: A folder, and the login node that has it.
Place = tuple[str, Optional[str]]
TICK_SECONDS = 0.1


@cache
def program() -> str:
    """The command that was installed with this package, whether or not it is on the PATH."""
    if named := os.environ.get("SENDOFF_PYTHON_COMMAND"):
        return named
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        listed = [Path(str(file.locate())) for file in metadata.files("sendoff") or () if file.name == "sendoff"]
        # `pip install --target` lists it in the wrong place.
        for path in [Path(__file__).parents[1] / "bin" / "sendoff", *listed]:
            if path.is_file():
                return str(path.resolve())
    if found := shutil.which("sendoff"):
        return found
    raise Error("the command sendoff is not installed beside this package; install the wheel again")


class Server:
    def __init__(self) -> None:
        self.surroundings = _surroundings()
        self.door, theirs = socket.socketpair()
        notices, their_notices = os.pipe()
        try:
            # In a session of its own, it is spared the interrupt of a cell.
            self.process = subprocess.Popen(
                [program(), "serve-python"], stdin=theirs.fileno(), stderr=their_notices, start_new_session=True
            )
        except OSError as cause:
            raise Error(f"cannot start the command sendoff ({cause}); install the wheel again") from None
        finally:
            theirs.close()
            os.close(their_notices)
        os.set_blocking(notices, False)
        self.notices, self.printing = open(notices, "rb", buffering=0), threading.Lock()  # noqa: SIM115
        threading.Thread(target=self._follow, name="sendoff-notices", daemon=True).start()

    def print_notices(self) -> bool:
        """Passes them to `sys.stderr`, which is where a notebook shows them. Gives False at their end."""
        with self.printing, suppress(ValueError, OSError):
            while text := self.notices.read(1 << 16):
                print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)
            return text is None
        return not self.notices.closed and self.process.poll() is None

    def _follow(self) -> None:
        ready = select.poll()
        ready.register(self.notices, select.POLLIN)
        while ready.poll() and self.print_notices():
            pass
        self.process.wait()
        self.notices.close()


def _surroundings() -> tuple[str, dict[bytes, bytes]]:
    return os.path.realpath("/proc/self/cwd"), dict(os.environb)


class _Servers:
    """Waits stay with the first server. A submission needs one that has this process's directory and variables."""

    def __init__(self) -> None:
        self.lock, self.all = threading.Lock(), list[Server]()

    def connect(self, needs_surroundings: bool) -> tuple[Server, socket.socket]:
        with self.lock:
            self.all = [server for server in self.all if server.process.poll() is None] or [Server()]
            now = _surroundings() if needs_surroundings else self.all[0].surroundings
            server = next((server for server in self.all if server.surroundings == now), None)
            if server is None:
                for outdated in self.all[1:]:
                    outdated.door.shutdown(socket.SHUT_RDWR)
                    outdated.door.close()
                self.all[1:] = [server := Server()]
            ours, theirs = socket.socketpair()
            with theirs, suppress(ConnectionError):
                socket.send_fds(server.door, [b"\0"], [theirs.fileno()])
        ours.settimeout(None)
        return server, ours


_servers = _Servers()
os.register_at_fork(after_in_child=lambda: _Servers.__init__(_servers))


class _Ticking(io.RawIOBase):
    """Calls `tick` while it waits for bytes, which may draw a bar or raise at a deadline."""

    def __init__(self, connection: socket.socket, tick: Callable[[], None] | None) -> None:
        self.connection, self.tick, self.ready = connection, tick, select.poll()
        self.ready.register(connection, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self.tick and not self.ready.poll(TICK_SECONDS * 1000):
            self.tick()
        return self.connection.recv_into(buffer)


class Request:
    def __init__(self, request: Any, tick: Callable[[], None] | None = None) -> None:
        is_submission = isinstance(request, dict) and ("submit" in request or "open" in request)
        self.server, self.connection = _servers.connect(is_submission)
        self.reader = io.BufferedReader(_Ticking(self.connection, tick), 1 << 16)
        self.writer: Any = self.connection.makefile("wb", 1 << 16)
        self.send([(_wire.REQUEST, request, b"")])

    def __enter__(self) -> Request:
        return self

    def __exit__(self, *_: object) -> None:
        # A forked child may hold the socket too, and the command has to see its end.
        with self.connection, suppress(OSError), self.writer:
            self.connection.shutdown(socket.SHUT_RDWR)
        self.server.print_notices()

    def send(self, frames: Iterable[_wire.Frame]) -> None:
        """Stops early if the command has closed the connection. Its answer then says why."""
        for frame in frames:
            try:
                _wire.write(self.writer, *frame)
            except ConnectionError:
                return
        with suppress(ConnectionError):
            self.writer.flush()

    def answers(self) -> Iterator[_wire.Frame]:
        """A job's failure is one of these, and any other error is raised."""
        try:
            while (frame := _wire.read(self.reader))[0] != _wire.END:
                if frame[0] == _wire.ERROR and not frame[1]["failure"]:
                    raise rebuild(*frame[1:])
                yield frame
        except EOFError:
            raise Error("the command sendoff has ended unexpectedly; jobs run on, so try again") from None

    def answer(self) -> _wire.Frame:
        if (frame := next(self.answers()))[0] == _wire.ERROR:
            raise rebuild(*frame[1:])
        return frame


def ask(request: Any) -> Any:
    """The answer to a request that has one plain value."""
    with Request(request) as asked:
        return asked.answer()[1]
