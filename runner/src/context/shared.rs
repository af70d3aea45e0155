//! The state of a task's process, which its threads, its items and its signal handlers share.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use sendoff_job::StoredJob;
use sendoff_store::{Checkpoints, Label, Result, TypedError, Unit, lock, sealed};
use serde::Serialize;

use super::{
    lockstep::{CheckpointAction, Lockstep},
    metrics::MetricsWriter,
};
use crate::{FromTask, wire::TaskSetup};

const TICK: Duration = Duration::from_millis(250);
/// How long `time_left` waits for the supervisor to learn a limit that the user did not set.
const LIMIT_PATIENCE: Duration = Duration::from_secs(10);
/// On a file server, progress and metrics are written less and less often, down to this.
const LONGEST_PROGRESS_PAUSE: Duration = Duration::from_secs(30);

pub struct Shared {
    pub job: Arc<StoredJob>,
    pub setup: TaskSetup,
    /// True if the task's last error came from a closed connection.
    pub(crate) is_connection_lost: AtomicBool,
    /// The task's last error, if it is of a type that the task has named.
    pub(crate) typed_error: Mutex<Option<TypedError>>,
    /// True once `checkpoint` has told the task to stop.
    pub(crate) was_told_to_stop: AtomicBool,
    /// In a test, how many more calls of `checkpoint` it takes to stop the task; 0 for never.
    checkpoints_left: AtomicU64,
    /// It is made when the present item first needs it.
    pub(super) metrics: Mutex<Option<MetricsWriter>>,
    /// Whether `checkpoint` has anything to do or to find out.
    pub attention: Arc<AtomicBool>,
    pub stopping: Arc<AtomicBool>,
    is_save_due: AtomicBool,
    is_resumable: AtomicBool,
    /// How many saves there have been. Held while one is written.
    saves: Mutex<u64>,
    last_save: Mutex<Instant>,
    /// The outer `None` until the supervisor has said.
    deadline: Mutex<Option<Option<Instant>>>,
    deadline_known: Condvar,
    /// An item's folder and index, and its steps done and in all.
    progress: Mutex<Option<(Unit, u64, u64, u64)>>,
    progress_due: Mutex<Instant>,
    started: Instant,
    /// The work folder that was last made, and for which attempt.
    pub(super) made_work_dir: Mutex<Option<(std::path::PathBuf, u32)>>,
    lockstep: Option<Lockstep>,
    ticker: OnceLock<Option<Thread>>,
    tell: Box<dyn Fn(&FromTask) + Send + Sync>,
    this: Weak<Self>,
}

impl Shared {
    pub(crate) fn new(
        job: Arc<StoredJob>,
        setup: TaskSetup,
        tell: impl Fn(&FromTask) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let TaskSetup { unit, attempt, rank, .. } = &setup;
        let lockstep =
            (attempt.world_size > 1).then(|| Lockstep::new(job.item(*unit), attempt, rank.rank));
        let shared = Arc::new_cyclic(|this| Self {
            job,
            setup,
            is_connection_lost: Default::default(),
            typed_error: Mutex::default(),
            was_told_to_stop: Default::default(),
            checkpoints_left: Default::default(),
            metrics: Mutex::default(),
            // The first call has to say that the task is resumable.
            attention: Arc::new(AtomicBool::new(true)),
            stopping: Default::default(),
            is_save_due: Default::default(),
            is_resumable: Default::default(),
            saves: Mutex::new(0),
            last_save: Mutex::new(Instant::now()),
            deadline: Mutex::new(None),
            deadline_known: Condvar::new(),
            progress: Mutex::new(None),
            progress_due: Mutex::new(Instant::now()),
            started: Instant::now(),
            made_work_dir: Mutex::new(None),
            lockstep,
            ticker: OnceLock::new(),
            tell: Box::new(tell),
            this: this.clone(),
        });
        if shared.lockstep.is_some() {
            shared.ticker();
        }
        shared
    }

    pub fn tell(&self, message: &FromTask) {
        (self.tell)(message);
    }

    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.attention.store(true, SeqCst);
        self.wake_ticker();
    }

    pub(super) fn stop_at_checkpoint(&self, call: u64) {
        self.checkpoints_left.store(call.max(1), SeqCst);
        self.attention.store(true, SeqCst);
    }

    pub(crate) fn look_for_votes(&self) {
        self.lockstep.iter().for_each(Lockstep::expect_votes);
        self.wake_ticker();
    }

    fn wake_ticker(&self) {
        if let Some(Some(ticker)) = self.ticker.get() {
            ticker.unpark();
        }
    }

    pub fn set_time_left(&self, left: Option<Duration>) {
        *lock(&self.deadline) = Some(left.and_then(|left| Instant::now().checked_add(left)));
        self.deadline_known.notify_all();
    }

    pub(super) fn time_left(&self) -> Option<Duration> {
        let (at, is_unknown) = (lock(&self.deadline), |at: &mut Option<_>| at.is_none());
        let waited = self.deadline_known.wait_timeout_while(at, LIMIT_PATIENCE, is_unknown);
        let deadline = (*waited.unwrap_or_else(PoisonError::into_inner).0.get_or_insert(None))?;
        Some(deadline.saturating_duration_since(Instant::now()))
    }

    pub(super) fn become_resumable(&self) {
        if !self.is_resumable.swap(true, SeqCst) {
            self.tell(&FromTask::Resumable);
            self.ticker();
        }
    }

    pub(super) fn action(&self) -> CheckpointAction {
        self.become_resumable();
        if let Some(lockstep) = &self.lockstep {
            return lockstep.enter();
        }
        // Cleared before the flags are read, so that one set meanwhile is seen by the next call.
        self.attention.store(false, SeqCst);
        let calls_left =
            self.checkpoints_left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
        if calls_left == Ok(1) {
            self.stop();
        }
        let stop = self.is_stopping();
        if stop || calls_left.is_ok() {
            self.attention.store(true, SeqCst);
        }
        CheckpointAction { save: self.is_save_due.swap(false, SeqCst) || stop, stop }
    }

    pub(super) fn save<T: Serialize + ?Sized>(
        &self,
        checkpoints: &Checkpoints,
        state: &T,
    ) -> Result<()> {
        let mut saves = lock(&self.saves);
        // A save that fails uses up its number, or this rank's numbers would drift from the others'.
        *saves += 1;
        let number = match (&self.lockstep, self.job.is_packed()) {
            (Some(_), _) => (self.setup.attempt.number, *saves),
            (None, false) => (self.setup.attempt.number, 0),
            // The attempts of different workers have no order, so a packed item has one file.
            (None, true) => (0, 0),
        };
        let path = checkpoints.path(number, self.setup.rank.rank, self.setup.attempt.world_size);
        if *saves == 1 && number.0 > 1 {
            checkpoints.remove_torn_saves(number.0);
        }
        // The state matters more than the metrics, so without their length it is saved all the same.
        let metrics_bytes = lock(&self.metrics).as_mut().map(|it| it.sync().unwrap_or(u64::MAX));
        let label = Label { metrics_bytes, ..Label::of::<T>(self.job.spec.result.codec) };
        sealed::write_as(&path, &label, state)?;
        *lock(&self.last_save) = Instant::now();
        self.tell(&FromTask::Saved);
        checkpoints.prune(self.setup.rank.rank)
    }

    /// Keeps a rank that has saved from closing its sockets on one that has yet to.
    pub(super) fn await_other_ranks(&self) {
        if let Some(lockstep) = &self.lockstep {
            lockstep.await_save(*lock(&self.saves));
        }
    }

    /// Tells the other ranks that this one has finished.
    pub(crate) fn retire(&self) -> Result<()> {
        self.lockstep.as_ref().map_or(Ok(()), Lockstep::retire)
    }

    pub(super) fn report_progress(
        &self,
        unit: impl FnOnce() -> Unit,
        index: u64,
        done: u64,
        total: u64,
    ) {
        let mut progress = lock(&self.progress);
        let unit = progress.take().filter(|it| it.1 == index).map_or_else(unit, |it| it.0);
        *progress = Some((unit, index, done, total));
        self.ticker();
    }

    pub(crate) fn flush_metrics(&self) -> Result<()> {
        lock(&self.metrics).as_mut().map_or(Ok(()), MetricsWriter::flush)
    }

    /// Ends an item's metrics. With `may_attach` it gives the lines that have no file, and writes none.
    pub(crate) fn finish_metrics(&self, may_attach: bool) -> Option<Vec<u8>> {
        let mut writer = lock(&self.metrics).take()?;
        let lines = may_attach.then(|| writer.take_if_fileless()).flatten();
        let _ = writer.flush().inspect_err(sendoff_store::notice::log_error);
        lines
    }

    /// Failing to write the progress fails nothing.
    pub(crate) fn flush_progress(&self) {
        static WRITING: Mutex<()> = Mutex::new(());
        let _writing = lock(&WRITING);
        let Some((unit, _, done, total)) = lock(&self.progress).take() else { return };
        let _ = unit.write_progress(done, total);
    }

    /// Starts the thread that keeps time, if it is not running. It ends when the task has.
    pub(super) fn ticker(&self) {
        let (this, pause) = (self.this.clone(), TICK.min(self.setup.settings.checkpoint_every()));
        let keep_time = move || {
            thread::park_timeout(pause);
            while this.upgrade().map(|shared| shared.tick()).is_some() {
                thread::park_timeout(pause);
            }
        };
        self.ticker.get_or_init(|| {
            let ticker = thread::Builder::new().name("sendoff-ticker".into()).spawn(keep_time);
            Some(ticker.ok()?.thread().clone())
        });
    }

    fn tick(&self) {
        let is_due = lock(&self.last_save).elapsed() >= self.setup.settings.checkpoint_every();
        let is_taken_up = match &self.lockstep {
            Some(lockstep) => {
                lockstep.tick(is_due, self.is_stopping(), || self.tell(&FromTask::Voted))
            }
            // While a slow save is being written, the next is not yet due.
            None if is_due && self.saves.try_lock().is_ok() => {
                self.is_save_due.store(true, SeqCst);
                self.attention.store(true, SeqCst);
                true
            }
            None => false,
        };
        if is_taken_up {
            *lock(&self.last_save) = Instant::now();
        }
        let mut due = lock(&self.progress_due);
        let has_metrics = || lock(&self.metrics).as_ref().is_some_and(MetricsWriter::has_pending);
        if (*due <= Instant::now() || self.is_stopping())
            && (lock(&self.progress).is_some() || has_metrics())
        {
            self.flush_progress();
            let _ = self.flush_metrics();
            if self.job.folder.is_shared() {
                *due = Instant::now() + (self.started.elapsed() / 4).min(LONGEST_PROGRESS_PAUSE);
            }
        }
    }
}
