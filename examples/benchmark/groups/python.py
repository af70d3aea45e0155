"""Python functions, through the package."""

import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import submitit
from harness import Bench, Row, expect, peer, seconds

import sendoff

ITEMS, MILLION = 200, 1_000_000


def round_trip(executor: sendoff.Executor | submitit.LocalExecutor, count: int) -> float:
    # A function from a cell is pickled whole, as this lambda is.
    return median(seconds(lambda: expect(executor.submit(lambda x: x, 7).result(), 7)) for _ in range(count))


def million(folder: Path) -> tuple[float, int]:
    """The seconds, and the peak bytes of this interpreter and of the command that serves it."""

    def run() -> None:
        results = sendoff.Executor(folder, executor="slurm", workers=2).map(abs, range(MILLION))
        expect(sum(result == item for item, result in enumerate(results)), MILLION)

    took = seconds(run)
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    peaks = [Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0] for pid in ["self", *children]]
    return took, 1024 * sum(map(int, peaks))


def measure(bench: Bench) -> Iterator[Row]:
    ours = round_trip(sendoff.Executor(bench.folder(), executor="local"), 51)
    theirs = round_trip(submitit.LocalExecutor(bench.folder()), 5)
    yield Row(
        "Python, local: submit one function and get its result",
        f"{ours * 1000:.0f} ms",
        f"submitit {theirs * 1000:,.0f} ms, which is its polling interval",
        f"{theirs / ours:.1f} times faster",
        "5 times faster",
        theirs / ours >= 5,
    )

    bench.slurm()
    executor = sendoff.Executor(bench.folder(), executor="slurm")
    ours = seconds(lambda: expect(list(executor.map(abs, range(ITEMS))), list(range(ITEMS))))
    bench.slurm()
    theirs = peer("submitit", "array", bench.folder(), ITEMS)
    bench.slurm()
    yield Row(
        f"Python, Slurm: {ITEMS} no-op items, one job each",
        f"{ours:.1f} s",
        f"submitit {theirs:.1f} s",
        f"{theirs / ours:.1f} times faster",
        "2 times faster",
        theirs / ours >= 2,
    )

    with ProcessPoolExecutor(1, get_context("spawn")) as kernel:
        took, peak = kernel.submit(million, bench.folder()).result()
    bench.slurm()
    rate, bag, [(_, ray), _] = MILLION / took, peer("dask", "bag", bench.folder(), MILLION), peer("ray", "calls")
    yield Row(
        "Python, Slurm: 1,000,000 no-op items on 2 workers",
        f"{rate:,.0f} a second, {peak / 1e6:.0f} MB in the kernel and its command",
        f"Dask's bag {bag:,.0f} a second; Ray's tasks {ray:,.0f}",
        f"{rate / bag:.1f} times the bag's rate; {rate / ray:.0f} times Ray's",
        "ahead of the bag, 10 times Ray, under 200 MB",
        rate > bag and rate >= 10 * ray and peak < 200e6,
    )
