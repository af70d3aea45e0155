"""The sendoff command in a folder of 100,000 jobs, beside one that has no others."""

import json
import os
import random
import shutil
import statistics
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from harness import RELEASE, Bench, Row, expect, files_in, output, seconds

JOBS = 100_000
# Ids order jobs only to four seconds, so a burst is the hard case for `ls`.
JOBS_PER_SECOND = 100
ROUNDS = 41
LISTED = 20
ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"


def sendoff(folder: Path, *words: object) -> str:
    return output(RELEASE / "sendoff", "--folder", folder, "--executor", "local", *words)


def finished_job(folder: Path) -> str:
    job = sendoff(folder, "submit", "--", "true").strip()
    sendoff(folder, "wait", job)
    return job


def job_dir(folder: Path, job: str) -> Path:
    return folder / "jobs" / job[:4] / job[4:6] / job


def fill(folder: Path, model: str) -> list[str]:
    """Copies a finished job under other ids and times, since running so many takes an hour. Oldest first."""
    source = job_dir(folder, model)
    description = json.loads((source / "job.json").read_text())
    del description["crc"]
    files = [path.relative_to(source) for path in files_in(source) if path.name != "job.json"]
    folders = sorted({parent for path in files for parent in path.parents})
    last, jobs = int(time.time()) // 4 * 4 - 4, []
    for number, unique in enumerate(random.Random(0).sample(range(2**20), JOBS)):
        submitted = last - (JOBS - number - 0.5) / JOBS_PER_SECOND
        bits = int(submitted) // 4 << 20 | unique
        jobs.append("".join(ALPHABET[bits >> shift & 31] for shift in range(45, -1, -5)))
        copy = job_dir(folder, jobs[-1])
        for inside in folders:
            (copy / inside).mkdir(parents=True)
        # A file can have only so many links.
        place = shutil.copyfile if number % 10_000 == 0 else os.link
        for inside in files:
            place(source / inside, copy / inside)
        description |= {"id": jobs[-1], "submitted": datetime.fromtimestamp(submitted, UTC).isoformat()}
        (copy / "job.json").write_text(json.dumps(description))
        os.utime(copy / "job.json", (submitted, submitted))
        source = copy
    return jobs


def measure(bench: Bench) -> Iterator[Row]:
    empty, full = bench.folder(), bench.folder()
    only, model = finished_job(empty), finished_job(full)
    copies = fill(full, model)
    os.sync()
    listed = [json.loads(line) for line in sendoff(full, "ls", "--json").splitlines()]
    expect([job["id"] for job in listed], [model, *copies[:-LISTED:-1]])
    expect({job["state"] for job in listed}, {"completed"})

    def timed(folder: Path, verb: str) -> float:
        words = {"ls": [], "status": [only if folder == empty else copies[JOBS // 2]], "submit": ["--", "true"]}
        took = seconds(partial(sendoff, folder, verb, *words[verb]))
        if verb == "submit":
            sendoff(folder, "wait", json.loads(sendoff(folder, "ls", "--limit=1", "--json"))["id"])
        return took

    for verb, most in [("ls", 5), ("status", 2), ("submit", 2)]:
        pairs = [(timed(full, verb), timed(empty, verb)) for _ in range(ROUNDS)]
        crowded, alone = (statistics.median(times) for times in zip(*pairs, strict=True))
        yield Row(
            f"`sendoff {verb}` among {JOBS:,} jobs",
            f"{crowded * 1000:.1f} ms",
            f"in a new folder, {alone * 1000:.1f} ms",
            f"{crowded / alone:.2f} times",
            f"at most {most} times",
            crowded <= most * alone,
        )
