//! The part of sendoff that runs inside a job, and the untyped job model that all processes share.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

mod address;
pub mod build;
mod child;
pub mod command;
mod context;
pub mod inline;
pub mod job;
mod kind;
#[cfg(feature = "pool")]
pub mod pool;
pub mod role;
mod supervisor;
pub mod tail;
pub mod task;
pub mod variables;

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

pub use context::Context;
pub use kind::Kind;
pub use supervisor::admission::Replay;

/// Locks a mutex. A task's panic must not take sendoff's own bookkeeping with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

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
