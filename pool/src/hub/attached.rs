//! An attached worker and its calls, as the hub knows them.

use std::{
    collections::{HashSet, VecDeque},
    time::{Duration, Instant},
};

use sendoff_job::RetryBudget;
use sendoff_store::Cause;

use super::matching::Capacity;
use crate::{
    Needs, ResolvedProfile,
    needs::Resources,
    wire::{CallSpec, Hello},
};

/// Calls that are interchangeable when workers are chosen.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CallClass {
    pub needs: Needs,
    /// True if each of them gets a whole worker, since it may have brought earlier ones down.
    pub is_alone: bool,
}

/// A call that has not finished.
#[derive(Debug)]
pub(super) struct OpenCall {
    pub call: CallSpec,
    pub is_cancelled: bool,
    pub budget: RetryBudget,
}

/// Calls that run one after another on one share of a worker. Only the first has started.
pub(super) struct CallBatch {
    pub class: CallClass,
    pub share: Resources,
    pub calls: VecDeque<OpenCall>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum WorkerPhase {
    Working,
    /// It finishes its calls and leaves, for this reason.
    Draining(String),
    /// Its job is being stopped.
    Stopping(Cause),
}

pub(super) struct AttachedWorker {
    pub hello: Hello,
    pub profile: usize,
    pub batches: Vec<CallBatch>,
    /// The maps whose tasks it has.
    pub maps: HashSet<u64>,
    /// About how long its latest calls took.
    pub call_time: Duration,
    pub phase: WorkerPhase,
    pub is_dismissed: bool,
    attached: Instant,
}

impl AttachedWorker {
    pub fn new(hello: Hello, profile: usize, now: Instant) -> Self {
        Self {
            hello,
            profile,
            batches: Vec::new(),
            maps: HashSet::new(),
            call_time: Duration::MAX,
            phase: WorkerPhase::Working,
            is_dismissed: false,
            attached: now,
        }
    }

    pub fn time_left(&self, now: Instant) -> Option<Duration> {
        self.hello.time_left.map(|left| left.saturating_sub(now - self.attached))
    }

    pub fn free(&self) -> Resources {
        self.batches.iter().fold(self.hello.whole, |free, batch| free.less(batch.share))
    }

    pub fn calls(&self) -> usize {
        self.batches.iter().map(|batch| batch.calls.len()).sum()
    }

    /// Whether it could run such a call if it had nothing else to do.
    pub fn suits(&self, needs: &Needs, profiles: &[ResolvedProfile], now: Instant) -> bool {
        let (labels, left) = (&profiles[self.profile].spec.labels, self.time_left(now));
        self.phase == WorkerPhase::Working && needs.are_met_by(self.hello.whole, labels, left)
    }

    pub fn candidate(&self, class: &CallClass, free: Resources) -> Capacity {
        let whole = self.hello.whole;
        Capacity { whole, free, demand: if class.is_alone { whole } else { class.needs.share } }
    }

    /// Keeps a moving average, so one slow call ends batching until several quick ones have run.
    pub fn record_call_time(&mut self, took: Duration) {
        self.call_time = match self.call_time {
            Duration::MAX => took,
            call_time => call_time - call_time / 4 + took / 4,
        };
    }
}
