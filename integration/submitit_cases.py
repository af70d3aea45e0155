"""What becomes of a checkpointing submitit job that is preempted, requeued or cancelled.

`integration/campaign --submitit` runs it on the throwaway cluster, and it prints a table.
"""

import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import submitit

PARTITIONS = ["low", "low-nograce", "scavenge", "scavenge-nograce"]
FAULTS = ["preemption", "scontrol requeue", "scancel"]
# Longer than a grace time, Slurm's delay in ending it, and KillWait.
STEPS, STEP_SECONDS = 600, 0.1
DEADLINE = 300


class Counter(submitit.helpers.Checkpointable):  # type: ignore[misc]
    """Checkpoints as submitit's manual has it: by being pickled when its job is signalled."""

    def __init__(self) -> None:
        self.step = 0

    def __call__(self, starts: Path) -> int:
        with starts.open("a") as file:
            print(self.step, file=file)
        while self.step < STEPS:
            time.sleep(STEP_SECONDS)
            self.step += 1
        return self.step


def slurm(*words: str) -> str:
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout.strip()


def until(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + DEADLINE
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {DEADLINE} s")
        time.sleep(1)


def case(node: str, partition: str, fault: str) -> str:
    folder = Path(os.environ["SENDOFF_IT_FOLDER"]) / node
    executor = submitit.AutoExecutor(folder, cluster="slurm")
    executor.update_parameters(timeout_min=30, cpus_per_task=4, slurm_partition=partition, slurm_nodelist=node)
    starts = folder / "starts"
    job = executor.submit(Counter(), starts)
    until(starts.exists)
    if fault == "preemption":
        slurm("sbatch", "-p", "high", "-w", node, "-c", "4", "-o", "/dev/null", "--wrap", "true")
    else:
        slurm(*fault.split(), job.job_id)
    until(lambda: job.job_id not in slurm("squeue", "-h", "-o", "%i").split())

    state = slurm("squeue", "-h", "-t", "all", "-j", job.job_id, "-o", "%T")
    steps = [int(step) for step in starts.read_text().split()]
    has_result = job.paths.result_pickle.exists() and job.exception() is None
    if len(steps) == 1:
        return f"{'finishes' if has_result else 'ends without a result'} ({state})"
    return f"{'resumes' if steps[-1] else 'starts over'} ({state})"


def main() -> None:
    cases = [(partition, fault) for partition in PARTITIONS for fault in FAULTS]
    with ThreadPoolExecutor(len(cases)) as threads:
        ends = [threads.submit(case, f"n{at + 1}", *pair) for at, pair in enumerate(cases)]
    print(f"submitit {submitit.__version__}, {slurm('sinfo', '--version')}\n")
    print("| Partition | Fault | What becomes of the job |\n|---|---|---|")
    for (partition, fault), end in zip(cases, ends, strict=True):
        print(f"| {partition} | {fault} | {end.result()} |")


if __name__ == "__main__":
    main()
