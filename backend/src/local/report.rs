//! The queue and its history, in the words of [`Status`].

use std::collections::BTreeMap;

use super::queue::{Ended, Entry, JobEnd, Name, Obstacle, Queue};
use crate::{End, Phase, Status};

/// The status of a job that is in the queue. A whole array is as far along as its foremost slot.
pub fn queued(queue: &Queue, running: &[&Entry], name: Name, tag: u64, now: i64) -> Option<Status> {
    let entries = queue.entries[queue.find(name)].iter().filter(|entry| entry.tag == tag);
    let entry = entries.min_by_key(|entry| (entry.run.is_none(), entry.held))?;
    let (phase, state, reason) = match &entry.run {
        Some(run) if run.stop.is_some() => (Phase::Active, "COMPLETING", None),
        Some(_) => (Phase::Active, "RUNNING", None),
        None => match queue.obstacle(entry, running, now) {
            Some(Obstacle::Held) => (Phase::Held, "PENDING", Some("JobHeldUser")),
            Some(Obstacle::Begin) => (Phase::Pending, "PENDING", Some("BeginTime")),
            Some(Obstacle::Dependency) => (Phase::Pending, "PENDING", Some("Dependency")),
            Some(Obstacle::MaxRunning) => (Phase::Pending, "PENDING", Some("JobArrayTaskLimit")),
            None => (Phase::Pending, "PENDING", Some("Resources")),
        },
    };
    Some(Status {
        phase,
        state: state.into(),
        reason: reason.map(Into::into),
        restarts: Some(entry.restarts),
    })
}

/// The records of ended jobs, by id, tag and first slot.
pub struct History(BTreeMap<(u64, u64, u64), Ended>);

impl History {
    pub fn new(oldest_first: Vec<Ended>) -> Self {
        let mut records = BTreeMap::new();
        records.extend(
            oldest_first.into_iter().map(|ended| ((ended.id, ended.tag, ended.first), ended)),
        );
        Self(records)
    }

    pub fn status(&self, name: Name, tag: u64) -> Option<Status> {
        let slots = name.slots();
        let mut before =
            self.0.range((name.0, tag, 0)..(name.0, tag, slots.end)).map(|(_, ended)| ended);
        let ended = before.rfind(|ended| ended.last >= slots.start)?;
        let (end, state) = match ended.end {
            JobEnd::Exited(0) => (End::Exited(0), "COMPLETED"),
            JobEnd::Exited(code) => (End::Exited(code), "FAILED"),
            JobEnd::Cancelled => (End::Cancelled, "CANCELLED"),
            JobEnd::TimedOut => (End::TimedOut, "TIMEOUT"),
            JobEnd::NodeFailure => (End::NodeFailure, "NODE_FAIL"),
            JobEnd::NeverStarted => (End::NeverStarted, "BOOT_FAIL"),
        };
        Some(Status {
            phase: Phase::Ended(end),
            state: state.into(),
            reason: None,
            restarts: Some(ended.restarts),
        })
    }
}
