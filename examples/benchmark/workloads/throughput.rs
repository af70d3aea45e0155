//! No-ops, timed from before the submission to after the last result.

use std::{path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use sendoff::{Executor, Options, Value, task};
use serde_json::json;

use crate::{Args, peak_bytes};

/// `FOLDER COUNT`: the seconds that each job took, one after another.
pub fn latency(mut args: Args) -> Result<Value> {
    let executor = Executor::local(args.next::<PathBuf>()?)?;
    let time = |number: u32| {
        let began = Instant::now();
        ensure!(executor.submit(task!([number], |_| Ok(number)))?.result()? == number);
        Ok(began.elapsed().as_secs_f64())
    };
    (0..args.next()?).map(time).collect()
}

/// `FOLDER ITEMS [NUMBER]`, where `option` says what the number is.
pub fn map(back_end: &str, option: fn(Options, u32) -> Options, mut args: Args) -> Result<Value> {
    let began = Instant::now();
    let (mut executor, items) =
        (Executor::named(back_end, args.next::<PathBuf>()?)?, args.next::<u64>()?);
    if let Some(number) = args.optional()? {
        executor = executor.with(option(Options::new(), number));
    }
    let mut count = 0;
    for result in executor.map(0..items, task!(|_, item: u64| Ok(item)))?.results() {
        ensure!(result? == count);
        count += 1;
    }
    ensure!(count == items);
    let seconds = began.elapsed().as_secs_f64();
    Ok(json!({ "seconds": seconds, "peak_bytes": peak_bytes(std::process::id())? }))
}

/// `FOLDER ITEMS`, under a cache on two Slurm workers.
pub fn cached(mut args: Args) -> Result<Value> {
    let began = Instant::now();
    let executor = Executor::slurm(args.next::<PathBuf>()?)?.with(Options::new().workers(2));
    let items = args.next::<u64>()?;
    let array = executor.map(0..items, task!(|_, item: u64| Ok(item)).cache("no-op"))?;
    let results = array.results().collect::<sendoff::Result<Vec<_>>>()?;
    let seconds = began.elapsed().as_secs_f64();
    ensure!(results.into_iter().eq(0..items));
    Ok(json!({ "seconds": seconds, "reused": array.info()?.reused }))
}

/// `FOLDER COUNT`
pub fn commands(mut args: Args) -> Result<Value> {
    let began = Instant::now();
    let executor = Executor::local(args.next::<PathBuf>()?)?.with(Options::new().workers(2));
    let count = args.next()?;
    let array = executor.map_commands(std::iter::repeat_n(["/bin/true"], count))?;
    let codes = array.results().map(|output| Ok(output?.code)).collect::<Result<Vec<_>>>()?;
    ensure!(codes == vec![0; count]);
    Ok(json!({ "seconds": began.elapsed().as_secs_f64() }))
}
