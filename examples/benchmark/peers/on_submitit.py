"""submitit on Slurm."""

import logging
from pathlib import Path

import submitit
from harness import expect, seconds


def array(folder: Path, count: int) -> float:
    """The seconds for no-op items, one job each."""
    # It asks sacct, which this cluster lacks, and then finds its results in the folder.
    logging.getLogger("submitit").setLevel(logging.ERROR)
    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(array_parallelism=count)
    items = list(range(count))
    return seconds(lambda: expect([job.result() for job in executor.map_array(abs, items)], items))
