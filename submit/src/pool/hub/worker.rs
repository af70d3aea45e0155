//! An attached worker and its calls, as the hub knows them.

use std::{
    collections::{HashSet, VecDeque},
    time::{Duration, Instant},
};

use sendoff_runner::pool::wire::{self, Hello};

use super::{Offer, matching::Candidate};
use crate::{
    Cause, Failure, Needs,
    pool::needs::{Life, Share},
};

/// A call fails once so many workers have died under it. After the first it runs alone, so that
/// the others are its own doing.
const MAX_DEATHS: u32 = 3;
/// A call whose worker has been stopped this often runs alone too: it, or a neighbour, may be why.
const SUSPICIOUS_INTERRUPTIONS: u32 = 5;

/// Calls that are interchangeable when workers are chosen.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class {
    pub needs: Needs,
    pub is_alone: bool,
}

/// A call that has not finished.
#[derive(Debug)]
pub(super) struct Entry {
    pub call: wire::Call,
    pub is_cancelled: bool,
    pub spent: Spent,
}

/// How a call's earlier attempts ended.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spent {
    failures: u32,
    timeouts: u32,
    interruptions: u32,
    deaths: u32,
}

pub(super) enum Setback {
    Failed(Failure),
    Interrupted(Cause),
    WorkerDied,
}

impl Spent {
    pub fn must_run_alone(&self) -> bool {
        self.deaths > 0 || self.interruptions >= SUSPICIOUS_INTERRUPTIONS
    }

    /// Counts a setback, and gives the call's failure if it may not run again.
    pub fn add(&mut self, setback: Setback, offer: &Offer) -> Option<Failure> {
        let (count, allowed, failure) = match setback {
            Setback::Failed(failure) => (&mut self.failures, offer.retries, failure),
            Setback::Interrupted(Cause::TimeLimit | Cause::Yielded) => {
                (&mut self.timeouts, offer.max_timeouts, Failure::TimedOut)
            }
            Setback::Interrupted(_) => {
                (&mut self.interruptions, offer.max_interruptions, Failure::Preempted)
            }
            Setback::WorkerDied => {
                let message = format!(
                    "{MAX_DEATHS} workers died while they ran it; it may use more memory than they have"
                );
                (&mut self.deaths, MAX_DEATHS - 1, Failure::Lost { message })
            }
        };
        *count = count.saturating_add(1);
        (*count > allowed).then_some(failure)
    }
}

/// Calls that run one after another on one share of a worker. Only the first has started.
pub(super) struct Batch {
    pub class: Class,
    pub share: Share,
    pub calls: VecDeque<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Working,
    /// It finishes its calls and leaves, for this reason.
    Draining(String),
    /// Its job is being stopped.
    Stopping(Cause),
}

pub(super) struct Worker {
    pub hello: Hello,
    pub profile: usize,
    pub whole: Share,
    pub batches: Vec<Batch>,
    /// The maps whose tasks it has.
    pub maps: HashSet<u64>,
    /// About how long its latest calls took.
    pub pace: Duration,
    pub standing: Standing,
    pub is_dismissed: bool,
    attached: Instant,
}

impl Worker {
    pub fn new(hello: Hello, profile: usize, now: Instant) -> Self {
        Self {
            whole: Share { cpus: hello.cpus, gpus: hello.gpus, memory: hello.memory },
            hello,
            profile,
            batches: Vec::new(),
            maps: HashSet::new(),
            pace: Duration::MAX,
            standing: Standing::Working,
            is_dismissed: false,
            attached: now,
        }
    }

    pub fn life(&self, now: Instant) -> Life {
        self.hello.time_left.map(|left| left.saturating_sub(now - self.attached))
    }

    pub fn free(&self) -> Share {
        self.batches.iter().fold(self.whole, |free, batch| free.less(batch.share))
    }

    pub fn calls(&self) -> usize {
        self.batches.iter().map(|batch| batch.calls.len()).sum()
    }

    /// Whether it could run such a call if it had nothing else to do.
    pub fn suits(&self, needs: &Needs, offers: &[Offer], now: Instant) -> bool {
        self.standing == Standing::Working
            && needs.are_met_by(self.whole, &offers[self.profile].labels, self.life(now))
    }

    pub fn candidate(&self, class: &Class, free: Share) -> Candidate {
        let demand = if class.is_alone { self.whole } else { class.needs.share };
        Candidate { whole: self.whole, free, demand }
    }

    /// One slow call ends the batching, and it takes some quick ones to bring it back.
    pub fn note_pace(&mut self, took: Duration) {
        self.pace = match self.pace {
            Duration::MAX => took,
            pace => pace - pace / 4 + took / 4,
        };
    }
}
