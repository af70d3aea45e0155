//! Waiting for a condition, with a deadline.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::signals;

/// How long a daemon may take to start on a busy machine.
const STARTUP: Duration = Duration::from_secs(120);

/// Says whether `condition` came to hold in time. No signal cuts it short, so stopping can use it.
pub fn within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > limit {
            return false;
        }
        sleep(Duration::from_millis(100));
    }
    true
}

/// Waits for a part of a cluster to start. It fails with `problem`, or at a signal.
pub fn for_startup(problem: String, mut is_up: impl FnMut() -> bool) -> Result<()> {
    let is_in_time = within(STARTUP, || signals::check().is_err() || is_up());
    signals::check()?;
    ensure!(is_in_time, problem);
    Ok(())
}
