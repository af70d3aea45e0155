"""submitit's parameters as sendoff's options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._errors import Error

#: The generic parameters, by their names for Slurm. A later one of either kind replaces an earlier one.
GENERIC = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node", "num_gpus": "gpus_per_node"}
DEFAULTS = {"job_name": "submitit", "time": 5, "array_parallelism": 256}
RENAMED = {
    "job_name": "name",
    "time": "timeout",
    "mem": "memory",
    "mem_per_cpu": "memory_per_cpu",
    "mem_per_gpu": "memory_per_gpu",
    "cpus_per_task": "cpus",
    "ntasks_per_node": "tasks_per_node",
    "array_parallelism": "max_running",
    "stderr_to_stdout": "merge_stderr",
}
SAME = (
    "partition nodes gpus gpus_per_node gpus_per_task qos setup teardown comment constraint exclude account gres "
    "mail_type mail_user nodelist exclusive srun_args reservation begin licenses hold"
)


def for_slurm(parameters: Mapping[str, Any]) -> dict[str, Any]:
    named = {GENERIC.get(name, name): value for name, value in parameters.items() if value is not None}
    if "mem_gb" in named:
        gigabytes = named.pop("mem_gb")
        named.setdefault("mem", f"{int(gigabytes * 1024)}M")
    return named


def as_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """`parameters` have their names for Slurm."""
    given = dict(parameters)
    given |= {name.replace("-", "_"): value for name, value in given.pop("additional_parameters", {}).items()}
    options: dict[str, Any] = {}
    raw: dict[str, Any] = {}
    for name, value in given.items():
        if name == "signal_delay_s":
            options["warning_lead"] = f"{value}s"
        elif name == "use_srun":
            options["no_srun"] = not value
        elif name == "dependency" and (own := _dependency(str(value))):
            options |= own
        elif name in RENAMED or name in SAME.split():
            options[RENAMED.get(name, name)] = value
        elif value is not False:
            raw[name.replace("_", "-")] = value
    return options | ({"sbatch": raw} if raw else {})


def _dependency(text: str) -> dict[str, list[str]]:
    """A job's `job_id` is sendoff's, which Slurm does not know. One on Slurm's own ids is passed on."""
    parts = [part.split(":") for part in text.split(",")]
    if all(job[:1].isdigit() and job.replace("_", "").split("+")[0].isdigit() for _, *jobs in parts for job in jobs):
        return {}
    options: dict[str, list[str]] = {}
    for kind, *jobs in parts:
        if kind not in ("afterok", "afterany") or "?" in text:
            raise Error(f"the dependency {text!r} is not supported on sendoff's jobs; use afterok or afterany")
        options.setdefault("after" if kind == "afterok" else "after_any", []).extend(jobs)
    return options
