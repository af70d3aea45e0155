//! The job folder of sendoff: ids, paths, file formats and atomic commits. It knows no scheduler.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

pub mod checkpoints;
pub mod codec;
pub mod error;
pub mod failpoint;
mod failure;
pub mod files;
pub mod folder;
pub mod format;
pub mod frames;
pub mod hooks;
pub mod id;
pub mod inputs;
pub mod job_dir;
pub mod journal;
pub mod late;
pub mod local_queue;
pub mod notice;
pub mod packed;
pub mod pool;
pub mod process;
mod records;
pub mod requests;
pub mod sealed;
mod selection;
pub mod tail;
pub mod trash;
pub mod unit;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use codec::Codec;
pub use error::{Error, ErrorKind, Result};
pub use failure::{Cause, Failure};
pub use folder::Folder;
pub use id::JobId;
pub use selection::Selection;

/// Locks a mutex. A task's panic must not take sendoff's own bookkeeping with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
