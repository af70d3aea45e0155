//! The records and markers in a unit's folder.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Ending, Failure};

/// Which submission may start the unit. Each new one, for a restart or in place of a requeue,
/// takes the next number; number 0 is implied by the job's description.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Submission {
    pub run: u32,
    /// The run that began the checkpoints in use: a completed job restarts without any.
    #[serde(rename = "life")]
    pub generation: u32,
    pub batch: String,
    /// The unit's position among the batch's.
    pub position: u64,
    pub time: Timestamp,
    /// The number of the last attempt before it.
    pub after_attempt: u32,
}

impl Submission {
    /// Submission number 0, which has no file.
    pub fn first(batch: &str, position: u64, time: Timestamp) -> Self {
        Self { run: 1, generation: 1, batch: batch.to_owned(), position, time, after_attempt: 0 }
    }
}

/// One start of the unit. Attempts are numbered from 1, through all runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub run: u32,
    #[serde(rename = "life")]
    pub generation: u32,
    #[serde(rename = "ticket")]
    pub submission: u32,
    pub scheduler_id: String,
    pub cluster: Option<String>,
    /// The file name of the script that the scheduler was given.
    pub script: String,
    /// How often the scheduler had requeued that job.
    pub restarts: u32,
    pub hosts: Vec<String>,
    pub world_size: u32,
    /// The host and port at which ranks meet.
    pub rendezvous: (String, u16),
    /// The UDP port on that host at which the ranks' supervisors wake each other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parents: Option<ParentRuns>,
    pub time: Timestamp,
}

/// How often a job's parents had been restarted when it began. If that grows, its result is stale.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParentRuns {
    /// The sum over all items that the whole job runs after.
    pub shared: u64,
    /// In a map over results, each item whose own parent had been restarted, and how often.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub own: Vec<(u64, u32)>,
}

impl ParentRuns {
    pub fn of_own_parent(&self, item: u64) -> u32 {
        self.own.binary_search_by_key(&item, |(own, _)| *own).map_or(0, |at| self.own[at].1)
    }
}

/// How a run ended. The first one committed stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// The run's last attempt, if it had one. A completed run's results are that attempt's.
    pub attempt: Option<u32>,
    /// `None` if the run completed.
    pub failure: Option<Failure>,
    /// The rank that the failure came from, and its node.
    pub rank: u32,
    pub node: Option<String>,
    pub time: Timestamp,
}

/// The first rank of an attempt that ended without a result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FirstRankExit {
    pub rank: u32,
    pub node: String,
    pub ending: Ending,
}

/// A waiting unit was held, released or requeued. They are numbered, so that two watchers record one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub held: bool,
    pub reason: Option<String>,
    #[serde(rename = "ticket")]
    pub submission: u32,
    pub after_attempt: u32,
    /// How often the scheduler had requeued the job, if it said.
    pub restarts: Option<u32>,
    /// It was done to this item, and not to its array.
    #[serde(default)]
    pub is_alone: bool,
    /// It was done before the scheduler had the unit, so the scheduler hears of it only afterwards.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_unsent: bool,
    pub time: Timestamp,
}

impl Hold {
    /// Whether it was recorded in the wait that followed this attempt, under this submission.
    pub fn is_of(&self, submission: u32, after_attempt: u32) -> bool {
        (self.submission, self.after_attempt) == (submission, after_attempt)
    }
}

/// A user's requeue that the scheduler refused, which the attempt's supervisor carries out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequeueRequest {
    pub hold: bool,
}

/// A user's signal that the scheduler has no way to send, which the attempt's supervisors deliver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignalRequest {
    pub attempt: u32,
    pub signal: i32,
}

/// What the scheduler told rank 0 of the attempt's time limit, so that the others need not ask.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    pub limit: Option<Duration>,
    /// What was left of it when rank 0's supervisor started.
    pub left: Option<Duration>,
}

/// Why a run must not go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopMarker {
    Cancelled,
    PendingTooLong,
}

impl StopMarker {
    pub(super) fn name(self, run: u32) -> String {
        match self {
            Self::Cancelled => format!("cancelled.{run}"),
            Self::PendingTooLong => format!("expired.{run}"),
        }
    }
}

impl From<StopMarker> for Failure {
    fn from(marker: StopMarker) -> Self {
        match marker {
            StopMarker::Cancelled => Self::Cancelled,
            StopMarker::PendingTooLong => Self::PendingTooLong,
        }
    }
}

/// A condition of a unit whose start each host records, since hosts' clocks cannot be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstSeen {
    /// Its scheduler job waits in the queue.
    Pending,
    /// Its scheduler job has ended, and no outcome shows.
    Ended,
}

/// Standard output or standard error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

impl Stream {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

/// A kind of JSON file of which a unit has a numbered series, each taken by an exclusive create.
pub trait Numbered: Serialize + serde::de::DeserializeOwned {
    const NAME: &str;
}

impl Numbered for Submission {
    const NAME: &str = "ticket";
}

impl Numbered for Attempt {
    const NAME: &str = "attempt";
}

/// Numbered by run.
impl Numbered for Outcome {
    const NAME: &str = "outcome";
}

/// Numbered by attempt.
impl Numbered for FirstRankExit {
    const NAME: &str = "halt";
}

impl Numbered for Hold {
    const NAME: &str = "hold";
}

/// Numbered by attempt.
impl Numbered for RequeueRequest {
    const NAME: &str = "recall";
}

/// Numbered in their order.
impl Numbered for SignalRequest {
    const NAME: &str = "signal";
}

/// Numbered by attempt.
impl Numbered for Limit {
    const NAME: &str = "limit";
}

/// The scheduler started a run again after its outcome. Nothing ran.
#[derive(Debug, Serialize, Deserialize)]
pub struct Replay {
    pub run: u32,
    pub time: Timestamp,
}

impl Numbered for Replay {
    const NAME: &str = "replay";
}
