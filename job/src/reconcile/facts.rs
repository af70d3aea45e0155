//! Reading from the folder what a decision about a unit needs. Nothing is written here.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use sendoff_backend::{End, Phase, Queued, Report, Status};
use sendoff_store::{Entry, FirstSeen, Hold, Result, Submission, files, process::host, tail};

use super::decide::{EndedJob, LastAttempt, PendingLimit, UnitFacts};
use crate::{StoredJob, UnitView, state::status_in};

/// How often in a row a job is submitted again because it could not begin an attempt.
const MAX_RELAUNCHES: u32 = 5;
/// How long a control of a unit that was being submitted may take to reach the scheduler.
const CONTROL_LAG: Duration = Duration::from_secs(30);

impl StoredJob {
    pub(super) fn facts(
        &self,
        view: &UnitView,
        queued: Option<&Queued>,
        report: &Report,
    ) -> Result<UnitFacts> {
        let (stop, status) = (view.stop_marker(), status_in(report));
        let Some(queued) = queued else {
            let is_underway = stop.is_some() && view.is_underway()?;
            return Ok(UnitFacts::Unsent { stop, is_underway });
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

    /// The record to write, if the scheduler has held, released or requeued the waiting unit.
    /// No supervisor is there to record that.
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
        Ok((is_requeued || self.was_held(view)? != held && !is_control_on_its_way(view)?)
            .then(|| Hold { restarts, ..view.hold_record(held, reason) }))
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
                is_stranded: view.journal(attempt.number)?.has(&Entry::Stranded),
            }),
            None => None,
        };
        let log_path = self.scheduler_log(&queued.id.id);
        let log = tail::last_lines(&log_path, 0..u64::MAX);
        let is_launch_failure = log.as_ref().is_some_and(|log| self.backend.is_launch_failure(log));
        let is_out_of_memory = matches!(end, Some(End::Exited(_)) | None)
            && log.as_ref().is_some_and(|log| self.backend.is_out_of_memory(log));
        let kept = view.unit.scheduler_end(view.submission_number, view.attempts());
        Ok(EndedJob {
            seen_end: if end.is_none() { files::read_json(&kept)? } else { None },
            end: if is_out_of_memory { Some(End::OutOfMemory) } else { end },
            reason: None,
            stop: view.stop_marker(),
            attempt,
            may_lag: self.storage.files().late.are_possible(),
            ended_for: view.unit.since_first_seen(FirstSeen::Ended, view.submission_number)?,
            log_path,
            log,
            is_launch_failure,
            may_launch_again: has_relaunches_left(view)?,
        })
    }
}

/// Whether the scheduler may not yet have heard of the last hold or release.
fn is_control_on_its_way(view: &UnitView) -> Result<bool> {
    let number = view.listing.last::<Hold>();
    let last = (number > 0).then(|| view.unit.read::<Hold>(number)).transpose()?;
    let age = |hold: &Hold| hold.time.duration_until(Timestamp::now()).unsigned_abs();
    Ok(last.is_some_and(|last| last.was_unsent && age(&last) < CONTROL_LAG))
}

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

/// False if the last few submissions of this run have all ended without an attempt.
fn has_relaunches_left(view: &UnitView) -> Result<bool> {
    let earlier: Submission = match view.submission_number.saturating_sub(MAX_RELAUNCHES - 1) {
        0 => return Ok(true),
        number => view.unit.read(number)?,
    };
    Ok(earlier.run != view.submission.run || earlier.after_attempt != view.attempts())
}
