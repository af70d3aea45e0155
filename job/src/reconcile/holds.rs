//! Holds, releases and requeues between a unit's attempts, which no supervisor is there to record.

use sendoff_backend::{Phase, Report, Status};
use sendoff_store::{Result, unit::Hold};

use crate::{StoredJob, UnitView, state::status_in};

/// How many of the scheduler's requeues the records of the latest submission account for.
fn restarts_explained(view: &UnitView) -> Result<u32> {
    let by_attempt = view.attempt()?.map_or(0, |attempt| attempt.restarts.saturating_add(1));
    for number in (1..=view.listing.last::<Hold>()).rev() {
        match view.unit.read::<Hold>(number)? {
            hold if hold.submission != view.submission_number => break,
            Hold { restarts: Some(restarts), .. } => return Ok(restarts.max(by_attempt)),
            _ => {}
        }
    }
    Ok(by_attempt)
}

impl StoredJob {
    /// The record to write, if the scheduler has held, released or requeued the waiting unit.
    pub(super) fn hold_change(&self, view: &UnitView, report: &Report) -> Result<Option<Hold>> {
        let Some(Status { phase, restarts, reason, state, .. }) = status_in(report).cloned() else {
            return Ok(None);
        };
        let attempt = view.attempt()?;
        let is_waiting = match phase {
            Phase::Held | Phase::Pending => true,
            // A job that is starting has been released.
            Phase::Active => attempt.is_none() && restarts.unwrap_or(0) == 0,
            _ => false,
        };
        let predates_attempt =
            attempt.is_some_and(|attempt| restarts.is_none_or(|n| n <= attempt.restarts));
        if !is_waiting || predates_attempt || view.is_finished() {
            return Ok(None);
        }
        let held = phase == Phase::Held;
        let is_requeued = restarts > Some(0) && restarts > Some(restarts_explained(view)?);
        let reason = reason.or(held.then_some(state));
        Ok((is_requeued || self.was_held(view)? != held)
            .then(|| Hold { restarts, ..view.hold_record(held, reason) }))
    }
}
