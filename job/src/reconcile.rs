//! Acting on what the scheduler says of units that have no outcome, so that every wait ends.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use sendoff_backend::{End, Phase, Queued, Report, Status};
use sendoff_store::{
    Cause, ErrorKind, Failure, Result, files,
    folder::VISIBILITY_GRACE,
    journal::Ending,
    process::host,
    tail,
    unit::{Attempt, FirstRankExit, Hold, StopMarker, Submission},
};

use super::{NextStep, StoredJob, UnitView};

/// How often in a row a job is submitted again because its scheduler failed to start it.
const MAX_RELAUNCHES: u32 = 5;

/// A unit, and what its scheduler said.
pub struct Observation<'a> {
    pub job: &'a StoredJob,
    pub view: UnitView,
    pub queued: Option<Queued>,
    pub report: Report,
}

impl Observation<'_> {
    pub fn status(&self) -> Option<&Status> {
        match &self.report {
            Report::Known(status) => Some(status),
            _ => None,
        }
    }
}

/// Looks at units that share a back end, asks it about the unfinished ones, and acts on the answer.
///
/// If the scheduler does not answer, the folder's last word stands.
pub fn observe<'a>(
    units: impl IntoIterator<Item = (&'a StoredJob, u64)>,
    fresh: bool,
) -> Result<Vec<Observation<'a>>> {
    let mut seen = locate(units)?;
    ask(seen.iter_mut(), fresh);
    apply(&mut seen)?;
    Ok(seen)
}

/// Looks at units, and finds the scheduler jobs of the unfinished ones.
pub fn locate<'a>(
    units: impl IntoIterator<Item = (&'a StoredJob, u64)>,
) -> Result<Vec<Observation<'a>>> {
    let mut seen = Vec::new();
    for (job, index) in units {
        let view = job.read_unit(index)?;
        let queued = if view.is_finished() {
            None
        } else {
            job.scheduler_job(&view)?.map(|place| place.queued)
        };
        seen.push(Observation { job, view, queued, report: Report::Unseen });
    }
    Ok(seen)
}

fn ask<'a, 'b: 'a>(seen: impl Iterator<Item = &'a mut Observation<'b>>, fresh: bool) {
    let mut placed: Vec<_> = seen.filter(|seen| seen.queued.is_some()).collect();
    let Some(first) = placed.first() else { return };
    let jobs: Vec<Queued> = placed.iter().filter_map(|seen| seen.queued.clone()).collect();
    let reports = first.job.backend.query(&jobs, fresh).unwrap_or_else(|error| {
        sendoff_store::warn!("keeping the last known states: {error}");
        vec![Report::Unseen; jobs.len()]
    });
    placed.iter_mut().zip(reports).for_each(|(seen, report)| seen.report = report);
}

/// Acts on reports, and leaves each view as the folder then is.
pub fn apply(seen: &mut [Observation]) -> Result<()> {
    let (mut adopted, mut changing) = (HashSet::new(), Vec::new());
    for seen in seen.iter_mut().filter(|seen| !seen.view.is_finished()) {
        let (job, view) = (seen.job, &seen.view);
        match (&seen.queued, seen.status().map(|status| status.phase)) {
            (None, _) if view.stop_marker().is_some() && !view.is_underway()? => {
                job.commit(view, view.stop_marker().map(Into::into))?
            }
            (None, _) if !adopted.insert((job.spec.id, view.submission.batch.clone())) => continue,
            (None, _) => forgive_silence(job.adopt(&*job.batch(&view.submission.batch)?))?,
            (Some(queued), Some(Phase::Ended(end))) => {
                let reason = seen.status().and_then(|status| status.reason.as_deref());
                forgive_silence(job.bury(view.index, queued, Some(end), reason))?
            }
            (Some(queued), None) if seen.report == Report::Gone => {
                forgive_silence(job.bury(view.index, queued, None, None))?
            }
            (_, Some(Phase::Pending | Phase::Held)) => match job.reason_to_dequeue(view)? {
                Some(marker) => forgive_silence(job.dequeue(view, marker))?,
                None if seen.hold_change()?.is_some() => {
                    changing.push(seen);
                    continue;
                }
                None => continue,
            },
            (_, Some(Phase::Active)) if seen.hold_change()?.is_some() => {
                changing.push(seen);
                continue;
            }
            _ => continue,
        }
        let after = job.read_unit(view.index)?;
        if after.submission_number != view.submission_number {
            (seen.queued, seen.report) = (None, Report::Unseen);
        }
        seen.view = after;
    }

    // A listing older than the folder's record would undo a release, so only a new one is recorded.
    ask(changing.iter_mut().map(|seen| &mut **seen), true);
    for seen in changing {
        // A whole attempt may have run since the last look, and it explains a requeue.
        let now = seen.job.read_unit(seen.view.index)?;
        let before = std::mem::replace(&mut seen.view, now);
        if before.submission_number != seen.view.submission_number {
            (seen.queued, seen.report) = (None, Report::Unseen);
        }
        let is_overtaken = before.listing.last::<Hold>() != seen.view.listing.last::<Hold>();
        if !is_overtaken && let Some(hold) = seen.hold_change()? {
            seen.view.record_hold(&hold)?;
            seen.view = seen.job.read_unit(seen.view.index)?;
        }
    }
    Ok(())
}

/// A scheduler that does not answer is asked again next time.
fn forgive_silence(result: Result<()>) -> Result<()> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Refused) => {
            sendoff_store::warn!("{error}");
            Ok(())
        }
        other => other,
    }
}

/// What became of an attempt whose scheduler job has ended without committing an outcome.
///
/// `recorded` is what its supervisor knew. `end` is `None` if the scheduler has forgotten the job.
fn diagnose(recorded: Option<Ending>, end: Option<End>) -> Result<Ending, Failure> {
    let lost = |message: &str| Failure::Lost { message: message.into() };
    Ok(match (recorded, end) {
        (Some(Ending::Completed), _) => {
            return Err(lost("its result was written, and is no longer there"));
        }
        (_, Some(End::Cancelled)) | (Some(Ending::Interrupted(Cause::Cancelled)), _) => {
            return Err(Failure::Cancelled);
        }
        // A job that the scheduler has forgotten may have been cancelled, so it is not queued again.
        (Some(Ending::Failed(failure)), None) => return Err(failure),
        (_, None) => {
            return Err(lost(
                "the scheduler no longer knows it, and it left no result; it was cancelled while it waited, \
                 or killed; restart it to go on from its last checkpoint",
            ));
        }
        (Some(Ending::Failed(failure)), _) => Ending::Failed(failure),
        (_, Some(End::Preempted)) => Ending::Interrupted(Cause::Preempted),
        (_, Some(End::NodeFailure)) => Ending::Interrupted(Cause::NodeFailure),
        (_, Some(End::Requeued { .. })) => Ending::Interrupted(Cause::Requeued),
        (_, Some(End::TimedOut)) => Ending::Interrupted(Cause::TimeLimit),
        (_, Some(End::OutOfMemory)) => Ending::Failed(Failure::OutOfMemory),
        // When one rank's supervisor is killed, a SIGTERM is all that the others learn of it.
        (None | Some(Ending::Interrupted(Cause::Signal)), Some(End::Exited(code @ 129..=192))) => {
            Ending::Failed(Failure::Signal { signal: code - 128 })
        }
        (Some(interrupted), _) => interrupted,
        (None, Some(_)) => Ending::Failed(lost("its supervisor ended without recording why")),
    })
}

impl StoredJob {
    fn reason_to_dequeue(&self, view: &UnitView) -> Result<Option<StopMarker>> {
        let Some(limit) = self.settings(view)?.max_pending.filter(|_| view.stop_marker().is_none())
        else {
            return Ok(view.stop_marker());
        };
        if view.last_attempt()?.is_some_and(|attempt| attempt.run == view.submission.run) {
            return Ok(None);
        }
        let waited = match self.batch(&view.submission.batch)?.submitter.host == host() {
            true => SystemTime::from(view.submission.time).elapsed().unwrap_or_default(),
            false => since_first_seen(view, "pending")?,
        };
        Ok((waited >= limit.0).then_some(StopMarker::PendingTooLong))
    }

    fn dequeue(&self, view: &UnitView, marker: StopMarker) -> Result<()> {
        self.cancel_units([view.index], marker)
    }

    /// Gives a unit whose scheduler job has ended an outcome, or a successor.
    fn bury(
        &self,
        index: u64,
        queued: &Queued,
        end: Option<End>,
        reason: Option<&str>,
    ) -> Result<()> {
        let view = self.read_unit(index)?;
        if view.is_finished()
            || self.scheduler_job(&view)?.is_none_or(|place| place.queued != *queued)
        {
            return Ok(());
        }
        let attempt = view.attempt()?;
        let has_results = attempt.as_ref().is_some_and(|attempt| view.listing.has_results(attempt));
        if has_results {
            return self.commit(&view, None);
        }
        let may_be_hidden = attempt.is_some() || end != Some(End::Cancelled);
        if may_be_hidden
            && self.folder.may_lag()
            && since_first_seen(&view, "ended")? < VISIBILITY_GRACE
        {
            return Ok(());
        }
        let end = match end {
            Some(End::Exited(_)) if self.deserves_another_launch(&view, queued)? => {
                Some(End::NodeFailure)
            }
            end => end,
        };
        let next = match (view.stop_marker(), attempt) {
            (Some(marker), _) => NextStep::Finish(Some(marker.into())),
            (None, Some(attempt)) => self.after_attempt(&view, &attempt, queued, end)?,
            (None, None) if end == Some(End::NeverStarted) && reason.is_some() => {
                let message =
                    format!("the scheduler gave up on starting it: {}", reason.unwrap_or_default());
                NextStep::Finish(Some(Failure::Launch { message }))
            }
            (None, None) => self.after_no_attempt(queued, end),
        };
        match next {
            NextStep::Again => {
                let hold =
                    end == Some(End::Requeued { hold: true }) || self.is_to_be_held(&view)?;
                self.resubmit(&view, Vec::new(), hold)
            }
            NextStep::Finish(failure) => {
                self.commit(&self.read_unit(index)?.same_run_as(view), failure)
            }
        }
    }

    /// Whether a node or the controller was out of reach just when the job's ranks were to start.
    fn deserves_another_launch(&self, view: &UnitView, queued: &Queued) -> Result<bool> {
        let said = tail::last_lines(&self.scheduler_log(&queued.id.id), 0..u64::MAX);
        if !said.is_some_and(|said| self.backend.is_launch_failure(&said)) {
            return Ok(false);
        }
        let earlier = view.submission_number.saturating_sub(MAX_RELAUNCHES - 1);
        if earlier == 0 {
            return Ok(true);
        }
        let submission: Submission = view.unit.read(earlier)?;
        Ok(submission.run != view.submission.run || submission.after_attempt != view.attempts())
    }

    fn after_attempt(
        &self,
        view: &UnitView,
        attempt: &Attempt,
        queued: &Queued,
        end: Option<End>,
    ) -> Result<NextStep> {
        let was_requeued = view.journal(attempt.number)?.requeue().is_some();
        if was_requeued
            && matches!(end, Some(End::Exited(_) | End::NeverStarted | End::OutOfMemory))
        {
            return Ok(self.after_no_attempt(queued, end));
        }
        let ending = match diagnose(view.ending(attempt.number)?, end) {
            Ok(ending) => ending,
            Err(failure) => return Ok(NextStep::Finish(Some(failure))),
        };
        let node = attempt.hosts.first().cloned().unwrap_or_default();
        view.unit
            .claim(attempt.number, &FirstRankExit { rank: 0, node, ending: ending.clone() })?;
        self.next_step(view, attempt.number, &ending)
    }

    fn after_no_attempt(&self, queued: &Queued, end: Option<End>) -> NextStep {
        let log = self.scheduler_log(&queued.id.id);
        let said = tail::last_lines(&log, 0..u64::MAX);
        let launch = |message: String| Failure::Launch { message };
        NextStep::Finish(Some(match (end, said) {
            (Some(End::Preempted | End::NodeFailure | End::Requeued { .. }), _) => {
                return NextStep::Again;
            }
            (Some(End::Cancelled), _) => Failure::Cancelled,
            (Some(End::TimedOut), _) => Failure::TimedOut,
            (Some(End::OutOfMemory), _) => Failure::OutOfMemory,
            (Some(End::Exited(137)), _) => Failure::Signal { signal: 9 },
            (Some(End::NeverStarted), Some(said)) if !said.is_empty() => launch(said),
            (Some(End::NeverStarted), _) => launch("the scheduler gave up on starting it".into()),
            (_, Some(said)) if said.is_empty() => {
                launch("its script ended before the task began".into())
            }
            (_, Some(said)) => {
                launch(format!("its script ended before the task began, and said:\n{said}"))
            }
            (Some(_), None) => launch(format!(
                "it ended without writing {}; the folder must be on a file system that the nodes share",
                log.display()
            )),
            (None, None) => Failure::Lost {
                message: "it left the queue without a trace; it was cancelled while it waited, \
                          or the nodes cannot write to its folder"
                    .into(),
            },
        }))
    }
}

impl UnitView {
    /// This newer view, unless the unit has been restarted since `older`.
    fn same_run_as(self, older: UnitView) -> UnitView {
        if self.submission.run == older.submission.run { self } else { older }
    }
}

/// How long ago this host first saw something, by its own clock, whichever process saw it.
fn since_first_seen(view: &UnitView, what: &str) -> Result<Duration> {
    let path =
        view.unit.dir().join(format!("seen-{what}.{}.{}.json", view.submission_number, host()));
    if let Some(first) = files::read_json::<Timestamp>(&path)? {
        return Ok(SystemTime::from(first).elapsed().unwrap_or_default());
    }
    files::claim_json(&path, &Timestamp::now()).map(|_| Duration::ZERO)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_known_not_to_be_cancelled_can_go_on() {
        let stop = Ending::Interrupted;
        let causes = [Cause::Preempted, Cause::TimeLimit, Cause::Requeued, Cause::Signal];
        for recorded in causes.map(|cause| Some(stop(cause))).into_iter().chain([None]) {
            assert_eq!(diagnose(recorded.clone(), Some(End::Cancelled)), Err(Failure::Cancelled));
            assert!(matches!(diagnose(recorded.clone(), None), Err(Failure::Lost { .. })));
            assert_eq!(
                diagnose(recorded.clone(), Some(End::Preempted)),
                Ok(stop(Cause::Preempted))
            );
            assert_eq!(diagnose(recorded, Some(End::NodeFailure)), Ok(stop(Cause::NodeFailure)));
        }
        assert_eq!(
            diagnose(Some(stop(Cause::Cancelled)), Some(End::Preempted)),
            Err(Failure::Cancelled)
        );
    }

    #[test]
    fn a_killed_supervisor_is_reported_by_its_signal() {
        assert_eq!(
            diagnose(None, Some(End::Exited(137))),
            Ok(Ending::Failed(Failure::Signal { signal: 9 }))
        );
        assert_eq!(
            diagnose(None, Some(End::OutOfMemory)),
            Ok(Ending::Failed(Failure::OutOfMemory))
        );
    }
}
