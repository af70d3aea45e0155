"""Counts calls at the NFS server and at the controller, and prints them as JSON. `groups/site_load.py` runs it."""

import json
import logging
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import submitit
from harness import RELEASE, WORKLOADS, expect, output, until

# An NFS 4 client renews its lease once a minute, so a minute holds one renewal of each.
MINUTE = 60
SETTLE_SECONDS = 15
FOLLOW_SECONDS = 30
ITEMS = (10, 50)
# With many more items starting at once, the guest is so slow that Slurm's credentials expire.
RUNNING = 4
# The column of NFS 4's operation 8.
DELEGRETURN = 10


def folder() -> Path:
    return Path(mkdtemp(dir=os.environ["SENDOFF_IT_SHARED"]))


def sendoff(logs: Path, *words: object) -> list[str]:
    return [str(word) for word in (RELEASE / "sendoff", "--executor=slurm", "--folder", logs, *words)]


def server_count(line: str, column: int) -> int:
    rows = map(str.split, Path("/proc/net/rpc/nfsd").read_text().splitlines())
    return next(int(row[column]) for row in rows if row[0] == line)


def file_calls_during(work: Callable[[], object]) -> int:
    before = server_count("rpc", 1)
    work()
    return server_count("rpc", 1) - before


def file_calls_in_a_minute() -> int:
    """For minutes after files were written, a client hands back their delegations. Those calls are left out."""
    before = server_count("proc4ops", DELEGRETURN)
    return file_calls_during(lambda: time.sleep(MINUTE)) - (server_count("proc4ops", DELEGRETURN) - before)


def own_file_calls() -> int:
    """Those of this host, which submits and waits."""
    return sum(map(int, re.findall(r"^\s+[A-Z_]+: (\d+)", Path("/proc/self/mountstats").read_text(), re.MULTILINE)))


def queries() -> int:
    """The controller's count of questions. The partitions are left out, which every squeue fetches with its jobs."""
    return sum(map(int, re.findall(r"REQUEST_(?:JOB|JOB_USER|NODE|BUILD|FED)_INFO.*count:(\d+)", output("sdiag"))))


def empty_the_queue() -> None:
    output("scancel", "--me")
    until(lambda: not output("squeue", "--noheader"), pause=1)


def running() -> dict[str, float]:
    idle, counts = file_calls_in_a_minute(), {}

    def count(name: object, ranks: int, submit: Callable[[list[str]], object]) -> None:
        started, asked = Path(mkdtemp()), queries()
        submit(["sh", "-c", f"touch {started}/$SLURM_PROCID; exec sleep 1000"])
        until(lambda: len(list(started.iterdir())) == ranks, pause=0.5)
        # A folder that has just changed is listed afresh twice.
        time.sleep(MINUTE)
        counts[f"files, {name}"] = float(max(0, file_calls_in_a_minute() - idle))
        counts[f"controller, {name}"] = queries() - asked
        empty_the_queue()

    def with_ranks(ranks: int, words: list[str]) -> None:
        output(*sendoff(folder(), "submit", "--time=1h", "--nodes=2", f"--ntasks-per-node={ranks // 2}", "--", *words))

    for ranks in (8, 64):
        count(ranks, ranks, partial(with_ranks, ranks))
    executor = submitit.SlurmExecutor(folder())
    executor.update_parameters(time=60, nodes=2, ntasks_per_node=4)
    count("submitit", 8, lambda words: executor.submit(subprocess.run, words))
    return counts


def reporting() -> dict[str, float]:
    """The calls of a minute, for a command that reports a hundred records at a time, with brief pauses."""
    idle, started = file_calls_in_a_minute(), Path(mkdtemp(), "started")
    hundred = """for _ in {1..100}; do echo "{\\"step\\": $((++step))}" >>"$SENDOFF_METRICS"; done"""
    logs, work = folder(), f"touch {started}; while sleep 0.1; do {hundred}; done"
    job = output(*sendoff(logs, "submit", "--", "bash", "-c", work)).strip()
    until(started.exists, pause=0.5)
    time.sleep(MINUTE)
    calls = max(0, file_calls_in_a_minute() - idle)
    empty_the_queue()
    return {"calls": calls, "records": len(output(*sendoff(logs, "metrics", job)).splitlines())}


def with_sendoff(logs: Path, items: int) -> None:
    output(WORKLOADS, "throttled", logs, items, RUNNING)


def with_submitit(logs: Path, items: int) -> None:
    executor = submitit.SlurmExecutor(logs)
    executor.update_parameters(array_parallelism=RUNNING)
    expect([job.result() for job in executor.map_array(abs, range(items))], list(range(items)))


def item() -> dict[str, float]:
    """What one more item costs on its node, and on the host that submits it, waits and reads its result."""

    def cost(run: Callable[[Path, int], object], items: int) -> tuple[int, int, int]:
        def run_to_the_end() -> None:
            run(logs, items)
            until(lambda: not output("squeue", "--noheader"), pause=1)

        logs, before = folder(), own_file_calls()
        calls, own = file_calls_during(run_to_the_end), own_file_calls() - before
        return calls - own, own, len(list(logs.rglob("*")))

    counts = {}
    for suffix, run in [("", with_sendoff), (", submitit", with_submitit)]:
        costs = [cost(run, items) for items in ITEMS]
        for name, few, many in zip(["node", "submitter", "inodes"], *costs, strict=True):
            counts[name + suffix] = (many - few) / (ITEMS[1] - ITEMS[0])
    return counts


def follow(items: int, *options: str) -> dict[str, float]:
    logs, started = folder(), Path(mkdtemp())
    work = f"echo begun; touch {started}/$SENDOFF_INDEX; exec sleep 10000"
    job = output(*sendoff(logs, "submit", f"--array=0-{items - 1}", *options, "--", "sh", "-c", work)).strip()
    until(lambda: len(list(started.iterdir())) == RUNNING, pause=0.5)
    rates = {}
    for verb in ["logs -f", "events -f", "watch", "wait"]:
        with subprocess.Popen(sendoff(logs, *verb.split(), job), stdout=subprocess.DEVNULL) as follower:
            time.sleep(SETTLE_SECONDS)
            rates[verb] = file_calls_during(lambda: time.sleep(FOLLOW_SECONDS)) / FOLLOW_SECONDS
            ended = follower.poll()
            follower.kill()
        expect(ended, None)
    return rates


def controls() -> dict[str, float]:
    """The seconds until a running command is gone, from the start of what is to stop it."""

    def delay(options: str, act: Callable[[Path, str, Path], object]) -> float:
        logs, signs = folder(), Path(mkdtemp())
        work = f"cd {signs}; [ ${{RANK:-0}} = 0 ] && echo $$ >new && mv new pid && exec sleep 1000; cat fail; exit 3"
        os.mkfifo(signs / "fail")
        job = output(*sendoff(logs, "submit", "--resumable", *options.split(), "--", "sh", "-c", work)).strip()
        until((signs / "pid").exists, pause=0.5)
        process = Path("/proc", (signs / "pid").read_text().strip())
        time.sleep(5)
        began = time.monotonic()
        act(logs, job, signs)
        until(lambda: not process.exists(), pause=0.05)
        took = time.monotonic() - began
        output(*sendoff(logs, "cancel", job))
        empty_the_queue()
        return took

    def verb(name: str, item: str = "") -> Callable[[Path, str, Path], object]:
        return lambda logs, job, _: output(*sendoff(logs, name, job + item))

    return {
        "a cancel": delay("", verb("cancel")),
        "a packed item's cancel": delay("--array=0-0 --workers=1", verb("cancel", "_0")),
        "a requeue that Slurm refuses": delay("--sbatch=no-requeue", verb("requeue")),
        "another node's failure": delay("--nodes=2", lambda _logs, _job, signs: (signs / "fail").write_text("")),
    }


PARTS: dict[str, Callable[[], dict[str, float]]] = {
    "running": running,
    "reporting": reporting,
    "controls": controls,
    "item": item,
    "array": lambda: follow(1_000, f"--max-running={RUNNING}"),
    "packed": lambda: follow(10_000, "--workers=2", f"--slots={RUNNING // 2}"),
}

if __name__ == "__main__":
    # It asks sacct, which this cluster lacks, and then finds its results in the folder.
    logging.getLogger("submitit").setLevel(logging.ERROR)
    print(json.dumps(PARTS[sys.argv[1]]()))
