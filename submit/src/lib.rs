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
//! | Choose where jobs run | [`Executor::auto`], [`Executor::slurm`], [`Executor::flux`], [`Executor::local`], [`Executor::inline`] |
//! | Ask for resources | [`Options`], or [`Executor::profile`] for those in `sendoff.toml` |
//! | Run a closure, or a program | [`task!`] and [`Executor::submit`]; [`Executor::command`] |
//! | Run an sbatch script | [`Script`] and [`Executor::submit_script`] |
//! | Survive preemption and time limits | [`Context::restore`] and [`Context::checkpoint`] |
//! | Run many items | [`Executor::map`], [`Options::workers`], [`Array`] |
//! | Wait for many jobs | [`as_completed`] for their results; [`WaitSet`] for the states of any jobs and arrays |
//! | Run on several nodes | [`Options::nodes`], [`Context::rank`], [`Job::results`] |
//! | Run one job after another | Capture its [`Job`]; [`Executor::map_results`], [`Options::after`] |
//! | Compute only what is new or failed | [`MapTask::cache`], [`Job::prune`] |
//! | Follow a loss while it runs | [`Context::report`], [`Job::metrics`] |
//! | Give more to what runs out | [`Options::max_memory`], [`Options::max_timeout`] |
//! | Come back to a job later | [`Executor::attach`], [`Task::key`], [`Executor::find`] |
//! | Submit from outside the cluster | [`Options::login`] |
//! | Learn why a job failed | [`Error::failure`], [`Job::stderr`], [`Job::info`], [`Job::events`] |
//! | Get an error of your own type back | [`Task::fails_with`], [`Error::downcast`] |
//! | Debug or test a task | [`Job::debug`], [`Executor::inline`], [`TestContext`] |
//! | Check a site; clear out a folder | [`Executor::doctor`]; [`Executor::gc`] |
//!
//! # Surviving an interruption
//!
//! A task that is preempted or out of time saves at its next [`checkpoint`](Context::checkpoint),
//! is queued again, and goes on from there. Here it stops itself once, to show that.
//!
//! ```
//! # sendoff::init();
//! # let folder = tempfile::tempdir()?;
//! # let executor = sendoff::Executor::local(&folder)?;
//! let job = executor.submit(sendoff::task!(|ctx| {
//!     let (mut step, mut sum): (u64, u64) = ctx.restore()?.unwrap_or_default();
//!     while step < 100 {
//!         (step, sum) = (step + 1, sum + step);
//!         ctx.checkpoint(&(step, sum))?;
//!         if step == 50 {
//!             ctx.save(&(step, sum))?;
//!             return Err(ctx.stop());
//!         }
//!     }
//!     Ok(sum)
//! }))?;
//! assert_eq!(job.result()?, 4950);
//! assert_eq!(job.info()?.attempts, 2);
//! # anyhow::Ok(())
//! ```
//!
//! # When a job fails
//!
//! Every call gives the same [`Error`]. If it reports a job that ended without a result, it has a
//! [`Failure`]. The wording of its message may change, so match on that or on its [`ErrorKind`].
//!
//! ```
//! # sendoff::init();
//! # let folder = tempfile::tempdir()?;
//! # let executor = sendoff::Executor::local(&folder)?;
//! use sendoff::Failure;
//!
//! let error = executor.command(["sh", "-c", "exit 3"])?.result().unwrap_err();
//! assert!(matches!(error.failure(), Some(Failure::Exit { code: 3, .. })));
//! # anyhow::Ok(())
//! ```
//!
//! # Notices
//!
//! Notices, such as which executor was picked, go to the [`log`](https://docs.rs/log) crate, or to
//! standard error if the program has no logger. `SENDOFF_QUIET=1` turns the latter off.
//!
//! # Cargo features
//!
//! | Feature | Adds |
//! |---|---|
//! | `bincode`, on by default | [`Codec::Bincode`] |
//! | `kafka` | Listening to [Slurm's job records](Options::kafka_brokers) |
//! | `pool` | `Pool`: warm workers for calls that cannot wait in a queue |
//! | `progress` | `Array::wait_with_progress` |

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]
#![warn(missing_docs, missing_debug_implementations, unnameable_types)]

mod advice;
mod agent;
mod array;
mod attach;
mod capturing;
mod command;
mod completion;
mod config;
mod controls;
mod debugging;
mod doctor;
mod executor;
mod executor_ref;
mod handle;
mod job;
mod job_ref;
mod local_executor;
mod macros;
#[cfg(feature = "pool")]
mod pool;
mod profile;
#[cfg(feature = "progress")]
mod progress;
mod script;
mod ssh;
mod submitting;
mod upkeep;
mod wait;
mod wait_set;

pub use array::Array;
pub use command::Command;
pub use completion::{Completions, ResultStream, Results, as_completed};
pub use executor::Executor;
pub use handle::Handle;
pub use job::{Job, JobFuture};
#[cfg(feature = "pool")]
pub use pool::{
    Call, CallFuture, Calls, Needs, Pool, PoolConfig, PoolEvent, PoolEventKind, PoolStatus,
    ProfileStatus, WorkerProfile, WorkerStatus,
};
pub use profile::Profile;
pub use script::Script;
pub use sendoff_backend::{Finding, License, Memory, Options, Severity, Signal};
pub use sendoff_job::{
    Counts, Event, EventKind, Garbage, Info, Output, Paths, Progress, State, Usage,
};
pub use sendoff_runner::{Context, MapTask, Task, TestContext};
pub use sendoff_store::{Cause, Codec, Error, ErrorKind, Failure, JobId, Metrics, Result, Stream};
/// Any result, as JSON.
pub use serde_json::Value;
pub use wait_set::WaitSet;

/// Lets this program run the jobs that it submits.
///
/// Make it the first line of `main`, of a `#[test]` or of a doctest. A job is this same program,
/// started again: there `init` runs the task and never returns, so whatever comes before it runs
/// in every job too.
pub fn init() {
    init_with(|| {});
}

/// [`init`], with what this program and each of its tasks need set up, such as a logger or rayon's pool.
///
/// `setup` runs once here, and once in each process that runs tasks. A job's supervisor does without it.
/// Parse the command line afterwards, since a job has other arguments.
///
/// ```
/// sendoff::init_with(|| eprintln!("in the submitter, and in each job's log"));
/// ```
pub fn init_with(setup: impl FnOnce()) {
    let roles: &[sendoff_runner::Role] = &[
        (ssh::wire::AGENT_ROLE, agent::serve),
        (debugging::ROLE, debugging::main),
        #[cfg(feature = "pool")]
        sendoff_pool::CALLS_ROLE,
    ];
    let task_roles = [
        #[cfg(feature = "pool")]
        sendoff_pool::CALLS_ROLE.0,
    ];
    sendoff_runner::role::init(roles, &task_roles, setup);
}

/// Reads a length of time as [`Options`] does in `sendoff.toml`: as Slurm writes it, or with units.
///
/// ```
/// assert_eq!(sendoff::parse_duration("90")?, sendoff::parse_duration("1h30m")?);
/// assert_eq!(sendoff::parse_duration("1-00:00:05")?.as_secs(), 86_405);
/// assert!(sendoff::parse_duration("2h30").is_err());
/// # anyhow::Ok(())
/// ```
///
/// A bare number is minutes.
pub fn parse_duration(text: &str) -> Result<std::time::Duration> {
    text.parse().map(|sendoff_backend::Span(duration)| duration)
}

#[doc(hidden)]
pub mod __private {
    pub use sendoff_backend::slurm::{is_reserved, spellings};
    pub use sendoff_job::{
        captured,
        template::{INDEX, Template},
        value::{Lenient, error_as_json},
        variables,
    };
    pub use sendoff_options::{FlagValue, Numbers, OPTIONS, OptionFlag, OptionRow};
    pub use sendoff_runner::{child::add_torch_variables, syntax, task::Types};
    pub use sendoff_store::{files::Pace, json};
}
