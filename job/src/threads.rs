//! Threads that waits depend on, which must neither fail to start nor end in a panic.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    thread::{self, Thread},
    time::Duration,
};

use sendoff_store::{Result, err, warn};

/// Starts a thread. At a limit on threads, it waits for room.
pub fn spawn(name: &str, main: impl FnOnce() + Clone + Send + 'static) -> Thread {
    loop {
        match thread::Builder::new().name(name.into()).spawn(main.clone()) {
            Ok(started) => return started.thread().clone(),
            Err(cause) => warn!("cannot start a thread, and will try again: {cause}"),
        }
        thread::sleep(Duration::from_secs(1));
    }
}

/// Runs `work`, and turns a panic in it into an error.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        // Dropping the payload could panic again.
        std::mem::forget(payload);
        err!(Io, "a thread of sendoff panicked; standard error has its message")
    })
}
