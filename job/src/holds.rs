//! What happens to a unit between its attempts, which only its scheduler and its user see.

use jiff::Timestamp;
use sendoff_backend::{Phase, Status};
use sendoff_store::{Result, unit::Hold};

use super::{Observation, UnitView};

impl UnitView {
    /// The record of a change that is seen now.
    pub(super) fn hold_record(&self, held: bool, reason: Option<String>) -> Hold {
        Hold {
            held,
            reason,
            submission: self.submission_number,
            after_attempt: self.attempts(),
            restarts: None,
            is_alone: false,
            time: Timestamp::now(),
        }
    }

    /// Writes the record, unless another process has recorded the change since this view.
    pub(super) fn record_hold(&self, hold: &Hold) -> Result<()> {
        self.unit.claim(self.listing.last::<Hold>() + 1, hold).map(drop)
    }

    /// How many of the scheduler's requeues the records under this submission explain.
    fn restarts_explained(&self) -> Result<u32> {
        let by_attempt = self.attempt()?.map_or(0, |attempt| attempt.restarts.saturating_add(1));
        for number in (1..=self.listing.last::<Hold>()).rev() {
            match self.unit.read::<Hold>(number)? {
                hold if hold.submission != self.submission_number => break,
                Hold { restarts: Some(restarts), .. } => return Ok(restarts.max(by_attempt)),
                _ => {}
            }
        }
        Ok(by_attempt)
    }
}

impl Observation<'_> {
    /// The record to write, if the scheduler has held, released or requeued the waiting unit.
    pub(super) fn hold_change(&self) -> Result<Option<Hold>> {
        let Some(&Status { phase, restarts, ref reason, ref state }) = self.status() else {
            return Ok(None);
        };
        let (view, attempt) = (&self.view, self.view.attempt()?);
        let is_waiting = match phase {
            Phase::Held | Phase::Pending => true,
            // It is starting, so it has been released.
            Phase::Active => attempt.is_none() && restarts.unwrap_or(0) == 0,
            _ => false,
        };
        let is_stale =
            attempt.is_some_and(|attempt| restarts.is_none_or(|n| n <= attempt.restarts));
        if !is_waiting || is_stale || view.is_finished() {
            return Ok(None);
        }
        let held = phase == Phase::Held;
        let is_requeued = restarts > Some(0) && restarts > Some(view.restarts_explained()?);
        let reason = reason.clone().or_else(|| held.then(|| state.clone()));
        Ok((is_requeued || self.job.was_held(view)? != held)
            .then(|| Hold { restarts, ..view.hold_record(held, reason) }))
    }
}
