//! The calls that wait and run. No I/O happens here: the hub empties three lists of what to send.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashMap, HashSet, VecDeque},
    time::{Duration, Instant},
};

use sendoff_job::{NextStep, RetryBudget, RetrySubject};
use sendoff_store::{Ending, Failure, SentError, error, notice::printable};

use super::{
    attached::{AttachedWorker, CallBatch, CallClass, OpenCall},
    jobs::JobAction,
    matching::{Placement, batch_size, place},
    supply::Supply,
};
use crate::{
    Blob, HubEvent, Needs, ResolvedProfile, smallest_covering,
    wire::{CallOutcome, CallSpec, FailureDetail, ToWorker},
};

/// A batch takes no more calls once it is this large.
const BATCH_BYTES: usize = 1 << 20;

pub(super) struct CallQueue {
    /// The smallest profile that covers these calls.
    pub profile: usize,
    pub calls: BTreeMap<u64, OpenCall>,
}

pub(super) struct MapState {
    task: Blob,
    /// The number of its unfinished calls, plus one until the client releases it.
    references: u64,
}

#[derive(Default)]
pub(super) struct HubState {
    pub profiles: Vec<ResolvedProfile>,
    pub supplies: Vec<Supply>,
    /// No queue is empty.
    pub queues: BTreeMap<CallClass, CallQueue>,
    pub workers: BTreeMap<u64, AttachedWorker>,
    pub last_worker_id: u64,
    pub maps: HashMap<u64, MapState>,

    pub outgoing: Vec<(u64, ToWorker)>,
    pub events: Vec<HubEvent>,
    pub job_actions: Vec<JobAction>,
}

impl HubState {
    pub fn new(profiles: Vec<ResolvedProfile>) -> Self {
        let supplies = profiles.iter().map(|_| Supply::default()).collect();
        Self { profiles, supplies, ..Self::default() }
    }

    pub fn define(&mut self, map: u64, task: Blob) {
        self.maps.insert(map, MapState { task, references: 1 });
    }

    pub fn release(&mut self, map: u64) {
        let Some(MapState { references, .. }) = self.maps.get_mut(&map) else { return };
        *references -= 1;
        if *references == 0 {
            self.maps.remove(&map);
            for (worker_id, worker) in &mut self.workers {
                let had_it = worker.maps.remove(&map);
                self.outgoing.extend(had_it.then_some((*worker_id, ToWorker::Forget(map))));
            }
        }
    }

    pub fn submit(&mut self, id: u64, map: Option<u64>, bytes: Blob, needs: Needs, now: Instant) {
        if let Some(map) = map.and_then(|map| self.maps.get_mut(&map)) {
            map.references += 1;
        }
        let call = CallSpec { id, attempt: 1, map, bytes };
        let entry = OpenCall { call, is_cancelled: false, budget: RetryBudget::default() };
        if let Some(profile) = self.enqueue(&CallClass { needs, is_alone: false }, entry) {
            self.supplies[profile].on_new_call(&self.profiles[profile].spec, now);
        }
    }

    /// Queues a call by its number, so a retry keeps its place. Returns the profile that it awaits.
    pub fn enqueue(&mut self, class: &CallClass, entry: OpenCall) -> Option<usize> {
        if entry.is_cancelled {
            self.fail(entry, Failure::Cancelled, None, Default::default());
            return None;
        }
        if let Some(queue) = self.queues.get_mut(class) {
            queue.calls.insert(entry.call.id, entry);
            return Some(queue.profile);
        }
        let profile = smallest_covering(&self.profiles, &class.needs);
        match &profile {
            Ok(profile) => {
                let queue = CallQueue { profile: *profile, calls: [(entry.call.id, entry)].into() };
                self.queues.insert(class.clone(), queue);
            }
            Err(why) => self.fail(
                entry,
                Failure::Launch { message: why.to_string() },
                None,
                Default::default(),
            ),
        }
        profile.ok()
    }

    pub fn cancel(&mut self, calls: Vec<u64>) {
        let mut running = HashSet::new();
        for call in calls {
            match self.queues.values_mut().find_map(|queue| queue.calls.remove(&call)) {
                Some(entry) => self.fail(entry, Failure::Cancelled, None, Default::default()),
                None => drop(running.insert(call)),
            }
        }
        self.queues.retain(|_, queue| !queue.calls.is_empty());
        for (worker_id, worker) in &mut self.workers {
            let entries = worker.batches.iter_mut().flat_map(|batch| &mut batch.calls);
            for entry in entries.filter(|entry| running.contains(&entry.call.id)) {
                entry.is_cancelled = true;
                self.outgoing.push((*worker_id, ToWorker::Cancel(entry.call.id)));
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
        let turn = |at, queue: &CallQueue| Some(Reverse((*queue.calls.first_key_value()?.0, at)));
        let turns = queues.iter().enumerate().filter_map(|(at, (_, queue))| turn(at, queue));
        let mut turns: BinaryHeap<_> = turns.collect();
        while let Some(Reverse((_, next))) = turns.pop().filter(|_| cpus > 0) {
            let (class, queue) = &mut queues[next];
            let suited = workers.iter().enumerate();
            let suited =
                suited.filter(|(_, (_, one))| one.suits(&class.needs, &self.profiles, now));
            let placement =
                place(suited.map(|(at, (_, one))| (at, one.candidate(class, free[at]))));
            let (Placement::Run { at, .. } | Placement::Reserve(at)) = placement else { continue };
            let (worker_id, worker) = &mut workers[at];
            let share = worker.candidate(class, free[at]).demand;
            cpus -= u64::from(share.cpus.min(free[at].cpus));
            free[at] = free[at].less(share);
            let Placement::Run { room, .. } = placement else { continue };

            let size = batch_size(queue.calls.len(), room, worker.call_time);
            let calls = queue.take(if class.is_alone { 1 } else { size });
            for map in calls.iter().filter_map(|entry| entry.call.map) {
                if let Some(MapState { task, .. }) = self.maps.get(&map)
                    && worker.maps.insert(map)
                {
                    self.outgoing.push((**worker_id, ToWorker::Define(map, task.clone())));
                }
            }
            let sent = calls.iter().map(|entry| entry.call.clone()).collect();
            self.outgoing.push((**worker_id, ToWorker::Run((share.cpus, share.gpus), sent)));
            worker.batches.push(CallBatch { class: (*class).clone(), share, calls });
            turns.extend(turn(next, queue));
        }
        self.queues.retain(|_, queue| !queue.calls.is_empty());
    }

    /// Handles a worker's report that the first call of a batch has ended.
    pub fn end(&mut self, worker_id: u64, call: u64, outcome: CallOutcome, took: Duration) {
        let Some(worker) = self.workers.get_mut(&worker_id) else { return };
        let is_first =
            |batch: &CallBatch| batch.calls.front().is_some_and(|one| one.call.id == call);
        let Some(at) = worker.batches.iter().position(is_first) else { return };
        worker.record_call_time(took);
        let batch = &mut worker.batches[at];
        let Some(entry) = batch.calls.pop_front() else { return };
        let class = (!matches!(outcome, CallOutcome::Value(_))).then(|| batch.class.clone());
        if batch.calls.is_empty() {
            worker.batches.swap_remove(at);
        }
        let (ending, detail) = match outcome {
            CallOutcome::Value(bytes) => return self.finish(entry, Ok(bytes)),
            CallOutcome::Failed(failure, detail) => (Ending::Failed(*failure), detail),
            CallOutcome::Interrupted(cause) => (Ending::Interrupted(cause), Default::default()),
        };
        if let Some(class) = class {
            self.retry_or_fail(worker_id, class, entry, ending, detail);
        }
    }

    /// Takes back a call that a worker has not started, and those behind it.
    pub fn take_back(&mut self, worker_id: u64, call: u64) {
        let Some(worker) = self.workers.get_mut(&worker_id) else { return };
        let returned = worker.batches.iter_mut().find_map(|batch| {
            let at = batch.calls.iter().position(|entry| entry.call.id == call)?;
            Some((batch.class.clone(), batch.calls.split_off(at)))
        });
        worker.batches.retain(|batch| !batch.calls.is_empty());
        worker.call_time = Duration::MAX;
        if let Some((class, entries)) = returned {
            entries.into_iter().for_each(|entry| _ = self.enqueue(&class, entry));
        }
    }

    /// After an attempt without a result, the call waits again or fails.
    pub fn retry_or_fail(
        &mut self,
        worker_id: u64,
        class: CallClass,
        mut entry: OpenCall,
        ending: Ending,
        detail: FailureDetail,
    ) {
        let profile = self.workers.get(&worker_id).map_or(0, |worker| worker.profile);
        match entry.budget.spend(&ending, RetrySubject::Call, &self.profiles[profile].call_settings)
        {
            NextStep::Finish(Some(failure)) if !entry.is_cancelled => {
                self.fail(entry, failure, Some(worker_id), detail);
            }
            _ => {
                entry.call.attempt = entry.call.attempt.saturating_add(1);
                self.enqueue(&CallClass { is_alone: entry.budget.is_suspect(), ..class }, entry);
            }
        }
    }

    /// Fails a call. As for a job, the message names the node, the cause and the log, then its last lines.
    pub fn fail(
        &mut self,
        entry: OpenCall,
        failure: Failure,
        worker_id: Option<u64>,
        detail: FailureDetail,
    ) {
        let FailureDetail { lines, typed } = detail;
        let verb = if failure == Failure::Cancelled { "has no result" } else { "failed" };
        let mut message = format!("call {} {verb}", entry.call.id);
        message += &match worker_id.and_then(|worker_id| self.workers.get(&worker_id)) {
            Some(AttachedWorker { hello, .. }) => {
                let log = hello.log.display();
                format!(" on {}, in job {}: {failure}\nlog: {log}", hello.node, hello.job)
            }
            None => format!(": {failure}"),
        };
        message.extend((!lines.is_empty()).then(|| format!("\n{lines}")));
        self.finish(
            entry,
            Err(Box::new(
                error::failed(failure, typed.map(|typed| *typed), printable(&message)).into(),
            )),
        );
    }

    fn finish(&mut self, entry: OpenCall, outcome: Result<Blob, Box<SentError>>) {
        self.events.push(HubEvent::Finished(entry.call.id, outcome));
        if let Some(map) = entry.call.map {
            self.release(map);
        }
    }
}

impl CallQueue {
    /// Takes the oldest calls: at least one, at most `most`, and fewer if they are large.
    fn take(&mut self, most: usize) -> VecDeque<OpenCall> {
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
