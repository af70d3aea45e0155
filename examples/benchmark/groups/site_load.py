"""What a site's NFS server and controller are asked. It is counted in the guest of `integration/run --nfs`."""

import json
import sys
from collections.abc import Iterator

from harness import CHECKOUT, Bench, Row, output

COUNTER = CHECKOUT / "examples/benchmark/site_counts.py"
# A client checks the folders on a path again every minute or so, which one count may hold and another not.
RECHECKS = 7


def count(part: str) -> dict[str, float]:
    said = output(CHECKOUT / "integration/run", "--nfs", "--exec", sys.executable, "-B", COUNTER, part)
    counts: dict[str, float] = json.loads(next(line for line in said.splitlines() if line.startswith("{")))
    return counts


def measure(_: Bench) -> Iterator[Row]:
    running = count("running")
    few, many = running["files, 8"], running["files, 64"]
    yield Row(
        "NFS: a running job that nobody watches",
        f"{few:.0f} calls a minute for 8 ranks, {many:.0f} for 64",
        f"submitit {running['files, submitit']:.0f}",
        "",
        "at most 30, and no more for 64",
        max(few, many) <= 30 and many <= few + RECHECKS,
    )
    few, many = running["controller, 8"], running["controller, 64"]
    yield Row(
        "Slurm: queries from inside an undisturbed job",
        f"{few:.0f} for 8 ranks, {many:.0f} for 64",
        f"submitit {running['controller, submitit']:.0f}",
        "",
        "at most 1",
        max(few, many) <= 1,
    )

    reporting = count("reporting")
    yield Row(
        "NFS: a job that reports metrics in a loop",
        f"{reporting['calls']:.0f} calls in its second minute; {reporting['records']:,.0f} records in two",
        "",
        "",
        "at most 30",
        reporting["calls"] <= 30,
    )

    delays = count("controls")
    yield Row(
        "NFS: until a task has stopped",
        "; ".join(f"{what} {took:.1f} s" for what, took in delays.items()),
        "",
        "",
        "within 10 s",
        max(delays.values()) <= 10,
    )

    item = count("item")
    yield Row(
        "NFS: an array's item",
        f"{item['node']:.0f} calls from its node, {item['submitter']:.0f} from a submitter that waits for its result; "
        f"{item['inodes']:.1f} inodes",
        f"submitit {item['node, submitit']:.0f}, {item['submitter, submitit']:.0f}; {item['inodes, submitit']:.1f}",
        f"{(item['node'] + item['submitter']) / (item['node, submitit'] + item['submitter, submitit']):.1f} "
        "times the calls in all",
        "50 calls from its node, and 7 inodes",
        item["node"] <= 50 and item["inodes"] <= 7,
    )

    for shape, work in [("array", "an array of 1,000"), ("packed", "10,000 packed items")]:
        rates = count(shape)
        yield Row(
            f"NFS: following {work}, with 4 running",
            ", ".join(f"`{verb}` {rate:.0f}" for verb, rate in rates.items()) + " calls a second",
            "",
            "",
            "at most 30",
            max(rates.values()) <= 30,
        )
