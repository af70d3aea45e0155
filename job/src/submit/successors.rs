//! Queueing units as new scheduler jobs in the same run, in as few submissions as can be.

use std::{collections::HashSet, path::PathBuf, sync::OnceLock, thread};

use jiff::Timestamp;
use sendoff_backend::{
    BackendKind, Control, End, Phase, SchedulerId, Settings, Status, start_time,
};
use sendoff_store::{Attempt, Entry, Result, Selection, Submission, files::Moment, tail};

use super::WhenFull;
use crate::{batch::Batch, state::status_in, stored::StoredJob, unit::UnitView};

/// Each claim waits for the disk, and a job that is being killed has seconds.
const CLAIMS_AT_ONCE: usize = 16;

/// The scheduler job whose supervisor this process is, and its script.
static ENCLOSING_JOB: OnceLock<(BackendKind, (SchedulerId, PathBuf))> = OnceLock::new();

/// A unit that is to be queued again.
pub struct Successor {
    pub view: UnitView,
    /// Its present scheduler job, if that has not ended. The new one starts only after it.
    pub behind: Option<SchedulerId>,
    pub hold: bool,
}

impl StoredJob {
    /// Notes that this process is the supervisor in one of this job's scheduler jobs.
    pub fn note_enclosing_job(&self, id: &SchedulerId, script: &str) {
        let _ =
            ENCLOSING_JOB.set((self.spec.backend, (id.clone(), self.submitted_dir().join(script))));
    }

    pub(super) fn enclosing_job(&self) -> Option<(SchedulerId, PathBuf)> {
        ENCLOSING_JOB
            .get()
            .filter(|(kind, _)| *kind == self.spec.backend)
            .map(|(_, job)| job.clone())
    }

    /// Queues a unit as a new scheduler job that follows its running `attempt`.
    ///
    /// The units of an array are stopped together, so one supervisor submits for all that ask.
    pub fn queue_successor(&self, unit: u64, attempt: u32, hold: bool) -> Result<()> {
        let submit = |requests: &[&str], _: &dyn Fn() -> bool| {
            // Each supervisor has read its own unit, and reports what is wrong with it.
            let successors = requests.iter().filter_map(|request| self.successor_for(request));
            self.resubmit(successors.collect()).map(|()| String::new())
        };
        let request = format!("{unit}.{attempt}.{hold}");
        match self.is_array() && self.backend.joins_successors() {
            true => self.paths.turns("successors").share(&request, &submit),
            false => submit(&[&request], &|| false),
        }
        .map(drop)
    }

    /// Whether the scheduler job of the `last` attempt was cancelled after it had submitted its successor.
    /// Its supervisor may have gone before it could tell.
    pub fn was_predecessor_cancelled(&self, view: &UnitView, last: &Attempt) -> Result<bool> {
        let is_own_successor = last.submission != view.submission_number
            && self.batch(&view.submission.batch)?.sent_from.is_some()
            && !view.journal(last.number)?.has(&Entry::Stranded);
        if !is_own_successor {
            return Ok(false);
        }
        let (unit, tell) =
            (view.index.to_string(), |units: &[&str], _: &dyn Fn() -> bool| self.last_ends(units));
        let ends = if self.is_array() {
            self.paths.turns("predecessors").share(&unit, &tell)
        } else {
            self.last_ends(&[&unit])
        };
        let is_said = |end: &str| {
            ends.iter().flat_map(|ends| ends.lines()).any(|line| line == format!("{unit} {end}"))
        };
        // The scheduler may have forgotten it, and a job that may have been cancelled stays down.
        let log = || tail::last_lines(&self.scheduler_log(&last.scheduler_id), 0..u64::MAX);
        Ok(is_said("cancelled")
            || !is_said("ended")
                && log().is_some_and(|log| self.backend.may_have_been_cancelled(&log)))
    }

    /// A line for each of these units whose last attempt's scheduler job is known to have ended.
    fn last_ends(&self, units: &[&str]) -> Result<String> {
        let job_of = |unit: &&str| {
            let last = self.read_unit(unit.parse().ok()?).ok()?.attempt_of_run().ok()??;
            Some((
                unit.to_string(),
                self.queued_as(
                    SchedulerId { id: last.scheduler_id, cluster: last.cluster },
                    &last.script,
                ),
            ))
        };
        let (units, jobs): (Vec<_>, Vec<_>) = units.iter().filter_map(job_of).unzip();
        let line = |(unit, report): (&String, _)| match status_in(&report)?.phase {
            Phase::Ended(End::Cancelled) => Some(format!("{unit} cancelled\n")),
            Phase::Ended(_) => Some(format!("{unit} ended\n")),
            _ => None,
        };
        Ok(units.iter().zip(self.backend.query(&jobs, true)?).filter_map(line).collect())
    }

    /// It is `None` if the unit has been queued again or stopped since the request was made.
    fn successor_for(&self, request: &str) -> Option<Successor> {
        let [unit, attempt, hold] = request.split('.').collect::<Vec<_>>()[..] else { return None };
        let view = self.read_unit(unit.parse().ok()?).ok()?;
        let last = view.attempt().ok()?.filter(|last| Ok(last.number) == attempt.parse())?;
        let behind = Some(SchedulerId { id: last.scheduler_id, cluster: last.cluster });
        let is_wanted = !view.is_finished() && view.stop_marker().is_none();
        is_wanted.then_some(Successor { view, behind, hold: hold == "true" })
    }

    /// Queues each unit as a new scheduler job, unless someone else just has.
    pub fn resubmit(&self, mut successors: Vec<Successor>) -> Result<()> {
        successors.sort_by_key(|successor| successor.view.index);
        successors.dedup_by_key(|successor| successor.view.index);
        let mut groups = Vec::<((Settings, String), Vec<Successor>)>::new();
        for successor in successors {
            let hold = successor.hold.then_some(true);
            let mut options = Settings { hold, ..self.settings(&successor.view)? };
            // Only a job that is replaced while it waits may not have reached its time yet.
            let is_replaced = successor.behind.is_some() && successor.view.attempt()?.is_none();
            let begin = options.begin.take().filter(|_| is_replaced);
            options.begin =
                begin.and_then(|text| start_time::fixed(&text, successor.view.submission.time));
            self.due_growth(&successor.view)?.into_iter().for_each(|more| options.overlay(more));
            if let Some(named) = options.sbatch.as_mut().filter(|_| successor.view.attempts() > 0) {
                // It has been met, and Slurm refuses one on a job that it has since forgotten.
                named.retain(|name, value| name != "dependency" || value == "singleton");
            }
            let shared =
                (options, self.batch(&successor.view.submission.batch)?.environment.clone());
            match groups
                .iter_mut()
                .find(|group| self.backend.joins_successors() && group.0 == shared)
            {
                Some((_, group)) => group.push(successor),
                None => groups.push((shared, vec![successor])),
            }
        }
        let sent =
            groups.into_iter().map(|((options, _), group)| self.send_successors(&group, options));
        sent.fold(Ok(()), Result::and)
    }

    /// Puts new scheduler jobs in the place of those that still wait, with this hold or else the one that they
    /// have. One that was cancelled stays so.
    pub(crate) fn replace_waiting(&self, views: Vec<UnitView>, hold: Option<bool>) -> Result<()> {
        let (mut old, mut successors) = (Vec::new(), Vec::new());
        let with_job = |view: UnitView| Some((self.queued(&view).ok()??, view));
        let (jobs, views): (Vec<_>, Vec<_>) = views.into_iter().filter_map(with_job).unzip();
        for ((job, view), report) in jobs.iter().zip(views).zip(self.backend.query(&jobs, true)?) {
            let waits = |status: &&Status| {
                matches!(status.phase, Phase::Pending | Phase::Held)
                    || self.backend.is_stuck(status)
            };
            if let Some(status) = status_in(&report).filter(waits) {
                old.push((view.index, view.attempts(), job.clone()));
                // The old job may start at any moment, and the two must never run at once.
                let (behind, hold) =
                    (Some(job.id.clone()), hold.unwrap_or(status.phase == Phase::Held));
                successors.push(Successor { view, behind, hold });
            }
        }
        self.resubmit(successors)?;
        let has_not_begun =
            |unit, before| self.read_unit(unit).is_ok_and(|now| now.attempts() == before);
        let unused = old.into_iter().filter(|(unit, before, _)| has_not_begun(*unit, *before));
        self.control_jobs(&Vec::from_iter(unused.map(|(.., job)| job)), &Control::Cancel)
    }

    fn send_successors(&self, group: &[Successor], options: Settings) -> Result<()> {
        let mut units = Selection::default();
        group.iter().for_each(|successor| units.push(successor.view.index));
        let mut behind: Vec<_> =
            group.iter().filter_map(|successor| successor.behind.clone()).collect();
        if options.max_running.is_some() && !self.backend.throttles_whole_maps() {
            // A scheduler throttles one array at a time.
            behind.extend(self.jobs_of_other_units(&units)?);
        }
        let first = &group[0].view;
        let batch = Batch {
            behind,
            follows: self.queued(first)?.map(|queued| queued.id),
            sent_from: self.enclosing_job(),
            ..self.batch(&first.submission.batch)?.again(units, options)
        };
        let _sending = self.begin_sending(&batch.name);
        self.write_batch(&batch)?;
        let claimed = claim_all(group, &batch.name);
        if claimed.iter().any(|is_ours| matches!(is_ours, Ok(true))) {
            self.send_or_fail(&batch, WhenFull::Leave)?;
        }
        claimed.into_iter().try_for_each(|is_ours| is_ours.map(drop))
    }

    /// The scheduler jobs and arrays of the unfinished units that are not among `units`.
    fn jobs_of_other_units(&self, units: &Selection) -> Result<HashSet<SchedulerId>> {
        let _moment = Moment::begin();
        let all = self.storage.units()?;
        let others = all.iter().filter(|unit| !units.contains(*unit));
        let views =
            others.filter_map(|unit| self.read_unit(unit).ok()).filter(|view| !view.is_finished());
        let jobs = views.filter_map(|view| self.scheduler_job(&view).ok()?);
        Ok(jobs.map(|job| job.array.unwrap_or(job.queued.id)).collect())
    }
}

/// Gives each unit its place in the batch, and says of each whether it was still there to take.
fn claim_all(group: &[Successor], batch: &str) -> Vec<Result<bool>> {
    let claim = |(position, Successor { view, .. }): &(u64, &Successor)| {
        let submission = Submission {
            batch: batch.to_owned(),
            position: *position,
            time: Timestamp::now(),
            after_attempt: view.attempts(),
            ..view.submission
        };
        view.unit.claim(view.submission_number + 1, &submission)
    };
    let claim_each = |share: &[(u64, &Successor)]| share.iter().map(claim).collect::<Vec<_>>();
    let all: Vec<_> = (0..).zip(group).collect();
    let claimed = thread::scope(|scope| {
        let start =
            |share| (share, thread::Builder::new().spawn_scoped(scope, move || claim_each(share)));
        let started: Vec<_> = all.chunks(all.len().div_ceil(CLAIMS_AT_ONCE)).map(start).collect();
        let finish = |(share, thread): (_, std::io::Result<thread::ScopedJoinHandle<_>>)| {
            thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| claim_each(share))
        };
        started.into_iter().flat_map(finish).collect()
    });
    Moment::renew();
    claimed
}
