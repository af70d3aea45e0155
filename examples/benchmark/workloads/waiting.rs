//! Waiting for jobs that do not start.

use std::{
    fs,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use sendoff::{Executor, Handle, Options, Value, as_completed, task};
use serde_json::json;

use crate::Args;

const SUBMITTING_THREADS: usize = 4;

/// `FOLDER array|jobs COUNT`: submits held jobs.
pub fn hold(mut args: Args) -> Result<Value> {
    let began = Instant::now();
    let executor = &Executor::slurm(args.next::<PathBuf>()?)?.with(Options::new().hold(true));
    let (shape, count): (String, usize) = (args.next()?, args.next()?);
    if shape == "array" {
        executor.map(0..count, task!(|_, item: usize| Ok(item)))?;
    } else {
        thread::scope(|scope| {
            let submit = |first| {
                let mut share = (first..count).step_by(SUBMITTING_THREADS);
                scope.spawn(move || {
                    share.try_for_each(|_| executor.submit(task!(|_| Ok(()))).map(drop))
                })
            };
            let threads: Vec<_> = (0..SUBMITTING_THREADS).map(submit).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("submit panicked"))
        })?;
    }
    Ok(json!({ "seconds": began.elapsed().as_secs_f64() }))
}

/// `FOLDER CALLS SETTLE WINDOW`: waits for all jobs of the folder, and gives what the `WINDOW`
/// seconds after the first `SETTLE` cost. The file `CALLS` grows by a byte for each scheduler call.
pub fn wait(mut args: Args) -> Result<Value> {
    let (executor, calls) = (Executor::slurm(args.next::<PathBuf>()?)?, args.next::<PathBuf>()?);
    let (mut jobs, mut waiters) = (Vec::new(), Vec::new());
    for handle in executor.jobs() {
        match handle? {
            Handle::Array(array) => {
                waiters.push(thread::spawn(move || array.as_completed().next()))
            }
            job => jobs.push(executor.attach::<Value>(job.id())?),
        }
    }
    if !jobs.is_empty() {
        waiters.push(thread::spawn(move || as_completed(jobs).next()));
    }
    let mut read_after_pause = || -> Result<_> {
        thread::sleep(Duration::from_secs(args.next()?));
        Ok((fs::metadata(&calls)?.len(), cpu_seconds()?))
    };
    let (before, after) = (read_after_pause()?, read_after_pause()?);
    ensure!(waiters.len() == 1 && !waiters[0].is_finished(), "the wait for held jobs has ended");
    Ok(json!({ "calls": after.0 - before.0, "cpu_seconds": after.1 - before.1 }))
}

/// Of this process, and of the commands that it has run.
fn cpu_seconds() -> Result<f64> {
    let of = |who| getrusage(who).map(|usage| usage.user_time() + usage.system_time());
    Ok((of(UsageWho::RUSAGE_SELF)? + of(UsageWho::RUSAGE_CHILDREN)?).num_microseconds() as f64
        / 1e6)
}
