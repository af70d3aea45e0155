//! The job folder of sendoff: ids, paths, file formats and atomic commits. It knows no scheduler.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod caches;
mod checkpoints;
pub mod codec;
pub mod error;
pub mod error_line;
pub mod failpoint;
mod failure;
pub mod files;
mod fingerprint;
mod folder;
pub mod format;
pub mod frames;
mod hooks;
pub mod id;
mod inputs;
mod item_map;
pub mod job_dir;
pub mod journal;
pub mod json;
pub mod late;
pub mod local_queue;
pub mod metrics;
pub mod notice;
mod packed;
mod pool;
pub mod process;
mod records;
pub mod requests;
pub mod sealed;
mod selection;
pub mod snapshots;
pub mod tail;
mod trash;
mod turns;
pub mod unit;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use caches::CacheLog;
pub use checkpoints::{Checkpoints, Vote};
pub use codec::Codec;
pub use error::{Error, ErrorKind, IoContext, Result, SentError, TypedError};
pub use failure::{Cause, Failure};
pub use files::PendingFile;
pub use fingerprint::Fingerprint;
pub use folder::{Folder, KeyRecord};
pub use frames::FrameBuffer;
pub use hooks::HooksDir;
pub use id::JobId;
pub use inputs::{InputWriter, Inputs};
pub use item_map::{ItemMap, MappedSpan};
pub use job_dir::JobDir;
pub use journal::{Ending, Entry, Journal, JournalWriter, Usage};
pub use late::LateFiles;
pub use local_queue::LocalQueueDir;
pub use metrics::Metrics;
pub use packed::{
    Attachment, Claim, ClaimWriter, FailedAttempt, FinalState, ItemView, PackedItem, PackedReader,
    PackedRun, PackedRunDir, RangeView, Tally,
};
pub use pool::PoolDir;
pub use process::{Process, Stat};
pub use sealed::{Label, Sealed, Sink};
pub use selection::Selection;
pub use trash::Trash;
pub use turns::Turns;
pub use unit::{
    Attempt, FirstRankExit, FirstSeen, Hold, Limit, Listing, Numbered, Outcome, ParentRuns, Replay,
    RequeueRequest, SignalRequest, StopMarker, Stream, Submission, Unit,
};

/// Locks a mutex. A task's panic must not take sendoff's own bookkeeping with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
