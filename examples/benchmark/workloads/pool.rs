//! Calls on a pool's local workers.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use sendoff::{Executor, Needs, Pool, PoolConfig, PoolEventKind, Value, WorkerProfile, task};
use serde_json::json;

use crate::{Args, peak_bytes};

/// Long enough for heartbeats to pass both ways, twice.
const HOLD: Duration = Duration::from_secs(12);

/// A pool whose workers, of one CPU each, are all attached and have each run a call.
fn warm(folder: &Path, workers: u32) -> Result<Pool> {
    let profile = WorkerProfile::new("one").max_workers(workers);
    let pool = Pool::new(&Executor::local(folder)?, PoolConfig::new().profile(profile))?;
    let gate = folder.join("gate");
    let occupy = task!([gate = gate.clone()], |ctx, _: u32| {
        while !gate.exists() {
            sleep(Duration::from_millis(500));
        }
        Ok(ctx.job_id())
    });
    let calls = pool.map(0..workers, occupy, Needs::new())?;
    while pool.status()?.waiting > 0 {
        sleep(Duration::from_millis(50));
    }
    std::fs::write(gate, "")?;
    ensure!(calls.results().collect::<Result<HashSet<_>, _>>()?.len() == workers as usize);
    Ok(pool)
}

/// The seconds from the first submission to the last result.
fn time_calls(pool: &Pool, count: u32) -> Result<f64> {
    let began = Instant::now();
    let submit = |number| pool.submit(task!([number], |_| Ok::<u32, _>(number)), Needs::new());
    for (number, call) in (0..).zip((0..count).map(submit).collect::<Vec<_>>()) {
        ensure!(call?.result()? == number);
    }
    Ok(began.elapsed().as_secs_f64())
}

/// `FOLDER TRIPS CALLS`
pub fn calls(mut args: Args) -> Result<Value> {
    let pool = warm(&args.next::<PathBuf>()?, 2)?;
    let trips: Vec<f64> =
        (0..args.next()?).map(|_: u32| time_calls(&pool, 1)).collect::<Result<_>>()?;
    let count = args.next()?;
    Ok(json!({ "trips": trips, "rate": f64::from(count) / time_calls(&pool, count)? }))
}

/// `FOLDER WORKERS`
pub fn crowd(mut args: Args) -> Result<Value> {
    let (folder, workers) = (args.next::<PathBuf>()?, args.next()?);
    let pool = warm(&folder, workers)?;
    sleep(HOLD);
    time_calls(&pool, 100 * workers)?;
    ensure!(pool.status()?.workers.len() == workers as usize);
    let expected = [PoolEventKind::Queue, PoolEventKind::Attach];
    let errors = pool.events().iter().filter(|event| !expected.contains(&event.event)).count();
    let peak = peak_bytes(std::process::id())?;
    pool.close()?;
    Executor::local(folder)?.jobs().try_for_each(|job| job?.wait().map(drop))?;
    Ok(json!({ "errors": errors, "peak_bytes": peak }))
}
