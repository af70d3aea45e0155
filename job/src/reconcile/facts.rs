//! Reading from the folder what a decision about a unit needs. Nothing is written here.

use std::time::SystemTime;

use sendoff_backend::{End, Phase, Queued, Report};
use sendoff_store::{
    Result,
    process::host,
    tail,
    unit::{FirstSeen, Submission},
};

use super::decide::{EndedJob, LastAttempt, PendingLimit, UnitFacts};
use crate::{StoredJob, UnitView, state::status_in};

/// How often in a row a job is submitted again because its scheduler failed to start it.
const MAX_RELAUNCHES: u32 = 5;

impl StoredJob {
    pub(super) fn facts(
        &self,
        view: &UnitView,
        queued: Option<&Queued>,
        report: &Report,
    ) -> Result<UnitFacts> {
        let (stop, status) = (view.stop_marker(), status_in(report));
        let Some(queued) = queued else {
            return Ok(UnitFacts::Unsent {
                stop,
                is_underway: stop.is_some() && view.is_underway()?,
            });
        };
        let has_hold_changed = || self.hold_change(view, report).map(|hold| hold.is_some());
        Ok(match status.map(|status| status.phase) {
            Some(Phase::Ended(end)) => UnitFacts::Ended(EndedJob {
                reason: status.and_then(|status| status.reason.clone()),
                ..self.ended_job(view, queued, Some(end))?
            }),
            None if *report == Report::Gone => {
                UnitFacts::Ended(self.ended_job(view, queued, None)?)
            }
            Some(Phase::Pending | Phase::Held) => UnitFacts::Waiting {
                stop,
                deadline: self.pending_limit(view)?,
                has_hold_changed: has_hold_changed()?,
            },
            _ => UnitFacts::Alive { has_hold_changed: has_hold_changed()? },
        })
    }

    fn pending_limit(&self, view: &UnitView) -> Result<Option<PendingLimit>> {
        let Some(limit) = self.settings(view)?.max_pending else { return Ok(None) };
        // Another host's clock cannot be compared with this one's.
        let waited = match self.batch(&view.submission.batch)?.submitter.host == host() {
            true => Some(SystemTime::from(view.submission.time).elapsed().unwrap_or_default()),
            false => view.unit.since_first_seen(FirstSeen::Pending, view.submission_number)?,
        };
        Ok(view.attempt_of_run()?.is_none().then_some(PendingLimit { limit: limit.0, waited }))
    }

    fn ended_job(&self, view: &UnitView, queued: &Queued, end: Option<End>) -> Result<EndedJob> {
        let attempt = match view.attempt()? {
            // Results decide alone, so damage to any other file must not stand in their way.
            Some(attempt) if view.listing.has_results(&attempt) => {
                let attempt = Some(LastAttempt { has_results: true, ..Default::default() });
                return Ok(EndedJob { attempt, ..Default::default() });
            }
            Some(attempt) => Some(LastAttempt {
                recorded: view.ending(attempt.number)?,
                has_results: false,
                was_requeued: view.journal(attempt.number)?.requeue().is_some(),
            }),
            None => None,
        };
        let log_path = self.scheduler_log(&queued.id.id);
        let log = tail::last_lines(&log_path, 0..u64::MAX);
        let is_launch_failure = log.as_ref().is_some_and(|log| self.backend.is_launch_failure(log));
        Ok(EndedJob {
            end,
            reason: None,
            stop: view.stop_marker(),
            attempt,
            may_lag: self.storage.files().late.are_possible(),
            ended_for: view.unit.since_first_seen(FirstSeen::Ended, view.submission_number)?,
            log_path,
            log,
            may_launch_again: is_launch_failure && has_relaunches_left(view)?,
        })
    }
}

/// False if the last few submissions of this run have all ended without an attempt.
fn has_relaunches_left(view: &UnitView) -> Result<bool> {
    let earlier: Submission = match view.submission_number.saturating_sub(MAX_RELAUNCHES - 1) {
        0 => return Ok(true),
        number => view.unit.read(number)?,
    };
    Ok(earlier.run != view.submission.run || earlier.after_attempt != view.attempts())
}
