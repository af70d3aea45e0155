//! Whether a scheduler job that has started may run the task, and as which attempt.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use sendoff_backend::RankInfo;
use sendoff_job::{NextStep, Parents, StoredJob, Successor, UnitView};
use sendoff_store::{
    Attempt, Cause, Ending, Failure, Replay, Result, bail,
    files::Moment,
    notice::{log, log_error},
};

use crate::{signals::Signals, wire::new_attempt};

/// How long a job waits in place for a parent that is in no queue, before it queues again itself.
const PARENT_PATIENCE: Duration = Duration::from_secs(60);
/// How long a rank waits for rank 0 to begin the attempt.
const LEADER_PATIENCE: Duration = Duration::from_secs(600);
/// A site may requeue on the code that a failed job leaves with, which must not go on for ever.
const MAX_FAILING_REPLAYS: u32 = 3;

pub(super) enum Admission {
    /// The unit as it was when this was decided, and the attempt.
    Run(Box<(UnitView, Attempt)>),
    /// Exit with this code.
    Leave(i32),
}

/// A scheduler job that asks to run a unit.
pub(super) struct Candidate<'a> {
    pub job: &'a StoredJob,
    pub index: u64,
    pub batch: &'a str,
    pub script: &'a str,
    pub rank_info: &'a RankInfo,
    /// The port at which rank 0 hears the other ranks' supervisors.
    pub link: Option<u16>,
}

/// The record of the attempt that rank 0 is about to begin.
pub(crate) fn next_attempt(
    job: &StoredJob,
    view: &UnitView,
    rank: &RankInfo,
    script: &str,
) -> Result<Attempt> {
    let item = job.storage.item_of(view.index).map(|item| item..item + 1);
    Ok(Attempt {
        run: view.submission.run,
        generation: view.submission.generation,
        submission: view.submission_number,
        script: script.to_owned(),
        parents: job.parent_runs(item.as_slice())?,
        ..new_attempt(view.attempts() + 1, rank)
    })
}

impl Candidate<'_> {
    pub fn admit(&self, signals: &Signals) -> Result<Admission> {
        let (began, is_leader) = (Instant::now(), self.rank_info.rank == 0);
        loop {
            let moment = Moment::begin();
            let view = self.job.read_unit(self.index)?;
            let attempt = view.attempt()?;
            let is_this_job = |attempt: &Attempt| attempt.scheduler_id == self.rank_info.id.id;
            let is_this_start = |attempt: &Attempt| {
                is_this_job(attempt) && attempt.restarts == self.rank_info.restarts
            };
            if let Some(outcome) = view.outcome()? {
                let is_replay = attempt.as_ref().map_or(self.rank_info.restarts > 0, |attempt| {
                    is_this_job(attempt) && !is_this_start(attempt)
                });
                let replays = view.listing.last::<Replay>();
                if is_leader && is_replay {
                    let replay = Replay { run: view.submission.run, time: Timestamp::now() };
                    view.unit.claim(replays + 1, &replay)?;
                }
                let has_failed = outcome.failure.is_some() && replays < MAX_FAILING_REPLAYS;
                return Ok(self.leave("has ended already", is_leader && has_failed));
            }
            let job = self.job.scheduler_job(&view)?;
            drop(moment);
            if view.submission.batch != self.batch
                || job.is_some_and(|job| job.queued.id.id != self.rank_info.id.id)
            {
                return Ok(self.leave("is in the hands of another scheduler job", false));
            }
            match (attempt.filter(is_this_start), is_leader) {
                (Some(attempt), false) => return Ok(Admission::Run((view, attempt).into())),
                (Some(_), true) => {
                    return Ok(self.leave("has been started by another process of this job", false));
                }
                (None, true) => {
                    if let Some(admission) = self.lead(&view, began)? {
                        return Ok(admission);
                    }
                }
                (None, false) if began.elapsed() > LEADER_PATIENCE => {
                    bail!("rank 0 did not begin; do all nodes share the job's folder?");
                }
                (None, false) => {}
            }
            let (shortest, longest) = (Duration::from_millis(5), Duration::from_secs(2));
            let pause = if is_leader { longest } else { began.elapsed() / 8 };
            signals.wakeup.sleep(Vec::new(), pause.clamp(shortest, longest));
        }
    }

    fn leave(&self, why: &str, has_failed: bool) -> Admission {
        log(format_args!("job {} {why}; its task is not run here", self.job.spec.id));
        Admission::Leave(has_failed.into())
    }

    /// Rank 0's decision; `None` to look again.
    fn lead(&self, view: &UnitView, began: Instant) -> Result<Option<Admission>> {
        let leave = |why, has_failed| Ok(Some(self.leave(why, has_failed)));
        let finish = |failure: Option<Failure>| {
            self.job.commit(view, failure.clone())?;
            let _ = self.job.tell_dependents_of(view.index).inspect_err(log_error);
            leave("needs no further attempt", failure.is_some())
        };
        // A task may return its result after its job has been queued again, under any submission.
        let last_of_run = view.attempt_of_run()?;
        if last_of_run.as_ref().is_some_and(|last| view.listing.has_results(last)) {
            return finish(None);
        }
        // A scheduler may requeue a job that has used up its requeues.
        if let Some(last) = view.attempt()? {
            let ending = view.ending(last.number)?;
            let ending = ending.unwrap_or(Ending::Interrupted(Cause::NodeFailure));
            let next = self.job.next_step(view, last.number, &ending)?;
            if let NextStep::Finish(failure @ Some(_)) = next {
                return finish(failure);
            }
        }
        if let Some(marker) = view.stop_marker() {
            return finish(Some(marker.into()));
        }
        if let Some(last) = &last_of_run
            && self.job.was_predecessor_cancelled(view, last)?
        {
            return finish(Some(Failure::Cancelled));
        }
        let settings = self.job.settings(view)?;
        let queue_again = |why| {
            self.job.resubmit(vec![Successor { view: view.clone(), behind: None, hold: false }])?;
            // Its parent may have finished meanwhile, and found nothing to unblock.
            self.job.unblock_if_ready(view.index)?;
            leave(why, false)
        };
        // The scheduler has requeued it as it was.
        if self.job.due_growth(view)?.is_some() {
            return queue_again("is queued again with more memory or time");
        }
        match self.job.parents(view)? {
            Parents::Done => {}
            Parents::Failed(failure) => return finish(Some(failure)),
            Parents::Unfinished(jobs) if jobs.is_empty() && began.elapsed() < PARENT_PATIENCE => {
                return Ok(None);
            }
            Parents::Unfinished(_) => {
                return queue_again("is queued again behind a job that has not ended");
            }
        }
        #[allow(
            clippy::disallowed_methods,
            reason = "the job's script has already tried to enter it"
        )]
        let lacking = settings.cwd.as_deref().filter(|cwd| !cwd.is_dir());
        if let Some(cwd) = lacking.map(Path::display) {
            let message =
                format!("its directory {cwd} is not on this node; set `cwd` to one that is");
            return finish(Some(Failure::Launch { message }));
        }

        let mut attempt = Attempt {
            link: self.link,
            ..next_attempt(self.job, view, self.rank_info, self.script)?
        };
        if let Some(job) = self.job.scheduler_job(view)? {
            attempt.cluster = job.queued.id.cluster;
        }
        let is_ours = view.unit.claim(attempt.number, &attempt)?;
        Ok(is_ours.then(|| Admission::Run((view.clone(), attempt).into())))
    }
}
