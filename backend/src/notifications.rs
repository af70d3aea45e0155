//! A scheduler's own notifications, which say when to ask it and never what a job's state is.

use jiff::Timestamp;

use crate::SchedulerId;

/// The notifications about one user's jobs. They may be lost, repeated or late.
pub trait Notifications: Send + Sync {
    /// Whether notifications are arriving, and all that were sent have been read.
    fn is_healthy(&self) -> bool;

    /// How many have come. They are numbered from 1.
    fn count(&self) -> u64;

    /// If one about this job or its array has come since the number `known`: the latest one's
    /// number, and all of their holds and releases.
    fn news(&self, job: &SchedulerId, known: u64) -> Option<(u64, Vec<HoldNews>)>;
}

/// A hold or a release, with what tells whose it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HoldNews {
    pub held: bool,
    pub reason: Option<String>,
    /// By the controller's clock, like `submitted`.
    pub time: Timestamp,
    pub submitted: Timestamp,
    pub restarts: u32,
    pub cluster: Option<String>,
    /// It names one element, and not its array.
    pub is_alone: bool,
}
