//! Run Rust closures and commands as jobs on a cluster or on this machine, and get their results
//! back through preemption, time limits and crashes.
//!
//! ```
//! use sendoff::{Executor, Options, task};
//!
//! sendoff::init(); // the first line of main; inside a job it never returns
//! # let folder = tempfile::tempdir()?;
//! let executor = Executor::local(&folder)?.with(Options::new().cpus(1));
//!
//! let (a, b) = (5, 7);
//! let job = executor.submit(task!([a, b], |_| Ok(a + b)))?;
//! assert_eq!(job.result()?, 12);
//! # anyhow::Ok(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Choose where jobs run | [`Executor::auto`], [`Executor::slurm`], [`Executor::local`], [`Executor::inline`] |
//! | Ask for resources | [`Options`], or [`Executor::profile`] for those in `sendoff.toml` |
//! | Run a closure, or a program | [`task!`] and [`Executor::submit`]; [`Executor::command`] |
//! | Survive preemption and time limits | [`Context::restore`] and [`Context::checkpoint`] |
//! | Run many items | [`Executor::map`], [`Options::workers`], [`Array`] |
//! | Come back to a job later | [`Executor::attach`], [`Task::key`] |
//! | Learn why a job failed | [`Error::failure`], [`Job::stderr`], [`Job::info`], [`Job::events`] |
//! | Check a site; clear out a folder | [`Executor::doctor`]; [`Executor::gc`] |
//!
//! Notices, such as which executor was picked, go to the [`log`](https://docs.rs/log) crate, or to
//! standard error if the program has no logger. `SENDOFF_QUIET=1` turns the latter off.
#![warn(missing_docs)]

mod array;
mod command;
mod completion;
mod config;
mod controls;
mod core;
mod doctor;
mod event;
mod executor;
mod gc;
mod handle;
mod info;
mod job;
mod link;
mod macros;
#[cfg(feature = "pool")]
mod pool;
mod profile;
#[cfg(feature = "progress")]
mod progress;
mod refresh;
mod rfc3339;
mod ssh;
mod value;
mod watcher;

pub use array::{Array, Counts};
pub use command::Command;
pub use completion::{Completions, ResultStream, Results, as_completed};
pub use event::{Event, EventKind};
pub use executor::Executor;
pub use handle::Handle;
pub use info::{Info, Paths, Progress};
pub use job::{Job, JobFuture};
#[cfg(feature = "pool")]
pub use pool::{
    Call, CallFuture, Calls, Needs, Pool, PoolConfig, PoolEvent, PoolEventKind, PoolStatus,
    ProfileStatus, WorkerProfile, WorkerStatus,
};
pub use profile::Profile;
pub use sendoff_backend::{
    License, Memory, Options, Signal,
    finding::{Finding, Severity},
};
pub use sendoff_runner::{
    Context,
    command::Output,
    job::{State, gc::Garbage},
    task::{MapTask, Task},
};
pub use sendoff_store::{Cause, Codec, Error, ErrorKind, Failure, JobId, Result, unit::Stream};
/// Any result, as JSON.
pub use serde_json::Value;

/// Lets this program run the jobs that it submits.
///
/// Make it the first line of `main`, of a `#[test]` or of a doctest. A job is this same program,
/// started again: there `init` runs the task and never returns, so whatever comes before it runs
/// in every job too.
pub fn init() {
    sendoff_runner::role::init(&[(ssh::ROLE, ssh::serve)]);
}

/// Reads a length of time as [`Options`] does in `sendoff.toml`: as Slurm writes it, or with units.
///
/// ```
/// assert_eq!(sendoff::parse_duration("90")?, sendoff::parse_duration("1h30m")?);
/// assert_eq!(sendoff::parse_duration("1-00:00:05")?.as_secs(), 86_405);
/// assert!(sendoff::parse_duration("2h30").is_err());
/// # anyhow::Ok(())
/// ```
pub fn parse_duration(text: &str) -> Result<std::time::Duration> {
    text.parse().map(|sendoff_backend::Span(duration)| duration)
}

#[doc(hidden)]
pub mod __private {
    pub use sendoff_runner::task::{map_task, task};
}
