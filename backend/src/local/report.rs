//! The queue and its history, in the words of [`Status`].

use std::collections::BTreeMap;

use super::queue::{Ended, JobEnd, LocalId, Obstacle, Queue, QueueEntry};
use crate::{End, Phase, Status, slurm::words};

/// The status of a job that is in the queue. A whole array is as far along as its foremost slot.
pub fn queued(
    queue: &Queue,
    running: &[&QueueEntry],
    name: LocalId,
    tag: u64,
    now: i64,
) -> Option<Status> {
    let entries = queue.entries[queue.find(name)].iter().filter(|entry| entry.tag == tag);
    let entry = entries.min_by_key(|entry| (entry.run.is_none(), entry.held))?;
    let (phase, reason) = match entry.run.is_none().then(|| queue.obstacle(entry, running, now)) {
        None => (Phase::Active, None),
        Some(Some(Obstacle::Held)) => (Phase::Held, Some(words::HELD_BY_USER)),
        Some(Some(Obstacle::Begin)) => (Phase::Pending, Some(words::BEGIN_TIME)),
        Some(Some(Obstacle::Dependency)) => (Phase::Pending, Some(words::DEPENDENCY)),
        Some(Some(Obstacle::MaxRunning)) => (Phase::Pending, Some(words::ARRAY_LIMIT)),
        Some(None) => (Phase::Pending, Some(words::RESOURCES)),
    };
    let status = words::status(phase, reason, Some(entry.restarts));
    let is_stopping = entry.run.as_ref().is_some_and(|run| run.stop.is_some());
    Some(if is_stopping { Status { state: words::STOPPING.into(), ..status } } else { status })
}

/// The records of ended jobs, by id, tag and first slot.
pub struct History(BTreeMap<(u64, u64, u64), Ended>);

impl History {
    pub fn new(oldest_first: Vec<Ended>) -> Self {
        let keyed =
            oldest_first.into_iter().map(|ended| ((ended.id, ended.tag, ended.first), ended));
        Self(keyed.collect())
    }

    pub fn status(&self, name: LocalId, tag: u64) -> Option<Status> {
        let slots = name.slots();
        let mut before =
            self.0.range((name.0, tag, 0)..(name.0, tag, slots.end)).map(|(_, ended)| ended);
        let ended = before.rfind(|ended| ended.last >= slots.start)?;
        let end = match ended.end {
            JobEnd::Exited(code) => End::Exited(code),
            JobEnd::Cancelled => End::Cancelled,
            JobEnd::TimedOut => End::TimedOut,
            JobEnd::NodeFailure => End::NodeFailure,
            JobEnd::NeverStarted => End::NeverStarted,
        };
        Some(words::status(Phase::Ended(end), None, Some(ended.restarts)))
    }
}
