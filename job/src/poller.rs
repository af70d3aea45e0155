//! The thread that asks the schedulers about all of this process's unfinished jobs, in one query each.
//!
//! It is apart from the watcher, so that a scheduler that hangs delays no result.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use sendoff_backend::{Backend, Phase, Queued, Report, local};
use sendoff_store::{Error, JobId, Result, lock};

use super::{StoredJob, listening::Listener};
use crate::{Background, Observation, apply};

/// While nothing changes, a scheduler is asked up to this many times less often than it may be.
const MOST_BACKOFF: u32 = 6;
/// The shortest time between two looks at a waiting job's parents.
const PARENTS_EVERY: Duration = Duration::from_secs(2);
/// A listing costs the controller and this process by the row, so long ones are asked for rarely.
const QUIET_PER_UNIT: Duration = Duration::from_millis(4);
const LONGEST_QUIET: Duration = Duration::from_secs(60);
/// The time between queries while Kafka tells of changes. Slurm remembers an ended job for longer.
const BACKSTOP: Duration = Duration::from_secs(120);
/// A folder that cannot be read or written this many times in a row ends the waits on it.
const FAILURES_BEFORE_FAULT: u32 = 3;

static NEWCOMERS: Mutex<Vec<Weak<StoredJob>>> = Mutex::new(Vec::new());
static IS_HURRIED: AtomicBool = AtomicBool::new(false);
static TENDER: Background = Background::new("sendoff-tender", tend);

static ON_CHANGE: std::sync::OnceLock<fn()> = std::sync::OnceLock::new();

/// Has `wake` called whenever this process changes a job, or hears from a scheduler that one has changed.
pub fn on_change(wake: fn()) {
    ON_CHANGE.get_or_init(|| wake);
}

pub(crate) fn changed() {
    ON_CHANGE.get().inspect(|wake| wake());
}

#[derive(Default)]
pub(super) struct Tending {
    is_enrolled: AtomicBool,
    waiters: AtomicUsize,
    fault: Mutex<Option<Error>>,
}

impl Tending {
    pub fn fault(&self) -> Option<Error> {
        lock(&self.fault).clone()
    }
}

/// Someone waits for a job. Inside a local job, that frees its CPUs for the job waited for.
pub struct Waiting {
    core: Arc<StoredJob>,
    _lent: Option<local::Guard>,
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.core.tending.waiters.fetch_sub(1, SeqCst);
    }
}

impl StoredJob {
    pub(super) fn tend(self: &Arc<Self>) {
        if !self.tending.is_enrolled.swap(true, SeqCst) {
            lock(&NEWCOMERS).push(Arc::downgrade(self));
            TENDER.wake();
        }
    }

    pub fn begin_waiting(self: &Arc<Self>) -> Waiting {
        self.tending.waiters.fetch_add(1, SeqCst);
        self.tend();
        Waiting { core: self.clone(), _lent: local::lend_slot() }
    }
}

/// Ends the back-off, because something is about to change.
pub(super) fn hurry() {
    IS_HURRIED.store(true, SeqCst);
    TENDER.wake();
}

/// A job, and what was last heard of each of its unfinished units.
struct Ward {
    core: Weak<StoredJob>,
    epoch: Option<usize>,
    units: BTreeMap<u64, (Option<Queued>, Report)>,
    /// Whether an unchanged report can still call for action.
    has_deadline: bool,
    /// The jobs that its units need, and when to look at them next.
    parents: (HashSet<JobId>, Instant),
    failures: u32,
    has_explained_hold: bool,
    listener: Option<Listener>,
}

impl Ward {
    /// Finds the units' scheduler jobs. That comes before the query, or a new one would seem gone.
    fn prepare(&mut self, core: &StoredJob) -> Result<()> {
        let epoch = Some(core.epoch()?);
        if self.epoch != epoch {
            self.units =
                (0..core.unit_count()?).map(|index| (index, (None, Report::Unseen))).collect();
            self.epoch = epoch;
        }
        for (index, (queued, _)) in
            self.units.iter_mut().filter(|(_, (queued, _))| queued.is_none())
        {
            let view = core.read_unit(*index)?;
            *queued = core.scheduler_job(&view)?.map(|place| place.queued);
            let batch = core.batch(&view.submission.batch)?;
            self.has_deadline |= batch.options.max_pending.is_some();
            self.parents.0.extend(batch.options.after.iter().flatten());
        }
        Ok(())
    }

    /// Acts on the records that Kafka has brought. They decide nothing, so their errors fail no wait.
    fn listen(&mut self, core: &StoredJob) {
        let placed =
            self.units.iter().filter_map(|(index, (queued, _))| Some((*index, queued.as_ref()?)));
        if let Some(Err(error)) =
            self.listener.as_mut().map(|listener| listener.listen(core, placed))
        {
            sendoff_store::warn!(
                "job {}: a hold may be missing from its history: {error}",
                core.id(None)
            );
        }
    }

    fn has_question(&self) -> bool {
        self.listener.as_ref().is_some_and(|listener| listener.has_question)
    }

    /// Whether nothing can become of the job without a record in Kafka.
    fn is_at_rest(&self) -> bool {
        // A job's last record comes before it has left its nodes.
        let is_steady = |report: &Report| {
            matches!(report, Report::Known(status)
                if !matches!(status.phase, Phase::Ended(_)) && self.core.upgrade().is_some_and(|core| !core.backend.changes_unannounced(status)))
        };
        self.listener.as_ref().is_some_and(Listener::is_reliable)
            && self.failures == 0
            && self.parents.0.is_empty()
            && !self.units.is_empty()
            && self.units.values().all(|(_, report)| is_steady(report))
    }

    /// Acts on a report for each unit that has a scheduler job, and says whether any was news.
    fn hear(
        &mut self,
        core: &StoredJob,
        mut reports: impl Iterator<Item = Report>,
    ) -> Result<bool> {
        let (mut seen, mut is_news) = (Vec::new(), false);
        for (index, (queued, last)) in &self.units {
            let report = queued.as_ref().and_then(|_| reports.next()).unwrap_or(Report::Unseen);
            let is_alive = matches!(&report, Report::Known(status) if !matches!(status.phase, Phase::Ended(_)));
            is_news |= report != *last;
            // With ten thousand jobs in the queue, the folder is read only for those that have moved.
            if report == *last && is_alive && !self.has_deadline {
                continue;
            }
            let view = core.read_unit(*index)?;
            let now = core.scheduler_job(&view)?.map(|place| place.queued);
            let report = if now == *queued { report } else { Report::Unseen };
            seen.push(Observation { job: core, view, queued: now, report });
        }
        apply(&mut seen)?;
        let may_be_open = !self.units.is_empty() || self.failures > 0;
        for seen in seen {
            match seen.view.is_finished() {
                true => self.units.remove(&seen.view.index),
                false => self.units.insert(seen.view.index, (seen.queued, seen.report)),
            };
        }
        if may_be_open && self.units.is_empty() && core.is_packed() {
            // The last worker may have died between its own outcome and that of its pass.
            let passes = core.packed().runs()?.to_vec();
            passes.iter().try_for_each(|pass| core.close_if_over(pass.workers.start))?;
        }
        self.check_parents(core)?;
        self.explain_hold(core);
        Ok(is_news)
    }

    fn check_parents(&mut self, core: &StoredJob) -> Result<()> {
        let (began, (parents, due)) = (Instant::now(), &mut self.parents);
        if parents.is_empty() || began < *due {
            return Ok(());
        }
        let is_waiting = |report: &Report| matches!(report, Report::Known(status) if matches!(status.phase, Phase::Pending | Phase::Held));
        let waiting = self.units.iter().filter(|(_, (_, report))| is_waiting(report));
        let waiting: Vec<u64> = waiting.map(|(index, _)| *index).collect();
        if !waiting.is_empty() {
            core.fail_if_orphaned(&waiting, parents)?;
            *due = began + (began.elapsed() * 300).clamp(PARENTS_EVERY, PARENTS_EVERY * 60);
        }
        Ok(())
    }

    fn explain_hold(&mut self, core: &StoredJob) {
        let held = self.units.values().find_map(|(_, report)| match report {
            Report::Known(status) if status.phase == Phase::Held => Some(status),
            _ => None,
        });
        match held {
            Some(status) if !self.has_explained_hold && core.tending.waiters.load(SeqCst) > 0 => {
                let reason = status.reason.as_ref().unwrap_or(&status.state);
                sendoff_store::warn!(
                    "job {} is held ({reason}), and will not start until it is released",
                    core.id(None)
                );
                self.has_explained_hold = true;
            }
            Some(_) => {}
            // A scheduler that did not answer has not released it.
            None if self.units.values().any(|(_, report)| *report == Report::Unseen) => {}
            None => self.has_explained_hold = false,
        }
    }

    fn record(&mut self, core: &StoredJob, result: Result<()>) {
        self.failures = if result.is_ok() { 0 } else { self.failures + 1 };
        *lock(&core.tending.fault) =
            result.err().filter(|_| self.failures >= FAILURES_BEFORE_FAULT);
    }

    /// Lets go of a job that has finished and that nobody waits for.
    fn is_wanted(&self) -> bool {
        let Some(core) = self.core.upgrade() else { return false };
        if self.failures > 0 || !self.units.is_empty() {
            return true;
        }
        core.tending.is_enrolled.store(false, SeqCst);
        let is_restarted = core.epoch().ok() != self.epoch;
        (is_restarted || core.tending.waiters.load(SeqCst) > 0)
            && !core.tending.is_enrolled.swap(true, SeqCst)
    }
}

/// The jobs of one back end.
struct Group {
    backend: Arc<dyn Backend>,
    wards: Vec<Ward>,
    asked: Option<(Instant, Duration)>,
    stirred: Instant,
}

impl Group {
    fn due_in(&self) -> Duration {
        let Some((asked, cost)) = self.asked else { return Duration::ZERO };
        let pace = self.backend.pace();
        let has_deadline = self.wards.iter().any(|ward| ward.has_deadline);
        let quiet = asked.saturating_duration_since(self.stirred);
        let units: usize = self.wards.iter().map(|ward| ward.units.len()).sum();
        let for_size = QUIET_PER_UNIT.mul_f64(units as f64).min(LONGEST_QUIET);
        let backoff = match has_deadline {
            true => pace,
            false if self.wards.iter().any(Ward::has_question) => pace.max(for_size),
            false if asked > self.stirred && self.wards.iter().all(Ward::is_at_rest) => BACKSTOP,
            false => (quiet / 8).clamp(pace, pace * MOST_BACKOFF).max(for_size),
        };
        backoff.max((cost * 10).min(Duration::from_secs(30))).saturating_sub(asked.elapsed())
    }

    fn listen(&mut self) {
        for ward in &mut self.wards {
            if ward.listener.as_ref().is_some_and(Listener::has_news)
                && let Some(core) = ward.core.upgrade()
            {
                ward.listen(&core);
            }
        }
    }

    fn round(&mut self) {
        let (began, mut ready) = (Instant::now(), Vec::new());
        for ward in &mut self.wards {
            let Some(core) = ward.core.upgrade() else { continue };
            match ward.prepare(&core) {
                Ok(()) => ready.push((ward, core)),
                failed => ward.record(&core, failed),
            }
        }
        let mut is_fresh = false;
        for (ward, core) in &mut ready {
            ward.listen(core);
            is_fresh |= ward.has_question();
            ward.listener.iter_mut().for_each(|listener| listener.has_question = false);
        }
        let placed = |ward: &Ward| {
            ward.units.values().filter_map(|(queued, _)| queued.clone()).collect::<Vec<_>>()
        };
        let jobs: Vec<Queued> = ready.iter().flat_map(|(ward, _)| placed(ward)).collect();
        let answer =
            if jobs.is_empty() { Ok(Vec::new()) } else { self.backend.query(&jobs, is_fresh) };
        let answer = answer
            .inspect_err(|error| sendoff_store::warn!("keeping the last known states: {error}"));
        let full =
            answer.as_ref().err().filter(|error| sendoff_store::error::is_full(error)).cloned();
        let mut reports = answer.unwrap_or_default().into_iter();
        let mut is_news = false;
        for (ward, core) in ready {
            let count = ward.units.values().filter(|(queued, _)| queued.is_some()).count();
            let own: Vec<Report> = reports.by_ref().take(count).collect();
            let heard = ward.hear(&core, own.into_iter()).map(|news| is_news |= news);
            ward.record(&core, full.clone().map_or(heard, Err));
        }
        self.wards.retain(Ward::is_wanted);
        if is_news {
            self.stirred = Instant::now();
            changed();
        }
        self.asked = Some((Instant::now(), began.elapsed()));
    }
}

fn tend() {
    let mut groups: HashMap<usize, Group> = HashMap::new();
    loop {
        let now = Instant::now();
        for core in std::mem::take(&mut *lock(&NEWCOMERS)).iter().filter_map(Weak::upgrade) {
            let backend = core.backend.clone();
            // A job that has just been submitted has nothing to report yet.
            let asked = (core.tending.waiters.load(SeqCst) == 0).then_some((now, Duration::ZERO));
            let key = Arc::as_ptr(&backend).addr();
            let group = groups.entry(key).or_insert(Group {
                backend,
                wards: Vec::new(),
                asked,
                stirred: now,
            });
            let listener = Listener::of(&core, || TENDER.wake());
            let (core, units) = (Arc::downgrade(&core), BTreeMap::new());
            group.wards.push(Ward {
                core,
                epoch: None,
                units,
                has_deadline: false,
                parents: (HashSet::new(), now),
                failures: 0,
                has_explained_hold: false,
                listener,
            });
            group.stirred = now;
        }
        let is_hurried = IS_HURRIED.swap(false, SeqCst);
        for group in groups.values_mut() {
            if is_hurried {
                group.stirred = now;
            }
            group.listen();
            if group.due_in().is_zero() {
                group.round();
            }
        }
        groups.retain(|_, group| !group.wards.is_empty());
        match groups.values().map(Group::due_in).min() {
            Some(pause) => std::thread::park_timeout(pause),
            None => std::thread::park(),
        }
    }
}
