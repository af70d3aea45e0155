//! What a call needs, and what a worker has.

use std::{collections::BTreeSet, fmt, time::Duration};

use sendoff_backend::{Memory, Span};
use serde::{Deserialize, Serialize};

/// What a call needs of its worker. The default is one CPU.
///
/// ```
/// # use {sendoff_backend::Memory, sendoff_pool::Needs, std::time::Duration};
/// let needs = Needs::new().cpus(4).gpus(1).memory(Memory::gib(8)).label("a100");
/// let long = needs.duration(Duration::from_secs(600));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[must_use = "needs do nothing until a call is submitted with them"]
pub struct Needs {
    pub(crate) share: Resources,
    pub(crate) labels: BTreeSet<String>,
    pub(crate) duration: Duration,
}

impl Default for Needs {
    fn default() -> Self {
        let share = Resources { cpus: 1, ..Resources::default() };
        Self { share, labels: BTreeSet::new(), duration: Duration::ZERO }
    }
}

impl Needs {
    /// One CPU, on any worker.
    pub fn new() -> Self {
        Self::default()
    }

    /// The CPUs that the call keeps from other calls while it runs; at least 1.
    pub fn cpus(mut self, count: u32) -> Self {
        self.share.cpus = count;
        self
    }

    /// The GPUs that the call has to itself, and finds in `CUDA_VISIBLE_DEVICES`.
    pub fn gpus(mut self, count: u32) -> Self {
        self.share.gpus = count;
        self
    }

    /// The memory that the call keeps from other calls while it runs.
    pub fn memory(mut self, amount: Memory) -> Self {
        self.share.memory = amount.as_bytes();
        self
    }

    /// Adds a label that the worker's profile must have.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.labels.insert(label.into());
        self
    }

    /// How long the call takes. It starts only on a worker with more time left; it is not a limit.
    pub fn duration(mut self, duration: Duration) -> Self {
        self.duration = duration;
        self
    }

    /// Whether a worker with these resources and labels, and this much time left, could run the call.
    pub(crate) fn are_met_by(
        &self,
        share: Resources,
        labels: &BTreeSet<String>,
        left: Option<Duration>,
    ) -> bool {
        share.holds(self.share)
            && self.labels.is_subset(labels)
            && left.is_none_or(|left| self.duration.is_zero() || left > self.duration)
    }
}

impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let duration = Some(self.duration).filter(|duration| !duration.is_zero());
        f.write_str(&describe(self.share, &self.labels, duration))
    }
}

pub(crate) fn describe(
    share: Resources,
    labels: &BTreeSet<String>,
    time: Option<Duration>,
) -> String {
    let mut parts = vec![format!("cpus={}", share.cpus)];
    parts.extend((share.gpus > 0).then(|| format!("gpus={}", share.gpus)));
    parts.extend((share.memory > 0).then(|| format!("memory={}", Memory::bytes(share.memory))));
    parts.extend(labels.iter().map(|label| format!("label={label:?}")));
    let to_millis =
        |time: Duration| Duration::new(time.as_secs(), time.subsec_millis() * 1_000_000);
    parts.extend(time.map(|time| format!("time={}", Span(to_millis(time)))));
    parts.join(", ")
}

/// Amounts of a worker's resources. They compare by the scarcest first: GPUs, CPUs, then memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Resources {
    pub gpus: u32,
    pub cpus: u32,
    pub memory: u64,
}

impl Resources {
    pub fn holds(self, other: Self) -> bool {
        self.gpus >= other.gpus && self.cpus >= other.cpus && self.memory >= other.memory
    }

    /// Subtracts each amount, stopping at zero.
    pub fn less(self, other: Self) -> Self {
        Self {
            gpus: self.gpus.saturating_sub(other.gpus),
            cpus: self.cpus.saturating_sub(other.cpus),
            memory: self.memory.saturating_sub(other.memory),
        }
    }

    /// How many times `part` fits in.
    pub fn count_of(self, part: Self) -> usize {
        let by_count = [self.gpus.checked_div(part.gpus), self.cpus.checked_div(part.cpus)];
        let counts = by_count.into_iter().flatten().map(u64::from);
        counts.chain(self.memory.checked_div(part.memory)).min().unwrap_or(1) as usize
    }
}
