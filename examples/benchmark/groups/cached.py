"""A million cached no-op closures on two Slurm workers, and then ten more."""

from collections.abc import Iterator
from statistics import median

from harness import Bench, Row, expect, files_in

MILLION = 1_000_000


def measure(bench: Bench) -> Iterator[Row]:
    firsts, seconds, added = [], [], []
    for _ in range(5):
        bench.slurm()
        folder = bench.folder()
        firsts.append(bench.workload("cached", folder, MILLION)["seconds"])
        bench.slurm()
        before = len(files_in(folder))
        again = bench.workload("cached", folder, MILLION + 10)
        expect(again["reused"], MILLION)
        seconds.append(again["seconds"])
        bench.slurm()
        added.append(len(files_in(folder)) - before)
    first, second = median(firsts), median(seconds)
    yield Row(
        "Slurm: 1,000,000 cached closures and 10 new ones",
        f"{second:.1f} s, {max(added)} new files",
        f"the million: {first:.1f} s",
        f"{second / first:.2f} times the time",
        "less time, in under 1,000 new files",
        second < first and max(added) < 1000,
    )
