//! What the folder says of one unit at one moment, and committing its outcome.

use jiff::Timestamp;
use sendoff_backend::Settings;
use sendoff_store::{
    Failure, Result, files,
    journal::{Ending, Journal},
    unit::{Attempt, Ban, Halt, Hold, Listing, Numbered, Outcome, Ticket, Unit},
};
use serde::{Deserialize, Serialize};

use super::{StoredJob, batch::FIRST_BATCH};

/// Settings that were changed while the unit waited under a ticket.
#[derive(Serialize, Deserialize)]
pub(super) struct Update {
    pub ticket: u32,
    pub options: Settings,
}

impl Numbered for Update {
    const NAME: &str = "update";
}

#[derive(Clone, Debug)]
pub struct View {
    pub index: u64,
    pub unit: Unit,
    pub listing: Listing,
    /// The latest ticket, and its number.
    pub ticket: Ticket,
    pub ticket_number: u32,
}

impl StoredJob {
    pub fn look(&self, index: u64) -> Result<View> {
        let unit = self.unit(index);
        let listing = unit.list()?;
        if listing.is_empty() && !self.folder.has_job(self.spec.id)? {
            return Err(super::missing(&self.folder, self.spec.id));
        }
        let ticket_number = listing.last::<Ticket>();
        let ticket = match ticket_number {
            0 => self.first_ticket(index)?,
            number => unit.read(number)?,
        };
        Ok(View { index, unit, listing, ticket, ticket_number })
    }

    pub fn first_ticket(&self, index: u64) -> Result<Ticket> {
        let (batch, position, time) = match self.is_packed() {
            true => {
                let pass = self.packed().pass_of_worker(index)?;
                (pass.batch.clone(), index - pass.workers.start, pass.time)
            }
            false => (FIRST_BATCH.to_owned(), index, self.spec.submitted),
        };
        Ok(Ticket { run: 1, life: 1, batch, position, time, after_attempt: 0 })
    }

    /// The settings in force: those of the unit's batch, and any updates since.
    pub fn settings(&self, view: &View) -> Result<Settings> {
        let mut settings = self.batch(&view.ticket.batch)?.options.clone();
        for number in 1..=view.listing.last::<Update>() {
            let update: Update = view.unit.read(number)?;
            if update.ticket == view.ticket_number {
                settings.overlay(update.options);
            }
        }
        Ok(settings)
    }

    pub(crate) fn environment_path(&self, index: u64) -> Result<std::path::PathBuf> {
        Ok(self.dir.join(&self.batch(&self.look(index)?.ticket.batch)?.environment))
    }

    /// Whether the unit was last known to be held.
    pub fn was_held(&self, view: &View) -> Result<bool> {
        let attempt = view.attempt()?;
        let is_current = |hold: &Hold| {
            hold.ticket == view.ticket_number && hold.after_attempt == view.attempts()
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
            (None, None) => Ok(self.batch(&view.ticket.batch)?.options.is_held()),
        }
    }

    /// Ends the run, unless it has ended. Results, if every rank has one, outrank `failure`.
    pub(crate) fn commit(&self, view: &View, failure: Option<Failure>) -> Result<()> {
        let last = view.last_attempt()?.filter(|attempt| attempt.run == view.ticket.run);
        let failure =
            failure.filter(|_| !last.as_ref().is_some_and(|last| view.listing.has_results(last)));
        let halt = last.as_ref().map(|last| view.halt(last.number)).transpose()?.flatten();
        let (rank, node) = match halt {
            Some(halt) => (halt.rank, Some(halt.node)),
            None => (0, last.as_ref().and_then(|last| last.hosts.first().cloned())),
        };
        let attempt = last.map(|last| last.number);
        view.unit.claim(
            view.ticket.run,
            &Outcome { attempt, failure, rank, node, time: Timestamp::now() },
        )?;
        if attempt.is_some() {
            files::sync_dir(view.unit.dir());
        }
        if self.is_packed() { self.close_if_over(view.index) } else { Ok(()) }
    }
}

impl View {
    pub fn is_finished(&self) -> bool {
        self.listing.has::<Outcome>(self.ticket.run)
    }

    /// The outcome of the latest run.
    pub fn outcome(&self) -> Result<Option<Outcome>> {
        self.is_finished().then(|| self.unit.read(self.ticket.run)).transpose()
    }

    pub fn ban(&self) -> Option<Ban> {
        self.listing.ban(self.ticket.run)
    }

    /// How many attempts there have been, in all runs.
    pub fn attempts(&self) -> u32 {
        self.listing.last::<Attempt>()
    }

    pub fn last_attempt(&self) -> Result<Option<Attempt>> {
        (self.attempts() > 0).then(|| self.unit.read(self.attempts())).transpose()
    }

    /// The last attempt under the latest ticket.
    pub fn attempt(&self) -> Result<Option<Attempt>> {
        Ok(self.last_attempt()?.filter(|attempt| attempt.ticket == self.ticket_number))
    }

    /// The journal of rank 0, which speaks for the attempt and ends after all others.
    pub fn journal(&self, attempt: u32) -> Result<Journal> {
        Journal::read(&self.unit.journal(attempt, 0))
    }

    pub fn halt(&self, attempt: u32) -> Result<Option<Halt>> {
        self.listing.has::<Halt>(attempt).then(|| self.unit.read(attempt)).transpose()
    }

    /// How an attempt ended, as far as anyone recorded.
    pub fn ending(&self, attempt: u32) -> Result<Option<Ending>> {
        let journal = self.journal(attempt)?;
        Ok(match (journal.end(), self.halt(attempt)?) {
            (Some((_, ending, _)), _) => Some(ending.clone()),
            (None, Some(halt)) => Some(halt.ending),
            (None, None) => journal.last_cause().map(Ending::Interrupted),
        })
    }

    /// Whether the folder shows that no process of this attempt can still run.
    pub fn is_over(&self, attempt: u32) -> Result<bool> {
        Ok(attempt < self.attempts()
            || attempt <= self.ticket.after_attempt && self.halt(attempt)?.is_some()
            || self.is_finished()
            || self.journal(attempt)?.end().is_some())
    }

    /// Whether the latest run may have processes that will commit its outcome.
    pub fn is_underway(&self) -> Result<bool> {
        match self.last_attempt()? {
            Some(attempt) if attempt.run == self.ticket.run => Ok(!self.is_over(attempt.number)?),
            _ => Ok(false),
        }
    }
}
