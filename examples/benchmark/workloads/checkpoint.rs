//! The quick path of `Context::checkpoint`, beside the load that it is meant to cost.

use std::{
    hint::black_box,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use anyhow::{Result, ensure};
use sendoff::{Executor, Value, task};
use serde_json::json;

use crate::Args;

const CALLS: u32 = 2_000_000;
const ROUNDS: u32 = 200;

/// `FOLDER`: the seconds for one checkpoint and for one load, each in its best round.
pub fn measure(mut args: Args) -> Result<Value> {
    let job = Executor::local(args.next::<PathBuf>()?)?.submit(task!(|ctx| {
        let (state, flag) = ([0_u64; 16], AtomicBool::new(false));
        let flag = black_box(&flag);
        let (mut checkpoint, mut load) = (f64::MAX, f64::MAX);
        for _ in 0..ROUNDS {
            checkpoint = checkpoint.min(each(|| Ok(ctx.checkpoint(&state)?))?);
            load = load.min(each(|| {
                ensure!(!flag.load(Relaxed));
                Ok(())
            })?);
        }
        Ok((checkpoint, load))
    }))?;
    Ok(json!(job.result()?))
}

fn each(call: impl Fn() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    (0..CALLS).try_for_each(|_| call())?;
    Ok(began.elapsed().as_secs_f64() / f64::from(CALLS))
}
