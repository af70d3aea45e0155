//! What the folder says of one unit at one moment.

use jiff::Timestamp;
use sendoff_backend::Settings;
use sendoff_store::{
    Attempt, Ending, FirstRankExit, Hold, Journal, Listing, Numbered, Outcome, Result, StopMarker,
    Submission, Unit, error,
};
use serde::{Deserialize, Serialize};

use crate::spec::read_with_options;

/// Settings that were changed while the unit waited in the queue.
#[derive(Serialize, Deserialize)]
pub(crate) struct OptionUpdate {
    /// The number of the submission that it changed.
    #[serde(rename = "ticket")]
    pub submission: u32,
    pub options: Settings,
}

impl Numbered for OptionUpdate {
    const NAME: &str = "update";
}

#[derive(Clone, Debug)]
pub struct UnitView {
    pub index: u64,
    pub unit: Unit,
    pub listing: Listing,
    /// The latest submission.
    pub submission: Submission,
    pub submission_number: u32,
}

impl UnitView {
    pub fn is_finished(&self) -> bool {
        self.listing.has::<Outcome>(self.submission.run)
    }

    /// The outcome of the latest run.
    pub fn outcome(&self) -> Result<Option<Outcome>> {
        self.is_finished().then(|| self.unit.read(self.submission.run)).transpose()
    }

    /// Why the latest run must not go on, if it must not.
    pub fn stop_marker(&self) -> Option<StopMarker> {
        self.listing.stop_marker(self.submission.run)
    }

    /// All records of one kind, oldest first.
    pub(crate) fn all<T: Numbered>(&self) -> Result<Vec<T>> {
        (1..=self.listing.last::<T>()).map(|number| self.unit.read(number)).collect()
    }

    /// How many attempts there have been, in all runs.
    pub fn attempts(&self) -> u32 {
        self.listing.last::<Attempt>()
    }

    pub fn last_attempt(&self) -> Result<Option<Attempt>> {
        (self.attempts() > 0).then(|| self.unit.read(self.attempts())).transpose()
    }

    /// The last attempt, if it belongs to the latest run.
    pub fn attempt_of_run(&self) -> Result<Option<Attempt>> {
        Ok(self.last_attempt()?.filter(|attempt| attempt.run == self.submission.run))
    }

    /// The last attempt, if it belongs to the latest submission.
    pub fn attempt(&self) -> Result<Option<Attempt>> {
        Ok(self.last_attempt()?.filter(|attempt| attempt.submission == self.submission_number))
    }

    /// The journal of rank 0, which speaks for the attempt and ends after all others.
    pub fn journal(&self, attempt: u32) -> Result<Journal> {
        self.journal_of_rank(attempt, 0)
    }

    pub(crate) fn journal_of_rank(&self, attempt: u32, rank: u32) -> Result<Journal> {
        let path = self.unit.journal(attempt, rank);
        if self.is_finished() { Journal::read_of_ended_run(&path) } else { Journal::read(&path) }
    }

    pub fn first_exit(&self, attempt: u32) -> Result<Option<FirstRankExit>> {
        self.listing.has::<FirstRankExit>(attempt).then(|| self.unit.read(attempt)).transpose()
    }

    /// How an attempt ended, as far as anyone recorded.
    pub fn ending(&self, attempt: u32) -> Result<Option<Ending>> {
        let journal = self.journal(attempt)?;
        Ok(match (journal.end(), self.first_exit(attempt)?) {
            (Some((_, ending, _)), _) => Some(ending.clone()),
            (None, Some(first_exit)) => Some(first_exit.ending),
            (None, None) => journal.last_cause().map(Ending::Interrupted),
        })
    }

    /// Whether the folder shows that no process of this attempt can still run.
    pub fn is_over(&self, attempt: u32) -> Result<bool> {
        Ok(attempt < self.attempts()
            || attempt <= self.submission.after_attempt && self.first_exit(attempt)?.is_some()
            || self.is_finished()
            || self.journal(attempt)?.end().is_some())
    }

    /// Whether the latest run may have a supervisor that will commit its outcome.
    pub fn is_underway(&self) -> Result<bool> {
        self.attempt_of_run()?.map_or(Ok(false), |attempt| Ok(!self.is_over(attempt.number)?))
    }

    /// The changes to the latest submission's settings, oldest first.
    pub(crate) fn updates(&self) -> Result<Vec<Settings>> {
        let mut updates = Vec::new();
        for number in 1..=self.listing.last::<OptionUpdate>() {
            let path = self.unit.path::<OptionUpdate>(number);
            let update: OptionUpdate =
                read_with_options(&path)?.ok_or_else(|| error::missing(&path))?;
            updates.extend((update.submission == self.submission_number).then_some(update.options));
        }
        Ok(updates)
    }

    /// The record of a hold or a release that is seen now.
    pub(crate) fn hold_record(&self, held: bool, reason: Option<String>) -> Hold {
        Hold {
            held,
            reason,
            submission: self.submission_number,
            after_attempt: self.attempts(),
            restarts: None,
            is_alone: false,
            was_unsent: false,
            time: Timestamp::now(),
        }
    }

    /// Writes the record, unless another process has recorded the change since this view was read.
    pub(crate) fn record_hold(&self, hold: &Hold) -> Result<()> {
        self.unit.claim(self.listing.last::<Hold>() + 1, hold).map(drop)
    }
}
