"""Keeping a job's Python processes alive through the scheduler's SIGTERM, so that the function can save.

Slurm signals every process of a job. A DataLoader whose worker dies raises before the next checkpoint.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TERM = {signal.SIGTERM}
#: What each thread that is forking had blocked before.
_masks: dict[int, Any] = {}


def _carry_on(number: int, frame: object) -> None:
    """Unlike SIG_IGN, a handler is not passed on to the programs that the function runs."""


def shield() -> None:
    """Shields this process, and those that multiprocessing forks from it."""
    signal.signal(signal.SIGTERM, _carry_on)
    os.register_at_fork(before=_before_fork, after_in_parent=_restore_mask, after_in_child=_after_fork)


def shield_fork_server() -> None:
    """Its children count as dead once it has died. It is Python's default from 3.14."""
    if "multiprocessing" in sys.modules:
        from multiprocessing import forkserver

        modules = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
        if "sendoff._fork_server" not in modules:
            forkserver.set_forkserver_preload([*modules, "sendoff._fork_server"])


def _before_fork() -> None:
    """A child that is terminated at once would lose that signal to the handler that it has inherited."""
    _masks[_thread.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)


def _restore_mask() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.pop(_thread.get_ident()))


def _after_fork() -> None:
    if signal.getsignal(signal.SIGTERM) is _carry_on:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _restore_mask()
    if util := sys.modules.get("multiprocessing.util"):
        # These are called only in multiprocessing's own children.
        util.register_after_fork(shield_child, shield_child)


def shield_child(_: object = None) -> None:
    """Lets only a SIGTERM from this process or its parent through, as `terminate` sends it.

    The signal is blocked, since PyTorch replaces a worker's handler, and a handler is not told the sender.
    """
    import multiprocessing
    import threading

    if any(thread.name == "sendoff-shield" for thread in threading.enumerate()):
        return

    def filter_signals() -> None:
        while True:
            sender, parent = signal.sigwaitinfo(_TERM).si_pid, multiprocessing.parent_process()
            if sender in (os.getpid(), os.getppid(), parent and parent.pid):
                signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERM)
                signal.raise_signal(signal.SIGTERM)
                signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)

    signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)
    threading.Thread(target=filter_signals, name="sendoff-shield", daemon=True).start()
    _unblock_in_subprocesses()


def _unblock_in_subprocesses() -> None:
    """A program inherits what is blocked, and could then not be terminated."""
    import subprocess

    start = subprocess.Popen.__init__

    def start_unblocked(*args: Any, **kwargs: Any) -> None:
        before = signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERM)
        try:
            start(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]
