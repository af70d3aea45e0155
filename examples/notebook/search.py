"""An Optuna search whose trials are jobs, and are pruned by what they report. Usage: search.py [TRIALS]"""

import sys
import time
from concurrent import futures

import optuna

import sendoff

AT_ONCE, STEPS, LOOK_EVERY = 2, 40, 0.25


def fit(rate: float) -> float:
    ctx = sendoff.context()
    step, loss = ctx.restore((0, 1.0))
    while step < STEPS:
        time.sleep(0.05)
        step, loss = step + 1, loss * (1 - rate)
        ctx.report(step=step, loss=loss)
        ctx.checkpoint((step, loss))
    return loss


def search(study: optuna.Study, executor: sendoff.Executor, trials: int) -> None:
    running: dict[sendoff.Job[float], optuna.Trial] = {}
    told: dict[int, int] = {}
    while trials or running:
        while trials and len(running) < AT_ONCE:
            trial, trials = study.ask(), trials - 1
            running[executor.submit(fit, trial.suggest_float("rate", 1e-3, 0.5, log=True))] = trial
        futures.wait(running, LOOK_EVERY, futures.FIRST_COMPLETED)
        for job, trial in list(running.items()):
            is_done = job.done()
            for record in job.metrics():
                # After a preemption, steps that Optuna has seen may come again.
                if record["step"] > told.get(trial.number, 0):
                    told[trial.number] = int(record["step"])
                    trial.report(record["loss"], told[trial.number])
            if not is_done:
                if trial.should_prune():
                    job.prune()
                continue
            states = optuna.trial.TrialState
            state = {"completed": states.COMPLETE, "pruned": states.PRUNED}.get(job.state, states.FAIL)
            study.tell(running.pop(job), job.result() if state == states.COMPLETE else None, state)


def main() -> None:
    sampler, pruner = optuna.samplers.RandomSampler(seed=1), optuna.pruners.MedianPruner(n_startup_trials=2)
    study = optuna.create_study(sampler=sampler, pruner=pruner)
    search(study, sendoff.Executor("logs"), int(sys.argv[1]) if sys.argv[1:] else 20)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"the best is {study.best_params}, with {len(pruned)} pruned")


if __name__ == "__main__":
    main()
