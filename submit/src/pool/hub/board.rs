//! The calls that wait and run. No I/O happens here: what is to be said is left in three lists.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashMap, HashSet, VecDeque},
    time::{Duration, Instant},
};

use sendoff_runner::pool::wire::{self, Blob, Order, Outcome};
use sendoff_store::notice::printable;

use super::{
    Event, Offer,
    jobs::Chore,
    matching::{Placement, batch_size, cover, place},
    supply::Supply,
    worker::{Batch, Class, Entry, Setback, Spent, Worker},
};
use crate::{Failure, Needs};

/// A batch takes no more calls once it is this large.
const BATCH_BYTES: usize = 1 << 20;

pub(super) struct Queue {
    /// The smallest profile that covers these calls.
    pub profile: usize,
    pub calls: BTreeMap<u64, Entry>,
}

struct Map {
    task: Blob,
    /// Its unfinished calls, and one more until it is released.
    holders: u64,
}

pub(super) struct Board {
    pub offers: Vec<Offer>,
    pub supplies: Vec<Supply>,
    /// No queue is empty.
    pub queues: BTreeMap<Class, Queue>,
    /// By ticket.
    pub workers: BTreeMap<u64, Worker>,
    pub last_ticket: u64,
    maps: HashMap<u64, Map>,

    pub orders: Vec<(u64, Order)>,
    pub events: Vec<Event>,
    pub chores: Vec<Chore>,
}

impl Board {
    pub fn new(offers: Vec<Offer>) -> Self {
        Self {
            supplies: offers.iter().map(|_| Supply::default()).collect(),
            offers,
            queues: BTreeMap::new(),
            workers: BTreeMap::new(),
            last_ticket: 0,
            maps: HashMap::new(),
            orders: Vec::new(),
            events: Vec::new(),
            chores: Vec::new(),
        }
    }

    pub fn define(&mut self, map: u64, task: Blob) {
        self.maps.insert(map, Map { task, holders: 1 });
    }

    pub fn release(&mut self, map: u64) {
        let Some(Map { holders, .. }) = self.maps.get_mut(&map) else { return };
        *holders -= 1;
        if *holders == 0 {
            self.maps.remove(&map);
            for (ticket, worker) in &mut self.workers {
                self.orders
                    .extend(worker.maps.remove(&map).then_some((*ticket, Order::Forget(map))));
            }
        }
    }

    pub fn submit(&mut self, id: u64, map: Option<u64>, bytes: Blob, needs: Needs, now: Instant) {
        if let Some(map) = map.and_then(|map| self.maps.get_mut(&map)) {
            map.holders += 1;
        }
        let call = wire::Call { id, attempt: 1, map, bytes };
        let entry = Entry { call, is_cancelled: false, spent: Spent::default() };
        if let Some(profile) = self.enqueue(&Class { needs, is_alone: false }, entry) {
            self.supplies[profile].reconsider(&self.offers[profile], now);
        }
    }

    /// Has a call wait, in its old place if it has had one. Gives the profile that it waits for.
    pub fn enqueue(&mut self, class: &Class, entry: Entry) -> Option<usize> {
        if entry.is_cancelled {
            self.fail(entry, Failure::Cancelled, None, "");
            return None;
        }
        if let Some(queue) = self.queues.get_mut(class) {
            queue.calls.insert(entry.call.id, entry);
            return Some(queue.profile);
        }
        let profile = cover(&self.offers, &class.needs);
        match &profile {
            Ok(profile) => {
                let queue = Queue { profile: *profile, calls: [(entry.call.id, entry)].into() };
                self.queues.insert(class.clone(), queue);
            }
            Err(why) => self.fail(entry, Failure::Launch { message: why.to_string() }, None, ""),
        }
        profile.ok()
    }

    pub fn cancel(&mut self, calls: Vec<u64>) {
        let mut running = HashSet::new();
        for call in calls {
            match self.queues.values_mut().find_map(|queue| queue.calls.remove(&call)) {
                Some(entry) => self.fail(entry, Failure::Cancelled, None, ""),
                None => drop(running.insert(call)),
            }
        }
        self.queues.retain(|_, queue| !queue.calls.is_empty());
        for (ticket, worker) in &mut self.workers {
            let entries = worker.batches.iter_mut().flat_map(|batch| &mut batch.calls);
            for entry in entries.filter(|entry| running.contains(&entry.call.id)) {
                entry.is_cancelled = true;
                self.orders.push((*ticket, Order::Cancel(entry.call.id)));
            }
        }
    }

    /// Gives waiting calls to workers with room, oldest call first.
    pub fn dispatch(&mut self, now: Instant) {
        if self.queues.is_empty() {
            return;
        }
        let mut workers: Vec<_> = self.workers.iter_mut().collect();
        let mut free: Vec<_> = workers.iter().map(|(_, worker)| worker.free()).collect();
        let mut cpus: u64 = free.iter().map(|free| u64::from(free.cpus)).sum();
        if cpus == 0 {
            return;
        }
        let mut queues: Vec<_> = self.queues.iter_mut().collect();
        let turn = |at, queue: &Queue| Some(Reverse((*queue.calls.first_key_value()?.0, at)));
        let turns = queues.iter().enumerate().filter_map(|(at, (_, queue))| turn(at, queue));
        let mut turns: BinaryHeap<_> = turns.collect();
        while let Some(Reverse((_, next))) = turns.pop().filter(|_| cpus > 0) {
            let (class, queue) = &mut queues[next];
            let suited = workers.iter().enumerate();
            let suited = suited.filter(|(_, (_, one))| one.suits(&class.needs, &self.offers, now));
            let placement =
                place(suited.map(|(at, (_, one))| (at, one.candidate(class, free[at]))));
            let (Placement::Run { at, .. } | Placement::Reserve(at)) = placement else { continue };
            let (ticket, worker) = &mut workers[at];
            let share = worker.candidate(class, free[at]).demand;
            cpus -= u64::from(share.cpus.min(free[at].cpus));
            free[at] = free[at].less(share);
            let Placement::Run { room, .. } = placement else { continue };

            let size = batch_size(queue.calls.len(), room, worker.pace);
            let calls = queue.take(if class.is_alone { 1 } else { size });
            for map in calls.iter().filter_map(|entry| entry.call.map) {
                if let Some(Map { task, .. }) = self.maps.get(&map)
                    && worker.maps.insert(map)
                {
                    self.orders.push((**ticket, Order::Define(map, task.clone())));
                }
            }
            let sent = calls.iter().map(|entry| entry.call.clone()).collect();
            self.orders.push((**ticket, Order::Run { gpus: class.needs.share.gpus, calls: sent }));
            worker.batches.push(Batch { class: (*class).clone(), share, calls });
            turns.extend(turn(next, queue));
        }
        self.queues.retain(|_, queue| !queue.calls.is_empty());
    }

    /// Takes a worker's word that the first call of a batch has ended.
    pub fn end(&mut self, ticket: u64, call: u64, outcome: Outcome, took: Duration) {
        let Some(worker) = self.workers.get_mut(&ticket) else { return };
        let is_first = |batch: &Batch| batch.calls.front().is_some_and(|one| one.call.id == call);
        let Some(at) = worker.batches.iter().position(is_first) else { return };
        worker.note_pace(took);
        let batch = &mut worker.batches[at];
        let Some(entry) = batch.calls.pop_front() else { return };
        let class = (!matches!(outcome, Outcome::Value(_))).then(|| batch.class.clone());
        if batch.calls.is_empty() {
            worker.batches.swap_remove(at);
        }
        let (setback, lines) = match outcome {
            Outcome::Value(bytes) => return self.finish(entry, Ok(bytes)),
            Outcome::Failed(failure, lines) => (Setback::Failed(*failure), lines),
            Outcome::Interrupted(cause) => (Setback::Interrupted(cause), String::new()),
        };
        if let Some(class) = class {
            self.set_back(ticket, class, entry, setback, &lines);
        }
    }

    /// Takes back a call that a worker has not started, and those behind it.
    pub fn take_back(&mut self, ticket: u64, call: u64) {
        let Some(worker) = self.workers.get_mut(&ticket) else { return };
        let returned = worker.batches.iter_mut().find_map(|batch| {
            let at = batch.calls.iter().position(|entry| entry.call.id == call)?;
            Some((batch.class.clone(), batch.calls.split_off(at)))
        });
        worker.batches.retain(|batch| !batch.calls.is_empty());
        worker.pace = Duration::MAX;
        if let Some((class, entries)) = returned {
            entries.into_iter().for_each(|entry| _ = self.enqueue(&class, entry));
        }
    }

    /// After an attempt without a result, the call waits again or fails.
    pub fn set_back(
        &mut self,
        ticket: u64,
        class: Class,
        mut entry: Entry,
        how: Setback,
        lines: &str,
    ) {
        let profile = self.workers.get(&ticket).map_or(0, |worker| worker.profile);
        match entry.spent.add(how, &self.offers[profile]).filter(|_| !entry.is_cancelled) {
            Some(failure) => self.fail(entry, failure, Some(ticket), lines),
            None => {
                entry.call.attempt = entry.call.attempt.saturating_add(1);
                self.enqueue(&Class { is_alone: entry.spent.must_run_alone(), ..class }, entry);
            }
        }
    }

    /// Ends a call with an error that reads like a job's: where it ran, the cause, the log, `lines`.
    pub fn fail(&mut self, entry: Entry, failure: Failure, ticket: Option<u64>, lines: &str) {
        let verb = if failure == Failure::Cancelled { "has no result" } else { "failed" };
        let mut message = format!("call {} {verb}", entry.call.id);
        message += &match ticket.and_then(|ticket| self.workers.get(&ticket)) {
            Some(Worker { hello, .. }) => {
                let log = hello.log.display();
                format!(" on {}, in job {}: {failure}\nlog: {log}", hello.node, hello.job)
            }
            None => format!(": {failure}"),
        };
        message.extend((!lines.is_empty()).then(|| format!("\n{lines}")));
        self.finish(entry, Err((failure, printable(&message)).into()));
    }

    fn finish(&mut self, entry: Entry, outcome: Result<Blob, Box<(Failure, String)>>) {
        self.events.push(Event::Finished(entry.call.id, outcome));
        if let Some(map) = entry.call.map {
            self.release(map);
        }
    }
}

impl Queue {
    /// The oldest calls: `most` of them, or fewer if they are large, and never none.
    fn take(&mut self, most: usize) -> VecDeque<Entry> {
        let (mut taken, mut bytes) = (VecDeque::with_capacity(most), 0);
        while taken.len() < most
            && bytes < BATCH_BYTES
            && let Some((_, entry)) = self.calls.pop_first()
        {
            bytes += entry.call.bytes.len();
            taken.push_back(entry);
        }
        taken
    }
}

#[cfg(test)]
mod tests;
