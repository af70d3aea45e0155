"""No-op items on Slurm, one job each."""

import logging
from collections.abc import Iterator

import submitit
from harness import Bench, Row, expect, output, seconds, until

ITEMS = 200


def bare_array(bench: Bench) -> None:
    folder = bench.folder()
    done = folder / "done"
    done.touch()
    # `sbatch --wait` would add seconds of its own back-off.
    script = "#!/bin/bash\nsrun true && echo >>done\n"
    output("sbatch", f"--array=0-{ITEMS - 1}", f"--chdir={folder}", stdin=script)
    until(lambda: done.stat().st_size == ITEMS, pause=0.01)


def with_submitit(bench: Bench) -> None:
    # It asks sacct, which this cluster lacks, and then finds its results in the folder.
    logging.getLogger("submitit").setLevel(logging.ERROR)
    executor = submitit.SlurmExecutor(bench.folder())
    executor.update_parameters(array_parallelism=ITEMS)
    expect([job.result() for job in executor.map_array(abs, range(ITEMS))], list(range(ITEMS)))


def measure(bench: Bench) -> Iterator[Row]:
    bench.slurm()
    bare = seconds(lambda: bare_array(bench))
    bench.slurm()
    ours = bench.workload("map", bench.folder(), ITEMS)["seconds"]
    bench.slurm()
    theirs = seconds(lambda: with_submitit(bench))
    bench.slurm()

    yield Row(
        f"Slurm: {ITEMS} no-op items, one job each",
        f"{ours:.1f} s",
        f"a bare array of `srun true` {bare:.1f} s; submitit {theirs:.1f} s",
        f"{ours / bare:.2f} times the bare array; {theirs / ours:.1f} times faster than submitit",
        "within 1.2 times the bare array",
        ours / bare <= 1.2,
    )
