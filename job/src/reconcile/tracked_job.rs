//! What the poller remembers of one job, and does for it before and after each round.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use sendoff_backend::{
    Phase, Report, Status,
    slurm::{explain_reason, is_lasting},
};
use sendoff_store::{Error, JobId, Result, lock, warn};

use super::{
    listener::NotificationListener,
    round::{TrackedUnit, warn_if_scheduler_failed},
};
use crate::{
    StoredJob,
    dependencies::parent_ids,
    state::{has_left_queue, status_in},
};

/// The shortest and the longest time between two looks at a waiting job's parents.
const PARENTS_EVERY: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(120)];

/// An error that comes in this many rounds in a row ends the waits that it stands in the way of.
const ROUNDS_BEFORE_GIVING_UP: u32 = 3;

#[derive(Default)]
pub(super) struct TrackedJob {
    pub job: Weak<StoredJob>,
    /// The restart count at which `units` was filled.
    restart_count: Option<usize>,
    /// The units that are not known to have finished.
    pub units: Vec<TrackedUnit>,
    pub listener: Option<NotificationListener>,
    /// The jobs that its units need to complete.
    parents: HashSet<JobId>,
    parents_due: Option<Instant>,
    /// The parents of units that have just been queued, for the poller to track.
    pub parents_to_track: HashSet<JobId>,
    /// A job is tracked only while it is held, so these are held for as long as this one is.
    pub tracked_parents: HashMap<JobId, Arc<StoredJob>>,
    /// How many rounds in a row have failed for the job as a whole.
    failed_rounds: u32,
    has_explained_hold: bool,
}

fn is_waiting(status: &Status) -> bool {
    matches!(status.phase, Phase::Pending | Phase::Held)
}

impl TrackedJob {
    pub fn new(job: &Arc<StoredJob>, wake: fn()) -> Self {
        let listener = NotificationListener::of(job, wake);
        Self { job: Arc::downgrade(job), listener, ..Self::default() }
    }

    /// Starts over with all units if any has been restarted.
    pub fn before_round(&mut self, job: &StoredJob) -> Result<()> {
        let restart_count = Some(job.paths.restart_count()?);
        if self.restart_count != restart_count {
            self.units = job.storage.units()?.iter().map(TrackedUnit::new).collect();
            self.restart_count = restart_count;
        }
        Ok(())
    }

    /// Acts on unread notifications, and says whether any was about this job.
    pub fn read_notifications(&mut self) -> bool {
        let unread = self.listener.as_mut().filter(|listener| listener.has_unread());
        let unread = unread.zip(self.job.upgrade());
        unread.is_some_and(|(listener, job)| listener.read(&job, &self.units))
    }

    pub fn needs_query(&self) -> bool {
        self.listener.as_ref().is_some_and(|listener| listener.needs_query)
    }

    /// True if nothing can become of the job without a notification.
    pub fn is_at_rest(&self) -> bool {
        let Some(job) = self.job.upgrade() else { return true };
        let is_steady = |unit: &TrackedUnit| {
            status_in(&unit.report).is_some_and(|status| !job.backend.changes_unannounced(status))
                && !has_left_queue(&unit.report)
                && unit.error.is_none()
        };
        self.listener.as_ref().is_some_and(NotificationListener::is_reliable)
            && self.failed_rounds == 0
            && self.parents.is_empty()
            && job.spec.each_result.is_none()
            && !self.units.is_empty()
            && self.units.iter().all(is_steady)
    }

    /// Forgets the units that have finished, and does what concerns the job as a whole.
    pub fn after_round(&mut self, job: &StoredJob) -> Result<()> {
        let may_have_open_items = !self.units.is_empty() || self.failed_rounds > 0;
        self.units.retain(|unit| !unit.is_finished());
        for unit in &mut self.units {
            let Some(view) = unit.view.take() else { continue };
            let options = &job.batch(&view.submission.batch)?.options;
            self.parents.extend(options.after.iter().flatten());
            if unit.has_changed && status_in(&unit.report).is_some_and(is_waiting) {
                self.parents_to_track.extend(parent_ids(options).map(|(id, _)| id.whole()));
                self.parents_to_track.extend(job.spec.each_result);
            }
        }
        if may_have_open_items && self.units.is_empty() {
            // The last worker may have died between its own outcome and those of its items.
            job.storage.on_units_ended(0..u64::MAX)?;
        }
        if let Some(listener) = &mut self.listener {
            // A notification may have come before its unit's scheduler job was known.
            listener.read(job, &self.units);
        }
        self.explain_hold(job);
        self.check_parents(job)
    }

    fn statuses(&self) -> impl Iterator<Item = (&TrackedUnit, &Status)> {
        self.units.iter().filter_map(|unit| Some((unit, status_in(&unit.report)?)))
    }

    fn check_parents(&mut self, job: &StoredJob) -> Result<()> {
        let began = Instant::now();
        if self.parents.is_empty() && job.spec.each_result.is_none()
            || Some(began) < self.parents_due
        {
            return Ok(());
        }
        let waiting =
            self.statuses().filter(|(unit, status)| unit.error.is_none() && is_waiting(status));
        let waiting: Vec<u64> = waiting.map(|(unit, _)| unit.index).collect();
        if !waiting.is_empty() {
            job.fail_if_parent_failed(&waiting, &self.parents)?;
            // A parent that was killed, or is of an older build, tells nobody.
            warn_if_scheduler_failed(job.unblock_ready())?;
            // Reading a large parent takes no more than a three-hundredth of the time.
            self.parents_due =
                Some(began + (began.elapsed() * 300).clamp(PARENTS_EVERY[0], PARENTS_EVERY[1]));
        }
        Ok(())
    }

    /// Tells a user who waits for a job why it will not start by itself, once for each such time.
    fn explain_hold(&mut self, job: &StoredJob) {
        let is_blocked = |status: &&Status| {
            status.phase == Phase::Held
                || is_waiting(status) && status.reason.as_deref().is_some_and(is_lasting)
        };
        let blocked = self.statuses().map(|(_, status)| status).find(is_blocked);
        match blocked {
            Some(status) if !self.has_explained_hold && lock(&job.polling).waiters > 0 => {
                let (id, reason) = (job.spec.id, status.reason.as_ref().unwrap_or(&status.state));
                match explain_reason(reason).filter(|_| status.phase != Phase::Held) {
                    Some(why) => warn!("job {id} is unlikely to start as it is: {why}"),
                    None => warn!(
                        "job {id} is held ({reason}), and will not start until it is released"
                    ),
                }
                self.has_explained_hold = true;
            }
            Some(_) => {}
            // A scheduler that did not answer has not released it.
            None if self.units.iter().any(|unit| unit.report == Report::Unseen) => {}
            None => self.has_explained_hold = false,
        }
    }

    /// Shows waiters the errors that have lasted. `result` is the round's for the job as a whole.
    pub fn publish_errors(&mut self, job: &StoredJob, result: Result<()>) {
        self.failed_rounds = if result.is_ok() { 0 } else { self.failed_rounds + 1 };
        let lasting = |unit: &TrackedUnit| -> Option<Error> {
            let (error, rounds) = unit.error.as_ref()?;
            (*rounds >= ROUNDS_BEFORE_GIVING_UP).then(|| error.clone())
        };
        // While one worker is sound, it may still run any packed item.
        let of_all_units = self.units.iter().map(lasting).collect::<Option<Vec<_>>>();
        let of_job = result.err().filter(|_| self.failed_rounds >= ROUNDS_BEFORE_GIVING_UP);
        let of_item = |unit: &TrackedUnit| job.storage.item_of(unit.index).zip(lasting(unit));
        let mut polling = lock(&job.polling);
        polling.job_error = of_job.or(of_all_units.and_then(|mut errors| errors.pop()));
        polling.item_errors = self.units.iter().filter_map(of_item).collect();
    }

    /// False once the job has been dropped, or has finished and nobody waits for it.
    pub fn stays_tracked(&self) -> bool {
        let Some(job) = self.job.upgrade() else { return false };
        if self.failed_rounds > 0 || !self.units.is_empty() {
            return true;
        }
        // The flag is cleared first, so a restart either shows in the count or tracks the job anew.
        lock(&job.polling).is_tracked = false;
        let is_restarted = job.paths.restart_count().ok() != self.restart_count;
        let mut polling = lock(&job.polling);
        (is_restarted || polling.waiters > 0) && !std::mem::replace(&mut polling.is_tracked, true)
    }
}
