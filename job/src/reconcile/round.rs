//! One round: find the units' scheduler jobs, ask about all in one query, and act on each answer.
//!
//! The poller, `refresh` and every call that reads a state all go through [`reconcile`]. An error in
//! one unit's files stays with that unit.

use std::{collections::BTreeMap, collections::HashMap, path::Path};

use sendoff_backend::{Control, Phase, Queued, Report};
use sendoff_store::{
    Error, ErrorKind, Failure, FirstRankExit, Hold, JobId, Result,
    files::{self, Moment},
};

use super::decide::{UnitAction, decide};
use crate::{
    NextStep, StoredJob, UnitView,
    state::{has_left_queue, status_in},
    submit::Successor,
    submit::WhenFull,
};

/// A unit, and what its scheduler last said of it.
#[derive(Debug)]
pub struct TrackedUnit {
    pub index: u64,
    /// The unit as it was last read. The poller drops this between rounds.
    pub view: Option<UnitView>,
    pub queued: Option<Queued>,
    pub report: Report,
    /// Whether the last query changed `report`.
    pub(super) has_changed: bool,
    /// Whether `view` is from an earlier call, and holds only while `report` stays the same.
    pub(super) is_remembered: bool,
    /// Whether it has a `max_pending`, so that an unchanged report can still call for action.
    pub(super) has_deadline: bool,
    /// Why it could not be read or acted on, and in how many rounds in a row.
    pub(super) error: Option<(Error, u32)>,
}

/// More units than this are read through shared listings.
const FEW_UNITS: usize = 16;

/// Units of jobs that share one back end.
pub(super) type Units<'a> = Vec<(&'a StoredJob, &'a mut TrackedUnit)>;

impl TrackedUnit {
    pub fn new(index: u64) -> Self {
        let (view, queued, error, has_changed, has_deadline, is_remembered) = Default::default();
        Self {
            index,
            is_remembered,
            view,
            queued,
            report: Report::Unseen,
            has_changed,
            has_deadline,
            error,
        }
    }

    /// Reads the unit anew. If it has another scheduler job by now, the report is not of that and is dropped.
    pub fn read(&mut self, job: &StoredJob) -> Result<UnitView> {
        self.view = None;
        let view = job.read_unit(self.index)?;
        if !view.is_finished() {
            self.has_deadline = job.batch(&view.submission.batch)?.options.max_pending.is_some();
            let queued = job.queued(&view)?;
            if queued != self.queued {
                (self.queued, self.report) = (queued, Report::Unseen);
            }
        }
        Ok(self.view.insert(view).clone())
    }

    pub(super) fn is_finished(&self) -> bool {
        self.view.as_ref().is_some_and(UnitView::is_finished)
    }

    /// True if it has a scheduler job of which the scheduler has said nothing.
    pub(super) fn is_unaccounted_for(&self) -> bool {
        self.queued.is_some() && !self.is_finished() && status_in(&self.report).is_none()
    }

    /// Keeps or clears the error, and says whether there was none.
    fn note(&mut self, result: Result<()>) -> bool {
        let earlier = self.error.take().map_or(0, |(_, rounds)| rounds);
        self.error = result.err().map(|error| (error, earlier + 1));
        self.error.is_none()
    }

    /// With ten thousand jobs in the queue, the folder is read only for those that have moved.
    fn needs_attention(&self) -> bool {
        let is_alive = status_in(&self.report).is_some() && !has_left_queue(&self.report);
        !is_alive || self.has_changed || self.has_deadline || self.error.is_some()
    }
}

/// Brings the units up to date. The error is the scheduler's, and then the folder's last word stands.
///
/// Unless `fresh`, a recent listing of the scheduler's may answer.
pub(super) fn reconcile(mut units: Units, fresh: bool) -> Result<()> {
    let _moment = (units.len() > FEW_UNITS).then(Moment::begin);
    // Scheduler jobs are found before the query, or one that was submitted during it would seem gone.
    units.retain(|(_, unit)| !unit.is_finished());
    units.retain_mut(|(job, unit)| match unit.queued.is_none().then(|| unit.read(job)) {
        Some(Err(error)) => unit.note(Err(error)),
        _ => true,
    });
    let answered = query(&mut units, fresh);
    units.retain(|(_, unit)| unit.needs_attention());
    apply(units);
    answered
}

fn query(units: &mut Units, fresh: bool) -> Result<()> {
    let mut asked: Vec<_> = units.iter_mut().filter(|(_, unit)| unit.queued.is_some()).collect();
    let Some((job, _)) = asked.first() else { return Ok(()) };
    let jobs: Vec<Queued> = asked.iter().filter_map(|(_, unit)| unit.queued.clone()).collect();
    let answer = job.backend.query(&jobs, fresh);
    let (answered, mut reports) =
        (answer.as_ref().map(drop).map_err(Clone::clone), answer.into_iter().flatten());
    for (_, unit) in &mut asked {
        let report = reports.next().unwrap_or(Report::Unseen);
        (unit.has_changed, unit.report) = (report != unit.report, report);
        unit.view.take_if(|_| unit.has_changed && unit.is_remembered);
    }
    if fresh || asked.iter().any(|(_, unit)| has_left_queue(&unit.report)) {
        Moment::renew();
    }
    answered
}

/// Acts on each unit's report, and leaves its view as the folder then is.
pub fn apply(units: Units) {
    let (mut takeovers, mut to_hold) = (HashMap::new(), Vec::new());
    let mut to_resubmit = BTreeMap::<&Path, (&StoredJob, Vec<_>, Vec<_>)>::new();
    for (job, unit) in units {
        match act(job, unit, &mut takeovers) {
            Ok(Left::Hold) => to_hold.push((job, unit)),
            Ok(Left::Resubmit(successor)) => {
                let (_, units, successors) =
                    to_resubmit.entry(job.dir()).or_insert((job, Vec::new(), Vec::new()));
                units.push(unit);
                successors.push(*successor);
            }
            acted => _ = unit.note(acted.map(drop)),
        }
    }
    for (job, units, successors) in to_resubmit.into_values() {
        let sent = warn_if_scheduler_failed(job.resubmit(successors));
        for unit in units {
            let read = sent.clone().and_then(|()| unit.read(job).map(drop));
            unit.note(read);
        }
    }
    let mut units = to_hold;
    // A listing older than the folder's record would undo a release, so only a new one is recorded.
    warn_if_unanswered(query(&mut units, true));
    for (job, unit) in units {
        let recorded = record_hold(job, unit);
        unit.note(recorded);
    }
}

pub(super) fn warn_if_unanswered(answered: Result<()>) {
    if let Err(error) = answered {
        sendoff_store::warn!("keeping the last known states: {error}");
    }
}

/// What is left to do for a unit, together with others.
enum Left {
    Nothing,
    Hold,
    Resubmit(Box<Successor>),
}

/// The scheduler may have forgotten the job by the time that somebody looks again.
fn keep_end(view: &UnitView, report: &Report) -> Result<()> {
    let Some(Phase::Ended(end)) = status_in(report).map(|status| status.phase) else {
        return Ok(());
    };
    let path = view.unit.scheduler_end(view.submission_number, view.attempts());
    files::claim_json(&path, &end).map(drop)
}

/// Decides about one unit, and does what concerns it alone. `takeovers` has the batches that this
/// round has already tried to send.
fn act(
    job: &StoredJob,
    unit: &mut TrackedUnit,
    takeovers: &mut HashMap<(JobId, String), Result<()>>,
) -> Result<Left> {
    let view = match unit.view.clone() {
        // A job that has ended may have written its outcome after this view was read.
        Some(view) if !has_left_queue(&unit.report) => view,
        _ => unit.read(job)?,
    };
    if view.is_finished() {
        return Ok(Left::Nothing);
    }
    let again = |view: UnitView, hold: bool| {
        let hold = hold || job.is_to_be_held(&view)?;
        Ok(Left::Resubmit(Successor { view, behind: None, hold }.into()))
    };
    let is_stuck = status_in(&unit.report).is_some_and(|status| job.backend.is_stuck(status));
    let done = match decide(job.facts(&view, unit.queued.as_ref(), &unit.report)?) {
        UnitAction::Nothing => return Ok(Left::Nothing),
        UnitAction::RecordHold => return Ok(Left::Hold),
        UnitAction::TakeOver => {
            let batch = job.batch(&view.submission.batch)?;
            let take_over = || warn_if_scheduler_failed(job.take_over(&batch, WhenFull::Leave));
            takeovers.entry((job.spec.id, batch.name.clone())).or_insert_with(take_over).clone()
        }
        UnitAction::StartClock(seen_as) => keep_end(&view, &unit.report)
            .and_then(|()| view.unit.mark_seen(seen_as, view.submission_number)),
        UnitAction::Stop(marker) => job.stop_units([view.index], marker).map(drop),
        UnitAction::Commit(failure) if is_stuck => {
            finish(job, &view, failure).and_then(|()| job.tell_scheduler([&view], &Control::Cancel))
        }
        UnitAction::Resubmit { hold } if is_stuck => {
            let hold = hold || job.is_to_be_held(&view)?;
            job.replace_waiting(vec![view], Some(hold))
        }
        UnitAction::Commit(failure) => finish(job, &view, failure),
        UnitAction::Resubmit { hold } => return again(view, hold),
        UnitAction::EndAttempt { ending, hold } => {
            let node = view.attempt()?.and_then(|attempt| attempt.hosts.into_iter().next());
            let exit = FirstRankExit { rank: 0, node: node.unwrap_or_default(), ending };
            view.unit.claim(view.attempts(), &exit)?;
            match job.next_step(&view, view.attempts(), &exit.ending)? {
                NextStep::Again => return again(view, hold),
                NextStep::Finish(failure) => finish(job, &view, failure),
            }
        }
    };
    warn_if_scheduler_failed(done)?;
    unit.read(job).map(|_| Left::Nothing)
}

fn finish(job: &StoredJob, view: &UnitView, failure: Option<Failure>) -> Result<()> {
    // A newer view has any result that came meanwhile, but must not end a restarted run.
    Moment::renew();
    let newer = job.read_unit(view.index)?;
    let is_same_run = newer.submission.run == view.submission.run;
    job.commit(if is_same_run { &newer } else { view }, failure)
}

fn record_hold(job: &StoredJob, unit: &mut TrackedUnit) -> Result<()> {
    let holds_before = unit.view.as_ref().map(|view| view.listing.last::<Hold>());
    // A whole attempt may have run since the unit was read, and that would explain a requeue.
    let view = unit.read(job)?;
    if holds_before == Some(view.listing.last::<Hold>())
        && let Some(hold) = job.hold_change(&view, &unit.report)?
    {
        view.record_hold(&hold)?;
        unit.read(job)?;
    }
    Ok(())
}

/// A scheduler that does not answer, or refuses, is asked again in the next round.
pub(super) fn warn_if_scheduler_failed(result: Result<()>) -> Result<()> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Refused) => {
            sendoff_store::warn!("{error}");
            Ok(())
        }
        other => other,
    }
}
