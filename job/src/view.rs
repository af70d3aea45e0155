//! What the folder says of one unit at one moment, and committing its outcome.

use jiff::Timestamp;
use sendoff_backend::Settings;
use sendoff_store::{
    Failure, Result, files,
    journal::{Ending, Journal},
    unit::{
        Attempt, FirstRankExit, Hold, Listing, Numbered, Outcome, StopMarker, Submission, Unit,
    },
};
use serde::{Deserialize, Serialize};

use super::{StoredJob, batch::FIRST_BATCH};

/// Settings that were changed while the unit waited under a submission.
#[derive(Serialize, Deserialize)]
pub(super) struct Update {
    #[serde(rename = "ticket")]
    pub submission: u32,
    pub options: Settings,
}

impl Numbered for Update {
    const NAME: &str = "update";
}

#[derive(Clone, Debug)]
pub struct UnitView {
    pub index: u64,
    pub unit: Unit,
    pub listing: Listing,
    /// The latest submission, and its number.
    pub submission: Submission,
    pub submission_number: u32,
}

impl StoredJob {
    pub fn read_unit(&self, index: u64) -> Result<UnitView> {
        let unit = self.unit(index);
        let listing = unit.list()?;
        if listing.is_empty() && !self.folder.has_job(self.spec.id)? {
            return Err(super::missing(&self.folder, self.spec.id));
        }
        let submission_number = listing.last::<Submission>();
        let submission = match submission_number {
            0 => self.first_submission(index)?,
            number => unit.read(number)?,
        };
        Ok(UnitView { index, unit, listing, submission, submission_number })
    }

    pub fn first_submission(&self, index: u64) -> Result<Submission> {
        let (batch, position, time) = match self.is_packed() {
            true => {
                let pass = self.packed().run_of_worker(index)?;
                (pass.batch.clone(), index - pass.workers.start, pass.time)
            }
            false => (FIRST_BATCH.to_owned(), index, self.spec.submitted),
        };
        Ok(Submission { run: 1, generation: 1, batch, position, time, after_attempt: 0 })
    }

    /// The settings in force: those of the unit's batch, and any updates since.
    pub fn settings(&self, view: &UnitView) -> Result<Settings> {
        let mut settings = self.batch(&view.submission.batch)?.options.clone();
        for number in 1..=view.listing.last::<Update>() {
            let update: Update = view.unit.read(number)?;
            if update.submission == view.submission_number {
                settings.overlay(update.options);
            }
        }
        Ok(settings)
    }

    pub fn environment_path(&self, index: u64) -> Result<std::path::PathBuf> {
        Ok(self.dir.join(&self.batch(&self.read_unit(index)?.submission.batch)?.environment))
    }

    /// Whether the unit was last known to be held.
    pub fn was_held(&self, view: &UnitView) -> Result<bool> {
        let attempt = view.attempt()?;
        let is_current = |hold: &Hold| {
            hold.submission == view.submission_number && hold.after_attempt == view.attempts()
        };
        // A hold from an earlier wait may have been recorded late.
        let record = (1..=view.listing.last::<Hold>())
            .rev()
            .map(|number| view.unit.read::<Hold>(number))
            .find(|read| read.as_ref().map_or(true, is_current));
        match (record.transpose()?, attempt) {
            (Some(hold), _) => Ok(hold.held),
            (None, Some(attempt)) => {
                Ok(view.journal(attempt.number)?.requeue().is_some_and(|(_, held)| held))
            }
            (None, None) => Ok(self.batch(&view.submission.batch)?.options.is_held()),
        }
    }

    /// Ends the run, unless it has ended. Results, if every rank has one, outrank `failure`.
    pub fn commit(&self, view: &UnitView, failure: Option<Failure>) -> Result<()> {
        let last = view.last_attempt()?.filter(|attempt| attempt.run == view.submission.run);
        let failure =
            failure.filter(|_| !last.as_ref().is_some_and(|last| view.listing.has_results(last)));
        let first_exit =
            last.as_ref().map(|last| view.first_exit(last.number)).transpose()?.flatten();
        let (rank, node) = match first_exit {
            Some(first_exit) => (first_exit.rank, Some(first_exit.node)),
            None => (0, last.as_ref().and_then(|last| last.hosts.first().cloned())),
        };
        let attempt = last.map(|last| last.number);
        view.unit.claim(
            view.submission.run,
            &Outcome { attempt, failure, rank, node, time: Timestamp::now() },
        )?;
        if attempt.is_some() {
            files::sync_dir(view.unit.dir());
        }
        if self.is_packed() { self.close_if_over(view.index) } else { Ok(()) }
    }
}

impl UnitView {
    pub fn is_finished(&self) -> bool {
        self.listing.has::<Outcome>(self.submission.run)
    }

    /// The outcome of the latest run.
    pub fn outcome(&self) -> Result<Option<Outcome>> {
        self.is_finished().then(|| self.unit.read(self.submission.run)).transpose()
    }

    pub fn stop_marker(&self) -> Option<StopMarker> {
        self.listing.stop_marker(self.submission.run)
    }

    /// How many attempts there have been, in all runs.
    pub fn attempts(&self) -> u32 {
        self.listing.last::<Attempt>()
    }

    pub fn last_attempt(&self) -> Result<Option<Attempt>> {
        (self.attempts() > 0).then(|| self.unit.read(self.attempts())).transpose()
    }

    /// The last attempt under the latest submission.
    pub fn attempt(&self) -> Result<Option<Attempt>> {
        Ok(self.last_attempt()?.filter(|attempt| attempt.submission == self.submission_number))
    }

    /// The journal of rank 0, which speaks for the attempt and ends after all others.
    pub fn journal(&self, attempt: u32) -> Result<Journal> {
        Journal::read(&self.unit.journal(attempt, 0))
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

    /// Whether the latest run may have processes that will commit its outcome.
    pub fn is_underway(&self) -> Result<bool> {
        match self.last_attempt()? {
            Some(attempt) if attempt.run == self.submission.run => {
                Ok(!self.is_over(attempt.number)?)
            }
            _ => Ok(false),
        }
    }
}
