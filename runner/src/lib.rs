//! The part of sendoff that runs inside a job.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

mod address;
mod child;
mod context;
pub mod inline;
#[cfg(feature = "pool")]
pub mod pool;
pub mod role;
mod supervisor;
pub mod task;

use std::time::{Duration, Instant};

pub use context::Context;

/// Polls, less and less often, until `is_done` or for `patience`, and says whether it is done.
fn wait_for(patience: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !is_done() {
        let Some(left) = patience.checked_sub(began.elapsed()) else { return false };
        std::thread::sleep(
            (began.elapsed() / 4)
                .clamp(Duration::from_millis(1), Duration::from_millis(250))
                .min(left),
        );
    }
    true
}
