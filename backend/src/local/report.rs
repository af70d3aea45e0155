//! The queue and its history, in the words of [`Status`].

use std::collections::BTreeMap;

use super::queue::{Ended, LocalId, Queue, QueueEntry};
use crate::{Phase, Status, slurm::words};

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
    let (phase, reason) = match entry.run {
        Some(_) => (Phase::Active, None),
        None if entry.held => (Phase::Held, Some(words::HELD_BY_USER)),
        None => (Phase::Pending, queue.obstacle(entry, running, now).or(Some(words::RESOURCES))),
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
        Some(words::status(Phase::Ended(ended.end), None, Some(ended.restarts)))
    }
}
