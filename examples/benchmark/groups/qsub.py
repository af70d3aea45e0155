"""No-op items on Grid Engine, and on OpenPBS if PBS_PREFIX names it; one job each."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness import CHECKOUT, WORKLOADS, Bench, Row, output, seconds, until

ITEMS, RUNS = 200, 3
CLUSTER = CHECKOUT / "integration/qsub/cluster"
# Each runs a program directly, which is the quickest way that its scheduler has.
BARE = {
    "gridengine": f"-t 1-{ITEMS} -j y -o /dev/null -b y -shell n",
    "pbs": f"-J 1-{ITEMS} -j oe -o /dev/null --",
}
SET_SLOTS = {
    "gridengine": ["qconf", "-mattr", "queue", "slots", "{}", "main"],
    "pbs": ["qmgr", "-c", "set node n1,n2 resources_available.ncpus={}"],
}
# With many, the CPUs are the limit and not the scheduler.
SLOTS = [4, 64]


def compare(cluster: Path, scheduler: str, run: str) -> tuple[float, float]:
    def settle() -> None:
        until(lambda: not output(CLUSTER, "run", cluster, "qstat"), pause=0.5)

    def bare_array() -> None:
        output(CLUSTER, "run", cluster, "qsub", *BARE[scheduler].split(), "/bin/sh", "-c", f"echo >>{done}")
        until(lambda: done.exists() and done.stat().st_size == ITEMS, pause=0.01)

    done = cluster / f"home/done.{run}"
    bare = seconds(bare_array)
    settle()
    ours = output(CLUSTER, "run", cluster, cluster / "benchmark", f"map-on-{scheduler}", f"logs.{run}", ITEMS)
    settle()
    return json.loads(ours)["seconds"], bare


def measure(_: Bench) -> Iterator[Row]:
    for scheduler, title in [("gridengine", "Grid Engine"), ("pbs", "OpenPBS")]:
        if scheduler == "pbs" and "PBS_PREFIX" not in os.environ:
            print("OpenPBS is not measured: PBS_PREFIX is not set", file=sys.stderr)
            continue
        with TemporaryDirectory(dir="/tmp") as scratch:
            os.chmod(scratch, 0o755)
            output(CLUSTER, "up", cluster := Path(scratch, "cluster"), scheduler)
            try:
                shutil.copy(WORKLOADS, cluster)
                for slots in SLOTS:
                    output(CLUSTER, "root", cluster, *(word.format(slots) for word in SET_SLOTS[scheduler]))
                    runs = [compare(cluster, scheduler, f"{slots}.{run}") for run in range(RUNS)]
                    ours, bare = map(median, zip(*runs, strict=True))
                    yield Row(
                        f"{title}: {ITEMS} no-op items, one job each, in {2 * slots} slots",
                        f"{ours:.1f} s",
                        f"a bare array {bare:.1f} s",
                        f"{ours / bare:.2f} times the bare array",
                        "within 1.3 times the bare array",
                        ours / bare <= 1.3,
                    )
            finally:
                output(CLUSTER, "down", cluster)
