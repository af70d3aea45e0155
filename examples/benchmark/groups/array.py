"""No-op items on Slurm, one job each."""

from collections.abc import Iterator

from harness import Bench, Row, output, peer, seconds, until

ITEMS = 200


def bare_array(bench: Bench) -> None:
    folder = bench.folder()
    done = folder / "done"
    done.touch()
    # `sbatch --wait` would add seconds of its own back-off.
    script = "#!/bin/bash\nsrun true && echo >>done\n"
    output("sbatch", f"--array=0-{ITEMS - 1}", f"--chdir={folder}", stdin=script)
    until(lambda: done.stat().st_size == ITEMS, pause=0.01)


def measure(bench: Bench) -> Iterator[Row]:
    bench.slurm()
    bare = seconds(lambda: bare_array(bench))
    bench.slurm()
    ours = bench.workload("map", bench.folder(), ITEMS)["seconds"]
    bench.slurm()
    theirs = peer("submitit", "array", bench.folder(), ITEMS)
    bench.slurm()

    yield Row(
        f"Slurm: {ITEMS} no-op items, one job each",
        f"{ours:.1f} s",
        f"a bare array of `srun true` {bare:.1f} s; submitit {theirs:.1f} s",
        f"{ours / bare:.2f} times the bare array; {theirs / ours:.1f} times faster than submitit",
        "within 1.2 times the bare array",
        ours / bare <= 1.2,
    )
