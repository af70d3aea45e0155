//! What a task knows of its job, and how it keeps its progress.

mod lockstep;
mod shared;

use std::{
    fmt,
    path::PathBuf,
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use sendoff_job::{StoredJob, environment::copy_tree};
use sendoff_store::{Error, JobId, PoolDir, Result, Sealed, Unit, err, files, lock};
use serde::{Serialize, de::DeserializeOwned};

pub use shared::Shared;

/// A task's view of its job: where it runs, how long it has, and its checkpoints.
///
/// A task is *resumable* once it calls [`restore`](Self::restore), [`checkpoint`](Self::checkpoint)
/// or [`save`](Self::save).
pub struct Context {
    /// A copy of `shared.attention`, so that the quick path follows one pointer.
    attention: Arc<AtomicBool>,
    pub(crate) shared: Arc<Shared>,
    pub(crate) index: u64,
    pub(crate) attempt: u32,
    pub(crate) generation: u32,
    /// In a pool, where the calls keep their files; `index` is then the call's number.
    pool: Option<Arc<PoolDir>>,
}

impl Context {
    pub(crate) fn new(shared: &Arc<Shared>) -> Self {
        let (attention, index) = (shared.attention.clone(), shared.setup.unit);
        let (attempt, generation) = (shared.setup.attempt.number, shared.setup.attempt.generation);
        Self { attention, shared: shared.clone(), index, attempt, generation, pool: None }
    }

    pub(crate) fn unit(&self) -> Unit {
        match &self.pool {
            Some(pool) => pool.call(self.index),
            None => self.shared.job.item(self.index),
        }
    }

    /// The id of this job, or of this item of an array.
    pub fn job_id(&self) -> JobId {
        self.shared.job.item_id(self.index)
    }

    /// How many times the task has been started, this one included: 1 at first.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// This process's number in the job, from 0.
    pub fn rank(&self) -> u32 {
        self.shared.setup.rank.rank
    }

    /// This process's number on its node, from 0.
    pub fn local_rank(&self) -> u32 {
        self.shared.setup.rank.local_rank
    }

    /// How many ranks the job has.
    pub fn world_size(&self) -> u32 {
        self.shared.setup.attempt.world_size
    }

    /// How many CPUs are this task's to use: those of its rank, or its share of a worker's.
    ///
    /// Where the scheduler does not confine a task, the machine shows more than that.
    pub fn cpus(&self) -> u32 {
        self.shared.setup.cpus
    }

    /// Which of the job's components this rank is in, from 0. A job without components has only 0.
    pub fn component(&self) -> u32 {
        self.shared.setup.settings.component_of(self.rank()).0
    }

    /// This node's position in [`hosts`](Self::hosts).
    pub fn node_rank(&self) -> u32 {
        self.shared.setup.rank.node_rank
    }

    /// The scheduler's names for the job's nodes. Rank 0 is on the first.
    pub fn hosts(&self) -> &[String] {
        &self.shared.setup.attempt.hosts
    }

    /// Where the ranks meet: rank 0's host, and a port that was free there when the attempt began.
    ///
    /// Rank 0 passes it to `TcpListener::bind` and the others to `TcpStream::connect`.
    pub fn rendezvous(&self) -> (String, u16) {
        self.shared.setup.attempt.rendezvous.clone()
    }

    /// The time until this attempt's limit, or `None` if it has none.
    pub fn time_left(&self) -> Option<Duration> {
        self.shared.time_left()
    }

    /// A folder for the task's own files, which lasts across attempts and which all ranks share.
    ///
    /// If it cannot be made, using it gives the error.
    pub fn dir(&self) -> PathBuf {
        let dir = self.unit().work_dir(self.generation);
        // A task may call this at every step, which must not cost a file server anything.
        let mut made = lock(&self.shared.made_work_dir);
        let own = Some((dir.clone(), self.attempt));
        if *made != own && self.make_dir().is_ok() {
            *made = own;
        }
        dir
    }

    pub(crate) fn make_dir(&self) -> Result<PathBuf> {
        let (job, writer) = (&self.shared.job, (self.attempt, self.rank()));
        make_work_dir(job, (&self.unit(), self.index), self.generation, writer)
    }

    /// Reports that `done` of `total` steps are done. It is cheap; rank 0's reports are shown.
    pub fn progress(&self, done: u64, total: u64) {
        if self.rank() == 0 {
            self.shared.report_progress(self.index, done, total);
        }
    }

    /// Whether the job is being stopped.
    #[inline]
    pub fn interrupted(&self) -> bool {
        self.shared.is_stopping()
    }

    /// The state that was last saved, or `None` if there is none yet.
    ///
    /// # Errors
    ///
    /// If the checkpoint is damaged or does not decode as `T`. It stays as it is.
    pub fn restore<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.shared.become_resumable();
        let find = |unit: Unit, generation| {
            unit.checkpoints(generation).to_restore(self.rank(), self.world_size())
        };
        let mut path = find(self.unit(), self.generation)?;
        if path.is_none()
            && let Some((source, generation)) = self.shared.job.resume_source(self.index)?
        {
            path = find(source, generation)?;
        }
        path.map(|path| Sealed::open(&path)?.decode()).transpose()
    }

    /// Marks a point from which the task could resume. Unless a save is due, it costs one atomic load.
    ///
    /// It saves `state` every `checkpoint_interval`, and when the job is being stopped.
    ///
    /// # Errors
    ///
    /// If the job is being stopped, or the save fails. Pass the error up with `?`.
    #[inline]
    pub fn checkpoint<T: Serialize + ?Sized>(&self, state: &T) -> Result<()> {
        if self.attention.load(Ordering::Relaxed) { self.save_or_stop(state) } else { Ok(()) }
    }

    #[cold]
    fn save_or_stop<T: Serialize + ?Sized>(&self, state: &T) -> Result<()> {
        let action = self.shared.action();
        if action.save {
            self.save(state)?;
        }
        if action.stop {
            self.shared.await_other_ranks();
            return Err(stopped());
        }
        Ok(())
    }

    /// Saves `state` now, in place of the previous checkpoint.
    pub fn save<T: Serialize + ?Sized>(&self, state: &T) -> Result<()> {
        self.shared.become_resumable();
        let checkpoints = self.unit().checkpoints(self.generation);
        self.shared.save(&checkpoints, state)
    }

    /// The error with which a task stops early, to be started again: `return Err(ctx.stop())`.
    ///
    /// If the job was not being stopped, the requeue counts against `max_timeouts`.
    pub fn stop(&self) -> anyhow::Error {
        stopped().into()
    }
}

/// The context of a pool's call. This and [`shared`] are free functions to stay out of the public API.
pub fn of_call(shared: &Arc<Shared>, pool: &Arc<PoolDir>, call: u64, attempt: u32) -> Context {
    Context { index: call, attempt, pool: Some(pool.clone()), ..Context::new(shared) }
}

pub fn shared(context: &Context) -> &Shared {
    &context.shared
}

/// Makes an item's own folder, from that of `resume_from` if there is one.
pub(crate) fn make_work_dir(
    job: &StoredJob,
    (unit, index): (&Unit, u64),
    generation: u32,
    (attempt, rank): (u32, u32),
) -> Result<PathBuf> {
    let dir = unit.work_dir(generation);
    if generation == 1
        && let Some((source, generation)) = job.resume_source(index)?
        && files::exists(&source.work_dir(generation))?
        && !files::exists(&dir)?
    {
        files::refresh_tree(&source.work_dir(generation));
        let copy = unit.work_dir_copy(attempt, rank);
        copy_tree(&source.work_dir(generation), &copy, &mut Vec::new())?;
        if std::fs::rename(&copy, &dir).is_err() {
            // Another rank's copy came first.
            let _ = std::fs::remove_dir_all(&copy);
        }
    }
    files::make_dir(&dir)?;
    if attempt > 1 {
        // This host may remember the files as an earlier attempt here left them.
        files::refresh_tree(&dir);
    }
    Ok(dir)
}

fn stopped() -> Error {
    err!(Stopped, "the task stopped, to be started again")
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("job_id", &self.job_id())
            .field("attempt", &self.attempt)
            .field("rank", &self.rank())
            .finish_non_exhaustive()
    }
}
