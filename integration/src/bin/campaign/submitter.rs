//! A user's program: it submits the plan under keys and waits for all of it. It may be killed at any
//! moment, and is then simply run again.

use std::{
    sync::{Condvar, Mutex},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use sendoff::{Executor, Failure, Job, task};

use crate::{
    plan::{Plan, Shape, Submission},
    trace::{Line, Trace},
    work::{Answer, Workload},
};

/// More than the cluster runs at once, and so few that submitting goes on for most of the campaign.
const IN_FLIGHT: usize = 48;
const AFTER_AN_ERROR: Duration = Duration::from_secs(2);
/// A unit that fails more often than this is left failed, for the audit to explain.
const MAX_RESTARTS: usize = 8;

pub fn executor(trace: &Trace) -> Result<Executor> {
    Ok(Executor::slurm(trace.dir.join("logs"))?)
}

pub fn run(trace: &Trace, plan: &Plan) -> Result<()> {
    let executor = executor(trace)?;
    let (in_flight, has_room) = (Mutex::new(0), Condvar::new());
    thread::scope(|scope| {
        for (number, submission) in plan.submissions.iter().enumerate() {
            *has_room
                .wait_while(in_flight.lock().unwrap(), |count| *count >= IN_FLIGHT)
                .unwrap() += 1;
            let executor = executor.with(submission.options.clone()).with_key(number.to_string());
            let (in_flight, has_room) = (&in_flight, &has_room);
            scope.spawn(move || {
                let jobs = retry(trace, || submit(&executor, trace, plan, submission));
                wait_and_restart(trace, submission, &jobs);
                *in_flight.lock().unwrap() -= 1;
                has_room.notify_one();
            });
        }
    });
    Ok(())
}

/// Makes a call again after an error, as a user would once the scheduler is back.
fn retry<T>(trace: &Trace, mut call: impl FnMut() -> Result<T>) -> T {
    loop {
        match call() {
            Ok(value) => return value,
            Err(error) => trace.write(Line::Error(format!("{error:#}"))),
        }
        thread::sleep(AFTER_AN_ERROR);
    }
}

fn submit(
    executor: &Executor,
    trace: &Trace,
    plan: &Plan,
    submission: &Submission,
) -> Result<Vec<Job<Answer>>> {
    let workloads = &plan.workloads[submission.units.clone()];
    let jobs: Vec<Job<Answer>> = if matches!(submission.shape, Shape::Single | Shape::Ranks) {
        let task = task!([workload = workloads[0], trace = trace.clone()], |ctx| workload
            .run(ctx, &trace));
        vec![executor.submit(task)?]
    } else {
        let task =
            task!([trace = trace.clone()], |ctx, workload: Workload| workload.run(ctx, &trace));
        let array = executor.map(workloads.iter().copied(), task)?;
        let items =
            (0..workloads.len()).map(|index| array.get(index).context("an item is missing"));
        items.collect::<Result<_>>()?
    };
    for (unit, job) in submission.units.clone().zip(&jobs) {
        trace.write(Line::Submitted { unit, job: job.id(), scheduler_id: job.scheduler_id()? });
    }
    Ok(jobs)
}

/// Waits for every unit, and restarts those that fail until they complete or are cancelled.
fn wait_and_restart(trace: &Trace, submission: &Submission, jobs: &[Job<Answer>]) {
    let mut open: Vec<_> = submission.units.clone().zip(jobs).collect();
    for restarts in 0..=MAX_RESTARTS {
        open.retain(|&(unit, job)| {
            let outcome = retry(trace, || match job.results() {
                Ok(answers) => Ok(Ok(answers)),
                Err(error) => Ok(Err(error.failure().cloned().ok_or(error)?)),
            });
            let may_be_cancelled =
                matches!(outcome, Err(Failure::Cancelled | Failure::Lost { .. }));
            let has_failed = outcome.is_err() && !may_be_cancelled;
            trace.write(Line::Outcome { unit, outcome });
            has_failed && restarts < MAX_RESTARTS
        });
        for &(unit, job) in &open {
            trace.write(Line::Restart { unit });
            // After an error the next wait shows whether it took.
            if let Err(error) = job.restart() {
                trace.write(Line::Error(error.to_string()));
                thread::sleep(AFTER_AN_ERROR);
            }
        }
    }
}
