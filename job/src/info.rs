//! What is known of a job.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use sendoff_backend::Options;
use sendoff_store::{Attempt, Failure, JobId, Metrics, Result, files};
use serde::{Deserialize, Serialize};

use crate::{Counts, State, UnitView, rfc3339};

/// A job, an item or an array at one moment. In JSON, times are RFC 3339 text and spans are seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Info {
    /// Its id.
    pub id: JobId,
    /// Its [`name`](Options::name).
    pub name: Option<String>,
    /// The key that it was submitted under.
    pub key: Option<String>,
    /// The name of the cache that it was submitted under.
    #[serde(default)]
    pub cache: Option<String>,
    /// How many of its items the cache had already, finished or under way.
    #[serde(default)]
    pub reused: usize,
    /// For a job or an item that is reused, the one that computes it. The other fields are of that one.
    #[serde(default)]
    pub origin: Option<JobId>,
    /// The back end's name.
    pub executor: String,
    /// For a command, its words; for an array of commands, those of the first.
    pub command: Option<Vec<String>>,
    /// Its state.
    pub state: State,
    /// Whether a parent has been restarted since its run began. For an array, whether that holds for any item.
    #[serde(default)]
    pub stale: bool,
    /// Why it has no result, once it has finished without one. For an array, that of the first such item.
    pub failure: Option<Failure>,
    /// If that is an exit code or a signal, the line of standard error that best explains it, such as
    /// `ValueError: diverged`. It is from the failed rank's last attempt. How it is chosen may change.
    #[serde(default)]
    pub error_line: Option<String>,
    /// If that is an error of a type that the task named with `fails_with`, the error as JSON.
    #[serde(default)]
    pub error: Option<serde_json::Value>,
    /// What went wrong in a task without failing it, such as a stop without a save.
    /// For an array, that of the first item that is found to have one, after the item's id.
    #[serde(default)]
    pub warning: Option<String>,
    /// For an array, how many items are in each state.
    pub counts: Option<Counts>,
    /// The scheduler's id for it.
    pub scheduler_id: Option<String>,
    /// The scheduler's own word for its state, while it has not finished.
    pub scheduler_state: Option<String>,
    /// The scheduler's reason, as for waiting.
    pub reason: Option<String>,
    /// The nodes of its latest attempt; for an array, those of all its scheduler jobs.
    pub nodes: Vec<String>,
    /// How many ranks it has.
    pub ranks: u32,
    /// The number of its run: 1, and one more for each restart. For an array, the highest of its items.
    pub run: u32,
    /// How often it has been started, in all runs; for an array, how often its scheduler jobs have.
    pub attempts: u32,
    /// When it was submitted.
    #[serde(with = "rfc3339")]
    pub submitted: SystemTime,
    /// When the run's first attempt began.
    #[serde(with = "rfc3339::option")]
    pub started: Option<SystemTime>,
    /// When the run ended.
    #[serde(with = "rfc3339::option")]
    pub ended: Option<SystemTime>,
    /// The time that the run's ended attempts took together.
    #[serde(with = "seconds")]
    pub run_time: Option<Duration>,
    /// The CPU time of the run's ended attempts, all ranks together.
    #[serde(with = "seconds")]
    pub cpu_time: Option<Duration>,
    /// The most memory, in bytes, that one process of an ended attempt of the run had.
    pub peak_memory: Option<u64>,
    /// What the task last reported.
    pub progress: Option<Progress>,
    /// The latest number under each name that the task has reported of late.
    #[serde(default)]
    pub metrics: Option<Metrics>,
    /// What a running job uses. For a packed item, that is what its worker does.
    #[serde(default)]
    pub usage: Option<Usage>,
    /// The options in force, without `env`, which may hold secrets.
    pub options: Options,
}

impl Info {
    /// Why the job is not running, in plain words and with the scheduler's own [`reason`](Self::reason).
    ///
    /// It is `None` unless the job is pending, held or suspended. The wording may change.
    pub fn explain_reason(&self) -> Option<String> {
        let otherwise = match self.state {
            State::Pending => "waiting in the queue",
            State::Held => "held; `sendoff release` lets it start",
            State::Suspended => "paused by the scheduler",
            _ => return None,
        };
        let explained = self.reason.as_deref().and_then(sendoff_backend::slurm::explain_reason);
        Some(explained.unwrap_or_else(|| otherwise.into()))
    }
}

/// What a task reported with `Context::progress`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The steps that are done.
    pub done: u64,
    /// All steps.
    pub total: u64,
}

/// What rank 0's processes used when they were last measured, which is up to a minute ago.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// How many CPUs they kept busy, on average since the measurement before.
    pub cpus: f64,
    /// The bytes that they had in RAM.
    pub memory: u64,
}

/// A free function, so that it stays out of the public API.
pub fn measured(cpus: f64, memory: u64) -> Usage {
    Usage { cpus, memory }
}

/// The file may be replaced or removed at any time, so an error means nothing.
pub(crate) fn usage(view: &UnitView) -> Option<Usage> {
    let read = || files::read(&view.unit.usage()).ok()?;
    serde_json::from_slice(&view.listing.has_usage().then(read)??).ok()
}

/// Where a job's files are. A file exists once something has been written to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Paths {
    /// The job's own folder.
    pub dir: PathBuf,
    /// Rank 0's standard output. A packed item shares it with others.
    pub stdout: PathBuf,
    /// Rank 0's standard error. A packed item shares it with others.
    pub stderr: PathBuf,
    /// The folder of `Context::dir` and `$SENDOFF_DIR`.
    pub work: PathBuf,
    /// The folder of its checkpoints.
    pub checkpoints: PathBuf,
    /// The script that the scheduler was last given.
    pub script: Option<PathBuf>,
    /// What the scheduler and the supervisor printed.
    pub scheduler_log: Option<PathBuf>,
}

/// Adds one unit's run, attempts, nodes, times and usage.
pub(crate) fn add_unit(info: &mut Info, view: &UnitView) -> Result<()> {
    let add =
        |sum: Option<Duration>, more: Duration| Some(sum.unwrap_or_default().saturating_add(more));
    (info.run, info.attempts) =
        (info.run.max(view.submission.run), info.attempts.saturating_add(view.attempts()));
    info.ended = info.ended.max(view.outcome()?.map(|outcome| outcome.time.into()));
    let mut attempts: Vec<Attempt> = view.all()?;
    attempts.retain(|attempt| attempt.run == view.submission.run);
    for attempt in &attempts {
        let began = SystemTime::from(attempt.time);
        info.started = Some(info.started.map_or(began, |started| started.min(began)));
        for rank in 0..attempt.world_size {
            let journal = view.journal_of_rank(attempt.number, rank)?;
            let Some((ended, _, usage)) = journal.end() else { continue };
            if rank == 0 {
                let took = SystemTime::from(ended).duration_since(began).unwrap_or_default();
                info.run_time = add(info.run_time, took);
            }
            if let Some(usage) = usage {
                info.cpu_time = add(info.cpu_time, usage.cpu_time);
                info.peak_memory = info.peak_memory.max(Some(usage.peak_memory));
            }
        }
    }
    if let Some(last) = attempts.pop() {
        info.ranks = last.world_size;
        info.nodes.extend(last.hosts);
    }
    Ok(())
}

mod seconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    pub fn serialize<S: Serializer>(span: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
        span.map(|span| span.as_secs_f64()).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
        let seconds = Option::deserialize(from)?;
        seconds.map(Duration::try_from_secs_f64).transpose().map_err(D::Error::custom)
    }
}
