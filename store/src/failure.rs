//! Why a job has no result, and why an attempt was cut short.

use std::fmt;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

/// Why a job ended without a result.
///
/// Match a variant that has fields with `..`, as in `Failure::Exit { code, .. }`.
/// In JSON it is an object whose `kind` is the variant's name in snake case.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Failure {
    /// The closure returned an error.
    Task {
        /// The error's message, then those of its causes.
        chain: Vec<String>,
    },
    /// The closure panicked.
    Panic {
        /// The panic's message.
        message: String,
        /// `file:line:column`.
        location: Option<String>,
        /// Where the panicking thread was.
        backtrace: Option<String>,
    },
    /// The command, or the closure's process, exited without a result.
    Exit {
        /// Its exit code.
        code: i32,
    },
    /// A signal killed the process.
    Signal {
        /// The signal's number.
        signal: i32,
    },
    /// The job used more memory than it had.
    OutOfMemory,
    /// The job reached its time limit, and may not be requeued again.
    TimedOut,
    /// The job was preempted, and may not be requeued again.
    Preempted,
    /// The job was cancelled.
    Cancelled,
    /// The job's node failed, and the job may not be requeued again.
    NodeFailure,
    /// The task never started.
    Launch {
        /// What stood in its way.
        message: String,
    },
    /// A job that this one had to run after did not complete.
    Dependency {
        /// That job.
        parent: crate::JobId,
    },
    /// The job waited in the queue for longer than `max_pending`, and was cancelled.
    PendingTooLong,
    /// The job is gone, and nothing recorded why.
    Lost {
        /// What is known.
        message: String,
    },
    /// The job was given up for good, which fails nothing that depends on it.
    Pruned,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Task { chain } => write!(f, "the task returned an error: {}", chain.join(": ")),
            Self::Panic { message, location: Some(location), .. } => {
                write!(f, "the task panicked at {location}: {message}")
            }
            Self::Panic { message, .. } => write!(f, "the task panicked: {message}"),
            Self::Exit { code } => write!(f, "it exited with code {code}"),
            Self::Signal { signal } => match Signal::try_from(*signal) {
                Ok(Signal::SIGILL) => f.write_str(
                    "it was killed by SIGILL; if it was built for a newer CPU than this node's, \
                     build without target-cpu=native or set a constraint",
                ),
                Ok(name) => write!(f, "it was killed by {name}"),
                Err(_) => write!(f, "it was killed by signal {signal}"),
            },
            Self::OutOfMemory => f.write_str("it ran out of memory; restart it with more"),
            Self::TimedOut => f.write_str(
                "it reached its time limit; restart it with a longer timeout, or with a higher max_timeouts if it checkpoints",
            ),
            Self::Preempted => f.write_str("it was preempted more often than max_requeues allows; a script with --no-requeue allows none"),
            Self::Cancelled => f.write_str("it was cancelled"),
            Self::NodeFailure => f.write_str("its node failed"),
            Self::Launch { message } => write!(f, "it could not start: {message}"),
            Self::Dependency { parent } => write!(f, "job {parent}, which it needs, did not complete"),
            Self::PendingTooLong => f.write_str("it waited in the queue for longer than max_pending"),
            Self::Pruned => f.write_str("it was pruned"),
            Self::Lost { message } => write!(f, "it was lost: {message}"),
        }
    }
}

/// Why an attempt was asked to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// A job of higher priority needed the node.
    Preempted,
    /// The time limit was near or reached.
    TimeLimit,
    /// Someone cancelled the job.
    Cancelled,
    /// Someone requeued the job.
    Requeued,
    /// The node failed.
    NodeFailure,
    /// A signal that the scheduler did not explain.
    Signal,
    /// The task returned `Context::stop` unasked.
    Yielded,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Preempted => "preempted",
            Self::TimeLimit => "time limit",
            Self::Cancelled => "cancelled",
            Self::Requeued => "requeued",
            Self::NodeFailure => "node failure",
            Self::Signal => "signal",
            Self::Yielded => "yielded",
        })
    }
}
