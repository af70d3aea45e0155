"""Many short commands on this machine, two at a time."""

from collections.abc import Iterator
from statistics import median

from harness import Bench, Row, expect, output, seconds
from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

COMMANDS = 5_000


def with_hyperqueue(bench: Bench) -> float:
    """Its server and worker are up before the clock starts, and it is spared a log for each command."""
    with LocalCluster(str(bench.folder()), WorkerConfig(cores=2)) as cluster:
        client = cluster.client()

        def work() -> None:
            job = Job()
            for _ in range(COMMANDS):
                job.program(["/bin/true"], stdout=None, stderr=None)
            expect(client.wait_for_jobs([client.submit(job)]), True)

        return seconds(work)


def measure(bench: Bench) -> Iterator[Row]:
    own_times, xargs_times = [], []
    for _ in range(3):
        xargs_times.append(seconds(lambda: output("xargs", "-P2", "-n1", "/bin/true", stdin="x\n" * COMMANDS)))
        own_times.append(bench.workload("commands", bench.folder(), COMMANDS)["seconds"])
    ours, xargs = COMMANDS / median(own_times), COMMANDS / median(xargs_times)
    hyperqueue = COMMANDS / with_hyperqueue(bench)

    yield Row(
        f"Local: {COMMANDS:,} `/bin/true` commands, 2 at a time",
        f"{ours:,.0f} a second",
        f"HyperQueue {hyperqueue:,.0f}; `xargs -P2` {xargs:,.0f}",
        f"{ours / hyperqueue:.1f} times HyperQueue; {ours / xargs:.2f} of xargs",
        "ahead of HyperQueue, and 0.8 of xargs",
        ours > hyperqueue and ours / xargs >= 0.8,
    )
