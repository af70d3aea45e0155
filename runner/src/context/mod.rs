//! What a task knows of its job, and how it keeps its progress.

mod lockstep;
mod metrics;
mod reports;
mod shared;
mod testing;

use std::{
    fmt,
    path::PathBuf,
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use sendoff_job::{StoredJob, environment::copy_tree};
use sendoff_store::{Error, JobId, PoolDir, Result, Sealed, TypedError, Unit, err, files, lock};
use serde::{Serialize, de::DeserializeOwned};

pub use shared::Shared;
pub use testing::TestContext;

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
    place: Place,
}

/// Where a task keeps its files.
enum Place {
    Job,
    /// The context's `index` is then the call's number.
    Pool(Arc<PoolDir>),
    /// A test or a debugger has a folder of its own, and starts from what the job has.
    Apart(Unit),
}

/// The error with which a task prunes itself.
#[derive(Debug)]
pub(crate) struct Pruned;

impl fmt::Display for Pruned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the task pruned itself")
    }
}

impl std::error::Error for Pruned {}

impl Context {
    pub(crate) fn new(shared: &Arc<Shared>) -> Self {
        let (attention, index) = (shared.attention.clone(), shared.setup.unit);
        let (attempt, generation) = (shared.setup.attempt.number, shared.setup.attempt.generation);
        Self { attention, shared: shared.clone(), index, attempt, generation, place: Place::Job }
    }

    pub(crate) fn apart(shared: &Arc<Shared>, unit: Unit) -> Self {
        Self { place: Place::Apart(unit), ..Self::new(shared) }
    }

    pub(crate) fn unit(&self) -> Unit {
        match &self.place {
            Place::Job => self.shared.job.item(self.index),
            Place::Pool(pool) => pool.call(self.index),
            Place::Apart(unit) => unit.clone(),
        }
    }

    /// The folders whose saved state the task starts from while it has none of its own, the best first.
    /// Each comes with its generation.
    fn sources(&self) -> Result<Vec<(Unit, u32)>> {
        let job = &self.shared.job;
        let of_the_job =
            matches!(self.place, Place::Apart(_)).then(|| (job.item(self.index), self.generation));
        Ok(of_the_job.into_iter().chain(sources(job, self.index, self.generation)?).collect())
    }

    /// The checkpoint that the task resumes from, with the folder and the generation that have it.
    fn checkpoint_to_restore(&self) -> Result<Option<(PathBuf, Unit, u32)>> {
        let find = |(unit, generation): (Unit, u32)| {
            let path = unit.checkpoints(generation).to_restore(self.rank(), self.world_size());
            path.map(|path| Some((path?, unit, generation))).transpose()
        };
        match find((self.unit(), self.generation)) {
            None => self.sources()?.into_iter().find_map(find),
            own => own,
        }
        .transpose()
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
        let is_a_copy = self.generation == 1 && self.shared.job.may_resume()
            || matches!(self.place, Place::Apart(_));
        let sources = if is_a_copy { self.sources()? } else { Vec::new() };
        make_work_dir(&self.unit(), self.generation, &sources, (self.attempt, self.rank()))
    }

    /// Reports that `done` of `total` steps are done. It is cheap; rank 0's reports are shown.
    pub fn progress(&self, done: u64, total: u64) {
        if self.rank() == 0 {
            self.shared.report_progress(|| self.unit(), self.index, done, total);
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
        let Some((path, ..)) = self.checkpoint_to_restore()? else { return Ok(None) };
        let file = Sealed::open(&path)?;
        if file.label.metrics_bytes.is_some() {
            // Its next checkpoint has to keep the earlier metrics, even if it reports none before that.
            let _ = self.with_metrics(|_| Ok(()));
        }
        file.decode().map(Some)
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
            self.shared.was_told_to_stop.store(true, Ordering::SeqCst);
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

    /// The error with which a task gives itself up for good: `return Err(ctx.prune())`.
    ///
    /// It is then pruned, as by `Job::prune`. In a pool, the call fails with `Failure::Pruned`.
    pub fn prune(&self) -> anyhow::Error {
        Pruned.into()
    }
}

/// The context of a pool's call. This and [`shared`] are free functions to stay out of the public API.
pub fn of_call(shared: &Arc<Shared>, pool: &Arc<PoolDir>, call: u64, attempt: u32) -> Context {
    Context { index: call, attempt, place: Place::Pool(pool.clone()), ..Context::new(shared) }
}

/// The error of a type that the task has named, if its last call has returned one.
pub fn take_typed_error(context: &Context) -> Option<TypedError> {
    lock(&context.shared.typed_error).take()
}

pub fn shared(context: &Context) -> &Shared {
    &context.shared
}

/// The other jobs' items that an item starts from. Under a cache, one that is restarted anew has none.
pub(crate) fn sources(job: &StoredJob, item: u64, generation: u32) -> Result<Vec<(Unit, u32)>> {
    let has_any = job.may_resume() && (generation == 1 || job.spec.cache.is_none());
    if has_any { job.resume_sources(item) } else { Ok(Vec::new()) }
}

/// Makes an item's own folder, as a copy of the first that `sources` have.
pub(crate) fn make_work_dir(
    unit: &Unit,
    generation: u32,
    sources: &[(Unit, u32)],
    (attempt, rank): (u32, u32),
) -> Result<PathBuf> {
    let dir = unit.work_dir(generation);
    let mut theirs = sources.iter().map(|(source, generation)| source.work_dir(*generation));
    if !sources.is_empty()
        && !files::exists(&dir)?
        && let Some(source) = theirs.find(|dir| files::exists(dir).unwrap_or(true))
    {
        files::refresh_tree(&source);
        let copy = unit.work_dir_copy(attempt, rank);
        copy_tree(&source, &copy, &mut Vec::new())?;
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
