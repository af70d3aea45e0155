//! Keeping a panic from ending a thread on which others depend.

use std::panic::{AssertUnwindSafe, catch_unwind};

use sendoff_store::{ErrorKind, Result, error};

/// Runs `work`, and turns a panic in it into an error.
pub(crate) fn contain<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        // Dropping the payload could panic again.
        std::mem::forget(payload);
        error::new(ErrorKind::Io, "a thread of sendoff panicked; standard error has its message")
    })
}
