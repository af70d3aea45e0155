//! A job's history.

use std::{fmt, time::SystemTime};

use sendoff_store::{Cause, JobId};
use serde::{Deserialize, Serialize};

use crate::{State, rfc3339};

/// One thing that happened to a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub event: EventKind,
    /// To which job, item or array.
    pub job: JobId,
    /// In a packed map, to which of its workers.
    pub worker: Option<u64>,
    /// When, by the clock of the host that saw it. A job's events are in order even if clocks differ.
    #[serde(with = "rfc3339")]
    pub time: SystemTime,
    /// The number of the run.
    pub run: u32,
    /// How often the job had been started by then.
    pub attempt: u32,
    /// The job's state after it.
    pub state: State,
    /// Why, in words.
    pub reason: Option<String>,
    /// For an interruption, and for the finish and the requeue that follow it, its cause.
    pub cause: Option<Cause>,
}

/// The kinds of [`Event`]. In JSON and as text they are in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum EventKind {
    /// It was submitted.
    Queue,
    /// It was held while it waited.
    Hold,
    /// It was released.
    Release,
    /// An attempt began.
    Start,
    /// The attempt was asked to stop.
    Interrupt,
    /// The task saved.
    Checkpoint,
    /// An attempt ended, or the run did without one.
    Finish,
    /// It went back into the queue.
    Requeue,
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
