"""Waiting, controlling, and what outlives a kernel."""

import asyncio
import os
import signal
import threading
import time
from concurrent import futures
from datetime import timedelta
from pathlib import Path

import pytest

import sendoff


def fail_at_first():
    assert sendoff.context().attempt > 1
    return "mended"


def test_jobs_are_futures(executor):
    held, done, failed = (
        executor.with_options(hold=True).submit(int, 1),
        executor.submit(int, 2),
        executor.submit(int, "x"),
    )
    assert isinstance(executor, futures.Executor) and isinstance(held, futures.Future)
    assert futures.wait([held, failed], return_when=futures.FIRST_EXCEPTION).done == {failed}
    assert next(futures.as_completed([held, done])) is done
    with pytest.raises(futures.TimeoutError):
        held.result(0.05)
    assert (held.done(), held.running(), held.state) == (False, False, "held")
    assert executor.attach(done.id).done() and executor.attach(done.id).result(0) == 2
    # A callback may wait for another job.
    seen, other = futures.Future(), executor.with_options(after=held).submit(int, 3)
    held.add_done_callback(lambda job: seen.set_result(job.result() + other.result()))
    held.release()
    assert seen.result(120) == 4


def test_many_futures_share_one_wait(executor):
    array = executor.with_options(workers=1, hold=True).map(abs, range(300))
    threads, jobs = threading.active_count(), array[:]
    assert not futures.wait(jobs, 0.05).done and threading.active_count() <= threads + 2
    array.release()
    assert sorted(job.result() for job in futures.as_completed(jobs)) == list(range(300))
    assert sorted(array.as_completed()) == [(n, n) for n in range(300)]
    assert (next(array), next(array), array[-1].result(), array.wait()) == (0, 1, 299, "completed")


def test_asyncio_waits_and_its_timeout_leaves_the_job(executor):
    async def main():
        held = executor.with_options(hold=True).submit(int, 1)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(held, 0.05)
        held.release()
        return await asyncio.gather(held, asyncio.get_running_loop().run_in_executor(executor, int, 2))

    assert asyncio.run(main()) == [1, 2]


def test_a_cancelled_job_stays_so_until_it_is_restarted(executor, until):
    job = executor.submit(lambda: Path("gate").exists() or time.sleep(600))
    until(job.running)
    assert job.cancel() and job.cancelled() and futures.wait([job], 0).done
    with pytest.raises(futures.CancelledError):
        job.result()
    assert executor.attach(job.id).wait() == "cancelled"
    Path("gate").touch()
    job.restart()
    assert (job.result(), job.cancel(), job.cancelled()) == (True, False, False)


def test_a_wait_after_a_cancel_lasts_until_the_job_has_saved(executor, until):
    def save_slowly():
        ctx = sendoff.context()
        if not ctx.restore(False):
            Path("started").touch()
            while not (ctx.interrupted and Path("gate").exists()):
                time.sleep(0.02)
            ctx.checkpoint(True)
        return ctx.attempt

    job = executor.submit(save_slowly)
    until(Path("started").exists)
    assert job.cancel()
    with pytest.raises(futures.TimeoutError):
        job.wait(0)
    Path("gate").touch()
    assert job.wait() == "cancelled"
    job.restart()
    assert job.result() == 2
    assert repr(executor.jobs()) == f"{job.id}  'save_slowly'  completed"


def test_a_failure_does_not_outlast_a_restart(executor):
    array = executor.map(lambda _: fail_at_first(), [0])
    item = array[0]
    assert isinstance(item.exception(), AssertionError)
    assert (array.restart_failed(), item.result(), list(array)) == (1, "mended", ["mended"])


def test_jobs_outlive_an_interrupt_and_their_kernel(executor, python):
    script = """
        import os, signal, threading, sendoff
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with sendoff.Executor("logs", hold=True) as executor:
                array = executor.map(lambda n: n * n, [2, 3])
                threading.Timer(0.1, os.killpg, (0, signal.SIGINT)).start()
                list(array)
        except KeyboardInterrupt:
            print(array.id, array.state, flush=True)
        os._exit(0)
    """
    id, state = python(script).split()
    array = executor.attach(id)
    array.release()
    assert (state, list(array), [job.id for job in executor.jobs()]) == ("held", [4, 9], [id])


def test_a_wait_ends_if_the_command_is_killed_and_can_be_repeated(executor):
    job = executor.with_options(hold=True).submit(int, 5)
    futures.wait([job], 0)
    server = sendoff._command._servers.all[0].process
    os.kill(server.pid, signal.SIGKILL)
    server.wait()
    assert "try again" in str(job.exception(120))
    job.release()
    assert job.result() == 5


def test_shutdown_waits_or_cancels(executor):
    with executor:
        job = executor.with_options(cpus=1).submit(int)
    assert job.done()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)
    held = sendoff.Executor("logs", hold=True)
    array = held.map(int, [1, 2], timeout=0)
    with pytest.raises(futures.TimeoutError):
        list(array)
    held.shutdown(cancel_futures=True)
    assert array.states() == ["cancelled"] * 2


def test_options_and_profiles_are_the_commands(here):
    Path("sendoff.toml").write_text('[profile.small]\nfolder = "logs"\nhold = true\ncpus = 2\ncomment = "kept"')
    Path("sendoff.toml").chmod(0o644)
    executor = sendoff.Executor(profile="small", timeout=timedelta(hours=2), memory="100M")
    info = executor.with_options(cpus=1).submit(fail_at_first).info()
    assert (info["name"], info["state"]) == ("fail_at_first", "held")
    assert {"cpus": 1, "timeout": "2h", "memory": "100M", "comment": "kept"}.items() <= info["options"].items()
    for wrong, says in [
        ({"partitoin": "x"}, "partitoin.*partition"),
        ({"mem_gb": 4}, "did you mean memory"),
        ({"timeout": "soon"}, "timeout"),
        ({"cpus": -1}, "cpus"),
    ]:
        with pytest.raises(sendoff.Error, match=says):
            executor.with_options(**wrong)
    with pytest.raises(sendoff.Error, match="nothing-like-it"):
        executor.attach("nothing-like-it")
