"""Programs that are written for submitit, Hydra and Optuna."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest

submitit = pytest.importorskip("submitit")


@pytest.fixture
def auto(here):
    return submitit.AutoExecutor("logs/%j", cluster="sendoff", slurm_max_num_timeout=7)


class Counter(submitit.helpers.Checkpointable):
    step = 0

    def __call__(self, starts):
        with open(starts, "a") as file:
            print(self.step, file=file)
        while len(Path(starts).read_text().split()) == 1:
            self.step += 1
            Path(f"{starts}.counting").touch()
            time.sleep(0.01)
        return self.step


def test_installing_it_moves_no_other_program(here):
    assert submitit.AutoExecutor.which() != "sendoff"


def test_parameters_become_options(auto):
    auto.update_parameters(
        timeout_min=9, mem_gb=0.25, name="x", slurm_comment="kept", slurm_cpus_per_task=2, cpus_per_task=1
    )
    auto.update_parameters(
        slurm_array_parallelism=3, slurm_setup=["export A=1"], slurm_signal_delay_s=20, slurm_wckey="k"
    )
    auto.update_parameters(slurm_additional_parameters={"time": "00:10:00", "nice": 5}, sendoff_options={"hold": True})
    job = auto.map_array(abs, [1, 2])[0]
    expected = {"timeout": "10m", "memory": "256M", "name": "x", "comment": "kept", "cpus": 2, "max_running": 3}
    expected |= {
        "setup": ["export A=1"],
        "warning_lead": "20s",
        "max_timeouts": 7,
        "sbatch": {"nice": "5", "wckey": "k"},
    }
    assert expected.items() <= job.sendoff.info()["options"].items()
    assert (job.state, job.done(), job.stdout()) == ("PENDING", False, None)
    job.cancel()
    assert job.state == "CANCELLED" and "has not produced any output" in str(job.exception())


def test_submit_map_array_and_batch(auto):
    with auto.batch():
        batched = [auto.submit(pow, 2, exp=n) for n in (1, 2)]
    mapped, failed = auto.map_array(pow, [2, 3], [3, 2]), auto.submit(int, "x")
    auto.update_parameters(slurm_dependency=f"afterok:{mapped[0].job_id}")
    printing = auto.submit(print, "hello")
    assert [job.result() for job in [*batched, *mapped, printing]] == [2, 4, 8, 9, None]
    assert printing.stdout() == printing.paths.stdout.read_text() == "hello\n"
    assert printing.sendoff.info()["options"]["after"] == [mapped[0].job_id]
    assert (pickle.loads(pickle.dumps(mapped[1])).result(), mapped[1].submission().args) == (9, (3, 2))
    with pytest.raises(submitit.core.utils.FailedJobError, match="ValueError: invalid literal"):
        failed.result()
    assert (failed.state, printing.state) == ("FAILED", "COMPLETED")


def test_job_environment(auto):
    def look():
        job = submitit.JobEnvironment()
        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        return job.job_id, job.global_rank, job.num_tasks, job.num_nodes, os.environ["RANK"]

    auto.update_parameters(tasks_per_node=2)
    job = auto.submit(look)
    assert job.results() == [(job.job_id, rank, 2, 1, str(rank)) for rank in (0, 1)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_checkpointable_resumes(auto, until, ranks):
    class PerRank(Counter):
        def __call__(self):
            return super().__call__(f"starts{submitit.JobEnvironment().global_rank}")

    auto.update_parameters(tasks_per_node=ranks)
    job = auto.submit(PerRank())
    until(lambda: all(Path(f"starts{rank}.counting").exists() for rank in range(ranks)))
    job._interrupt()
    assert job.results() == [job.submission().function.step] * ranks and job.results()[0] > 0


def test_a_checkpoint_of_none_ends_the_job(auto, until):
    class Once(Counter):
        def checkpoint(self, starts):
            return None

    job = auto.submit(Once(), "starts")
    until(Path("starts.counting").exists)
    job._interrupt()
    assert "checkpoint function returned None" in str(job.exception())


@pytest.mark.slurm
def test_it_resumes_where_submitit_starts_over_or_loses_the_job(auto, until):
    partitions = ["low", "low-nograce", "scavenge", "scavenge-nograce", "low", "low"]
    jobs = {}
    for at, partition in enumerate(partitions, 4):
        auto.update_parameters(cpus_per_task=4, slurm_partition=partition, slurm_nodelist=f"n{at}")
        jobs[f"n{at}"] = auto.submit(Counter(), f"n{at}")
    for node, job in jobs.items():
        until(Path(f"{node}.counting").exists)
        id = job.sendoff.info()["scheduler_id"]
        preempt = ["sbatch", "-p", "high", "-w", node, "-c", "4", "-o", "/dev/null", "--wrap", "true"]
        subprocess.run({"n8": ["scontrol", "requeue", id], "n9": ["scancel", id]}.get(node, preempt), check=True)
    assert jobs.pop("n9").sendoff.wait() == "cancelled"
    for node, job in jobs.items():
        assert 0 < job.result() == int(Path(node).read_text().split()[1])
    assert Path("n9").read_text() == "0\n"


def test_hydra_launches_a_sweep(python):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    script = """
        import hydra, sendoff
        @hydra.main(version_base=None)
        def main(config):
            open(f"ran.{config.n}", "w").write(sendoff.context().job_id)
        main()
    """
    launcher = ["submitit_folder=logs", "comment=kept", "timeout_min=7"]
    python(
        script,
        "-m",
        "+n=1,2",
        "hydra/launcher=sendoff",
        "+hydra.launcher.options.retries=2",
        *(f"hydra.launcher.{it}" for it in launcher),
    )
    import sendoff

    [array] = sendoff.Executor("logs").jobs()
    assert [Path(f"ran.{n}").read_text() for n in (1, 2)] == [item.id for item in array[:]]
    assert {"comment": "kept", "timeout": "7m", "retries": 2}.items() <= array.info()["options"].items()


def test_the_optuna_recipe_prunes(here):
    pytest.importorskip("optuna")
    recipe = Path(__file__).parents[2] / "examples/notebook/search.py"
    printed = subprocess.run([sys.executable, recipe, "8"], check=True, stdout=subprocess.PIPE, text=True).stdout
    import sendoff

    states = [job.state for job in sendoff.Executor("logs").jobs()]
    assert len(states) == 8 and set(states) == {"completed", "pruned"}
    assert f"{states.count('pruned')} pruned" in printed
