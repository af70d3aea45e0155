//! What a pool is doing, and what has happened to it.

use std::{fmt, net::SocketAddr, time::SystemTime};

use sendoff_backend::Memory;
use sendoff_job::rfc3339;
use sendoff_store::JobId;
use serde::{Deserialize, Serialize};

/// A pool at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolStatus {
    /// Where the hub listens.
    pub address: SocketAddr,
    /// How many calls wait for a worker.
    pub waiting: u64,
    /// How many calls are with a worker.
    pub running: u64,
    /// The profiles, in the order in which they were given.
    pub profiles: Vec<ProfileStatus>,
    /// The attached workers, oldest request first.
    pub workers: Vec<WorkerStatus>,
    /// How many connections have been dropped without having shown the pool's secret.
    pub rejected: u64,
}

/// What a pool has asked the scheduler for under one profile.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProfileStatus {
    /// The profile's name.
    pub name: String,
    /// How many of its workers are attached.
    pub workers: u32,
    /// Whether a worker has been asked for and has not attached.
    pub is_outstanding: bool,
    /// That worker's job, once the scheduler has accepted it.
    pub request: Option<JobId>,
    /// How many requests in a row have brought no worker.
    pub failed_tries: u32,
    /// Why the last of them did not, in the scheduler's words if it refused.
    pub refusal: Option<String>,
}

/// An attached worker, as it reported itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkerStatus {
    /// Its job, which has the logs of its calls.
    pub job: JobId,
    /// Its profile's name.
    pub profile: String,
    /// Its node.
    pub node: String,
    /// Its CPUs.
    pub cpus: u32,
    /// Its GPUs.
    pub gpus: u32,
    /// Its memory, if its profile names an amount.
    pub memory: Option<Memory>,
    /// How many calls it has.
    pub running: u64,
    /// Whether it takes no more calls.
    pub is_draining: bool,
}

/// One thing that happened to a pool's workers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolEvent {
    /// What happened.
    pub event: PoolEventKind,
    /// Under which profile.
    pub profile: String,
    /// To which worker's job, if there is one.
    pub job: Option<JobId>,
    /// When, by the hub's clock.
    #[serde(with = "rfc3339")]
    pub time: SystemTime,
    /// Why, in words; for a refusal, the scheduler's.
    pub reason: Option<String>,
}

/// The kinds of [`PoolEvent`]. In JSON and as text they are in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PoolEventKind {
    /// The scheduler accepted a worker's job.
    Queue,
    /// A worker's job could not be submitted.
    Refuse,
    /// A job did not attach within `provision_timeout`, and was cancelled.
    Expire,
    /// A job ended before it attached.
    Fail,
    /// A job that no call had needed for `max_idle` was cancelled before it attached.
    Withdraw,
    /// A worker attached.
    Attach,
    /// A worker stopped taking calls.
    Drain,
    /// A worker left, with no call unfinished.
    Leave,
    /// A worker was stopped, died or stopped answering.
    Lose,
}

impl fmt::Display for PoolEventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
