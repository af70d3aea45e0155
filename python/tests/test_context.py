"""Checkpoints, metrics and ranks."""

import math
import os
import subprocess
import threading
import time
from pathlib import Path

import pytest

import sendoff


def count(steps):
    """Counts until the file `gate` exists, and then to `steps`."""
    ctx = sendoff.context()
    first = step = ctx.restore(0)
    while step < steps or not Path("gate").exists():
        step += 1
        ctx.report(step=step, loss=math.nan)
        ctx.progress(step, steps)
        try:
            ctx.checkpoint(step)
        except Exception:
            raise AssertionError("a stop is no Exception") from None
        time.sleep(0.01)
    return first, step, ctx.attempt


def test_a_function_can_be_called_directly(here):
    Path("gate").touch()
    ctx = sendoff.context()
    assert count(3) == (0, 3, 1)
    assert (ctx.job_id, ctx.rank, ctx.world_size, ctx.interrupted, ctx.time_left) == (None, 0, 1, False, None)
    assert ctx.dir == ctx.dir != sendoff.context().dir and ctx.dir.is_dir()
    with pytest.raises(TypeError, match="'loss' must be one number"):
        ctx.report(loss="0.5")


def test_a_requeued_job_resumes_and_reports_each_step_once(executor, until):
    job = executor.submit(count, 5)
    until(job.metrics)
    job.requeue()
    until(lambda: job.info()["attempts"] == 2)
    Path("gate").touch()
    first, last, attempt = job.result()
    assert first > 0 and attempt == 2
    assert [record["step"] for record in job.metrics()] == list(range(1, last + 1))
    assert math.isnan(job.metrics()[0]["loss"]) and "<svg" in job.plot("step")._repr_svg_()


def test_a_state_that_cannot_be_pickled_is_named(executor):
    with pytest.raises(sendoff.Error, match="the checkpoint cannot be pickled"):
        executor.submit(lambda: sendoff.context().save(threading.Lock())).result()


def test_ranks_know_their_places(executor):
    def place():
        ctx = sendoff.context()
        return ctx.rank, ctx.world_size, os.environ["RANK"], ctx.rendezvous[1] == int(os.environ["MASTER_PORT"])

    assert executor.with_options(tasks_per_node=2).submit(place).results() == [(0, 2, "0", True), (1, 2, "1", True)]


def test_a_job_can_submit_jobs(executor):
    def outer():
        return sendoff.Executor("logs").submit(lambda: (sendoff.context().job_id, os.environ.get("RANK"))).result()

    job = executor.with_options(tasks_per_node=1).submit(outer)
    inner, rank = job.result()
    assert inner not in (None, job.id) and rank is None


def test_a_jobs_children_can_still_be_terminated(executor):
    def with_a_pool():
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(time.sleep, (600,))
        child = multiprocessing.get_context("fork").Process(target=with_a_program)
        child.start()
        child.join()
        return child.exitcode, with_a_program()

    def with_a_program():
        program = subprocess.Popen(["sleep", "600"])
        program.terminate()
        assert program.wait(60) == -15 and sendoff.context().rank == 0

    assert executor.submit(with_a_pool).result(120) == (0, None)


def with_workers(start):
    """Has workers that die of a SIGTERM, as a DataLoader's do, and needs them before it can save."""
    import multiprocessing
    import signal
    from concurrent.futures import ProcessPoolExecutor

    ctx = sendoff.context()
    step = first = ctx.restore(0)
    with ProcessPoolExecutor(
        2, multiprocessing.get_context(start), signal.signal, (signal.SIGTERM, signal.SIG_DFL)
    ) as pool:
        while ctx.attempt == 1:
            is_stopping = ctx.interrupted
            list(pool.map(time.sleep, [0.3 if is_stopping else 0.01] * 2))
            step += 1
            ctx.report(step=step)
            if is_stopping:
                ctx.checkpoint(step)
    return first


def with_a_data_loader(start):
    import torch

    ctx = sendoff.context()
    step = first = ctx.restore(0)
    for _ in torch.utils.data.DataLoader(
        range(10**9 * (ctx.attempt == 1)), num_workers=2, multiprocessing_context=start
    ):
        time.sleep(0.3 if ctx.interrupted else 0.01)
        step += 1
        ctx.report(step=step, loss=torch.ones(1, requires_grad=True))
        ctx.checkpoint(step)
    return first


@pytest.mark.slurm
@pytest.mark.parametrize("train", [with_workers, with_a_data_loader])
def test_it_saves_under_preemption_with_workers(executor, until, train):
    if train is with_a_data_loader:
        pytest.importorskip("torch")
    nodes = {"n1": "fork", "n2": "spawn", "n3": "forkserver"}
    low = executor.with_options(partition="low-nograce", cpus=4)
    jobs = {node: low.with_options(nodelist=node).submit(train, start) for node, start in nodes.items()}
    for node, job in jobs.items():
        until(lambda job=job: job.done() and job.result() or len(job.metrics()) > 3)
        executor.with_options(partition="high", cpus=4, nodelist=node).submit(int)
    for job in jobs.values():
        assert job.result() == job.metrics()[-1]["step"] > 3
        assert "preempted" in job.stderr()
