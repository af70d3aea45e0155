//! The threads that reconcile this process's unfinished jobs in the background.
//!
//! Each back end has one, which asks about all of its jobs in one query. So a scheduler that hangs
//! delays neither another's jobs nor any result, which waiters read from the folder themselves.

use std::{
    collections::{BTreeMap, HashMap},
    iter::repeat,
    sync::{Arc, Mutex, OnceLock, Weak},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use sendoff_backend::{Backend, local};
use sendoff_store::{Error, Result, error, files::Pace, lock};

use super::{
    round::{reconcile, warn_if_unanswered},
    tracked_job::TrackedJob,
};
use crate::{StoredJob, threads};

/// While nothing changes, a scheduler is asked up to this many times less often than it may be.
const MOST_BACKOFF: u32 = 6;

/// A listing costs the controller and this process by the row, so long ones are asked for rarely.
const PAUSE_PER_UNIT: Duration = Duration::from_millis(4);
const LONGEST_PAUSE_FOR_SIZE: Duration = Duration::from_secs(60);

/// The pause while notifications tell of changes. A scheduler remembers an ended job for longer.
const PAUSE_WITH_NOTIFICATIONS: Duration = Duration::from_secs(120);

/// What other threads hand to one poller.
struct PollerInbox {
    thread: Thread,
    new_jobs: Vec<Weak<StoredJob>>,
    expects_change: bool,
}

/// The running pollers, by the address of their back end.
static POLLERS: Mutex<BTreeMap<usize, PollerInbox>> = Mutex::new(BTreeMap::new());

static ON_CHANGE: OnceLock<fn()> = OnceLock::new();

/// Has `wake` called whenever this process changes a job, or hears from a scheduler that one has changed.
pub fn on_change(wake: fn()) {
    ON_CHANGE.get_or_init(|| wake);
}

fn wake_waiters() {
    ON_CHANGE.get().inspect(|wake| wake());
}

fn wake_pollers() {
    lock(&POLLERS).values().for_each(|inbox| inbox.thread.unpark());
}

fn address(backend: &Arc<dyn Backend>) -> usize {
    Arc::as_ptr(backend).addr()
}

/// Exists while someone waits for a job. Inside a local job, it frees that job's CPUs meanwhile.
pub struct Waiting {
    job: Arc<StoredJob>,
    _origins: Vec<Waiting>,
    _lent_cpus: Option<local::LentCpus>,
}

impl Drop for Waiting {
    fn drop(&mut self) {
        lock(&self.job.polling).waiters -= 1;
    }
}

impl StoredJob {
    /// Has the job reconciled in the background, until it has finished or is dropped.
    pub(crate) fn track(self: &Arc<Self>) {
        self.other_origins().into_iter().flatten().for_each(StoredJob::track_own_units);
        self.track_own_units();
    }

    fn track_own_units(self: &Arc<Self>) {
        let (was_tracked, is_awaited) = {
            let mut polling = lock(&self.polling);
            (std::mem::replace(&mut polling.is_tracked, true), polling.waiters > 0)
        };
        if was_tracked {
            return;
        }
        let mut pollers = lock(&POLLERS);
        let inbox = pollers.entry(address(&self.backend)).or_insert_with(|| {
            let backend = self.backend.clone();
            let thread = threads::spawn("sendoff-poller", move || Poller::run(backend, is_awaited));
            PollerInbox { thread, new_jobs: Vec::new(), expects_change: false }
        });
        inbox.new_jobs.push(Arc::downgrade(self));
        inbox.thread.unpark();
    }

    pub fn begin_waiting(self: &Arc<Self>) -> Waiting {
        let wait = |job: &Arc<Self>, _origins, _lent_cpus| {
            lock(&job.polling).waiters += 1;
            job.track_own_units();
            Waiting { job: job.clone(), _origins, _lent_cpus }
        };
        let origins = self.other_origins().into_iter().flatten();
        wait(
            self,
            origins.map(|origin| wait(origin, Vec::new(), None)).collect(),
            local::lend_slot(),
        )
    }

    /// Ends the poller's back-off and wakes waiters, since this process has just controlled the job.
    pub(crate) fn expect_change(&self) {
        if let Some(inbox) = lock(&POLLERS).get_mut(&address(&self.backend)) {
            inbox.expects_change = true;
            inbox.thread.unpark();
        }
        wake_waiters();
    }
}

struct Poller {
    backend: Arc<dyn Backend>,
    jobs: Vec<TrackedJob>,
    /// When the last round ended, and how long it took.
    last_round: Option<(Instant, Duration)>,
    last_change: Instant,
    /// Counts the calls of a file server, and gives the pause that the last round calls for.
    load: (Pace, Duration),
}

impl Poller {
    fn run(backend: Arc<dyn Backend>, is_awaited: bool) {
        let now = Instant::now();
        // A job that has just been submitted has nothing to report yet, so it counts as asked about.
        let last_round = (!is_awaited).then_some((now, Duration::ZERO));
        let mut poller = Self {
            backend,
            jobs: Vec::new(),
            last_round,
            last_change: now,
            load: Default::default(),
        };
        while poller.read_inbox() {
            // A panic, as in a user's logger, must end the waits with an error and not leave them hanging.
            match threads::contain(|| poller.step()) {
                Ok(pause) if !poller.jobs.is_empty() => thread::park_timeout(pause),
                Ok(_) => {}
                Err(error) => poller.report_panic(error),
            }
        }
    }

    /// Takes on new jobs. If there are no jobs at all, it removes the inbox and returns false.
    fn read_inbox(&mut self) -> bool {
        let mut pollers = lock(&POLLERS);
        let Some(inbox) = pollers.get_mut(&address(&self.backend)) else { return false };
        let new_jobs = std::mem::take(&mut inbox.new_jobs);
        if std::mem::take(&mut inbox.expects_change) || !new_jobs.is_empty() {
            self.last_change = Instant::now();
        }
        if new_jobs.is_empty() && self.jobs.is_empty() {
            pollers.remove(&address(&self.backend));
            return false;
        }
        drop(pollers);
        let new_jobs = new_jobs.iter().filter_map(Weak::upgrade);
        self.jobs.extend(new_jobs.map(|job| TrackedJob::new(&job, wake_pollers)));
        true
    }

    /// Does what is due, and gives the time until the next round.
    fn step(&mut self) -> Duration {
        if self.jobs.iter_mut().fold(false, |has_news, job| job.read_notifications() | has_news) {
            wake_waiters();
        }
        if self.due_in().is_zero() {
            self.round();
        }
        self.due_in()
    }

    fn due_in(&self) -> Duration {
        let Some((ended, cost)) = self.last_round else { return Duration::ZERO };
        let (pace, units) = (self.backend.pace(), || self.jobs.iter().flat_map(|job| &job.units));
        let count: usize = self.jobs.iter().map(|job| job.units.len()).sum();
        let for_size = PAUSE_PER_UNIT.mul_f64(count as f64).min(LONGEST_PAUSE_FOR_SIZE);
        let pause = if units().any(|unit| unit.has_deadline) {
            pace
        } else if self.jobs.iter().any(TrackedJob::needs_query) {
            pace.max(for_size)
        } else if ended > self.last_change && self.jobs.iter().all(TrackedJob::is_at_rest) {
            PAUSE_WITH_NOTIFICATIONS
        } else {
            let unchanged_for = ended.saturating_duration_since(self.last_change);
            (unchanged_for / 8).clamp(pace, pace * MOST_BACKOFF).max(for_size)
        };
        // A slow scheduler is kept busy for no more than a tenth of the time.
        pause
            .max((cost * 10).max(self.load.1).min(Duration::from_secs(30)))
            .saturating_sub(ended.elapsed())
    }

    fn round(&mut self) {
        let (began, mut ready, mut fresh) = (Instant::now(), Vec::new(), false);
        for tracked in &mut self.jobs {
            let Some(job) = tracked.job.upgrade() else { continue };
            if let Some(listener) = &mut tracked.listener {
                fresh |= std::mem::take(&mut listener.needs_query);
            }
            match tracked.before_round(&job) {
                Ok(()) => ready.push((job, tracked)),
                failed => tracked.publish_errors(&job, failed),
            }
        }
        let units =
            ready.iter_mut().flat_map(|(job, tracked)| repeat(&**job).zip(&mut tracked.units));
        let answered = reconcile(units.collect(), fresh);
        // The local back end keeps its queue in the folder, so on a full disk no job can end.
        let disk_full = answered.clone().err().filter(error::is_full);
        warn_if_unanswered(answered);
        let mut has_changed = false;
        for (job, tracked) in ready {
            has_changed |= tracked.units.iter().any(|unit| unit.has_changed || unit.is_finished());
            let result: Result<()> = tracked.after_round(&job);
            tracked.publish_errors(&job, disk_full.clone().map_or(result, Err));
        }
        self.track_parents();
        self.jobs.retain(TrackedJob::stays_tracked);
        if has_changed {
            self.last_change = Instant::now();
            wake_waiters();
        }
        self.last_round = Some((Instant::now(), began.elapsed()));
        self.load.1 = self.load.0.pause();
    }

    /// Tracks the parents of waiting jobs, each once. Otherwise nobody might enforce a parent's
    /// `max_pending`, and its child would wait for ever.
    fn track_parents(&mut self) {
        if self.jobs.iter().all(|tracked| tracked.parents_to_track.is_empty()) {
            return;
        }
        let jobs = self.jobs.iter().filter_map(|tracked| tracked.job.upgrade());
        let mut opened: HashMap<_, _> = jobs.map(|job| (job.dir().to_owned(), Some(job))).collect();
        for tracked in &mut self.jobs {
            let Some(job) = tracked.job.upgrade() else { continue };
            for id in tracked.parents_to_track.drain() {
                // The child itself reports a parent that is missing or damaged.
                let open = || StoredJob::open(&job.folder, id).ok().map(Arc::new);
                if let Some(parent) = opened.entry(job.folder.job_dir(id)).or_insert_with(open) {
                    parent.track();
                    tracked.tracked_parents.insert(id, parent.clone());
                }
            }
        }
    }

    fn report_panic(&mut self, error: Error) {
        for tracked in &mut self.jobs {
            if let Some(job) = tracked.job.upgrade() {
                tracked.publish_errors(&job, Err(error.clone()));
            }
        }
        thread::sleep(self.backend.pace());
    }
}
