//! What the names in a unit's folder say, without a file being opened.

use super::{
    Attempt, Numbered, RESUMABLE, StopMarker, USAGE, WARNING, metrics_name, result_name,
    unblocked_name,
};

/// The names in a unit's folder at one moment.
#[derive(Clone, Debug)]
pub struct Listing(pub(super) Vec<String>);

impl Listing {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn numbers<T: Numbered>(&self) -> impl Iterator<Item = u32> {
        self.0.iter().filter_map(|name| {
            let number = name.strip_prefix(T::NAME)?.strip_prefix('.')?.strip_suffix(".json")?;
            number.parse().ok().filter(|number| *number < u32::MAX)
        })
    }

    /// The highest number of that kind, or 0.
    pub fn last<T: Numbered>(&self) -> u32 {
        self.numbers::<T>().max().unwrap_or(0)
    }

    pub fn has<T: Numbered>(&self, number: u32) -> bool {
        self.numbers::<T>().any(|found| found == number)
    }

    pub fn stop_marker(&self, run: u32) -> Option<StopMarker> {
        let by_precedence = [StopMarker::PendingTooLong, StopMarker::Cancelled];
        by_precedence.into_iter().find(|marker| self.0.contains(&marker.name(run)))
    }

    /// Whether the item was cancelled by itself, and not with its array.
    pub fn was_cancelled_alone(&self, run: u32) -> bool {
        self.0.contains(&format!("alone.{run}"))
    }

    /// Whether a rank has stopped, and will post its [`FirstRankExit`](super::FirstRankExit) once it knows why.
    pub fn is_exiting(&self, attempt: u32) -> bool {
        self.0.contains(&format!("halting.{attempt}"))
    }

    pub fn has_warning(&self) -> bool {
        self.0.iter().any(|name| name == WARNING)
    }

    pub fn has_usage(&self) -> bool {
        self.0.iter().any(|name| name == USAGE)
    }

    pub fn has_metrics(&self, generation: u32) -> bool {
        self.0.contains(&metrics_name(generation))
    }

    pub fn is_unblocked(&self, submission: u32) -> bool {
        self.0.contains(&unblocked_name(submission))
    }

    pub fn is_resumable(&self) -> bool {
        self.0.iter().any(|name| name == RESUMABLE)
    }

    /// Whether every rank of the attempt has committed a result.
    pub fn has_results(&self, attempt: &Attempt) -> bool {
        (0..attempt.world_size).all(|rank| self.0.contains(&result_name(attempt.number, rank)))
    }
}
