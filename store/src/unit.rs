//! The folder of a *unit*: what one scheduler job runs. That is a job, an array's item or a worker.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Checkpoints, Ending, Failure, HooksDir, IoContext, Result, files, process::host};

/// Which submission may start the unit. Each new one, for a restart or in place of a requeue,
/// takes the next number; number 0 is implied by the job's description.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Submission {
    pub run: u32,
    /// The run that began the checkpoints in use: a completed job restarts without any.
    #[serde(rename = "life")]
    pub generation: u32,
    pub batch: String,
    /// The unit's position among the batch's.
    pub position: u64,
    pub time: Timestamp,
    /// The number of the last attempt before it.
    pub after_attempt: u32,
}

impl Submission {
    /// Submission number 0, which has no file.
    pub fn first(batch: &str, position: u64, time: Timestamp) -> Self {
        Self { run: 1, generation: 1, batch: batch.to_owned(), position, time, after_attempt: 0 }
    }
}

/// One start of the unit. Attempts are numbered from 1, through all runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub run: u32,
    #[serde(rename = "life")]
    pub generation: u32,
    #[serde(rename = "ticket")]
    pub submission: u32,
    pub scheduler_id: String,
    pub cluster: Option<String>,
    /// The file name of the script that the scheduler was given.
    pub script: String,
    /// How often the scheduler had requeued that job.
    pub restarts: u32,
    pub hosts: Vec<String>,
    pub world_size: u32,
    /// The host and port at which ranks meet.
    pub rendezvous: (String, u16),
    /// The UDP port on that host at which the ranks' supervisors wake each other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link: Option<u16>,
    pub time: Timestamp,
}

/// How a run ended. The first one committed stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// The run's last attempt, if it had one. A completed run's results are that attempt's.
    pub attempt: Option<u32>,
    /// `None` if the run completed.
    pub failure: Option<Failure>,
    /// The rank that the failure came from, and its node.
    pub rank: u32,
    pub node: Option<String>,
    pub time: Timestamp,
}

/// The first rank of an attempt that ended without a result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FirstRankExit {
    pub rank: u32,
    pub node: String,
    pub ending: Ending,
}

/// A waiting unit was held, released or requeued. They are numbered, so that two watchers record one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub held: bool,
    pub reason: Option<String>,
    #[serde(rename = "ticket")]
    pub submission: u32,
    pub after_attempt: u32,
    /// How often the scheduler had requeued the job, if it said.
    pub restarts: Option<u32>,
    /// It was done to this item, and not to its array.
    #[serde(default)]
    pub is_alone: bool,
    pub time: Timestamp,
}

impl Hold {
    /// Whether it was recorded in the wait that followed this attempt, under this submission.
    pub fn is_of(&self, submission: u32, after_attempt: u32) -> bool {
        (self.submission, self.after_attempt) == (submission, after_attempt)
    }
}

/// A user's requeue that the scheduler refused, which the attempt's supervisor carries out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequeueRequest {
    pub hold: bool,
}

/// What the scheduler told rank 0 of the attempt's time limit, so that the others need not ask.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    pub limit: Option<Duration>,
    /// What was left of it when rank 0's supervisor started.
    pub left: Option<Duration>,
}

/// Why a run must not go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopMarker {
    Cancelled,
    PendingTooLong,
}

impl StopMarker {
    fn name(self, run: u32) -> String {
        match self {
            Self::Cancelled => format!("cancelled.{run}"),
            Self::PendingTooLong => format!("expired.{run}"),
        }
    }
}

impl From<StopMarker> for Failure {
    fn from(marker: StopMarker) -> Self {
        match marker {
            StopMarker::Cancelled => Self::Cancelled,
            StopMarker::PendingTooLong => Self::PendingTooLong,
        }
    }
}

/// A condition of a unit whose start each host records, since hosts' clocks cannot be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstSeen {
    /// Its scheduler job waits in the queue.
    Pending,
    /// Its scheduler job has ended, and no outcome shows.
    Ended,
}

/// Standard output or standard error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

impl Stream {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

/// A kind of JSON file of which a unit has a numbered series, each taken by an exclusive create.
pub trait Numbered: Serialize + serde::de::DeserializeOwned {
    const NAME: &str;
}

impl Numbered for Submission {
    const NAME: &str = "ticket";
}

impl Numbered for Attempt {
    const NAME: &str = "attempt";
}

/// Numbered by run.
impl Numbered for Outcome {
    const NAME: &str = "outcome";
}

/// Numbered by attempt.
impl Numbered for FirstRankExit {
    const NAME: &str = "halt";
}

impl Numbered for Hold {
    const NAME: &str = "hold";
}

/// Numbered by attempt.
impl Numbered for RequeueRequest {
    const NAME: &str = "recall";
}

/// Numbered by attempt.
impl Numbered for Limit {
    const NAME: &str = "limit";
}

/// The scheduler started a run again after its outcome. Nothing ran.
#[derive(Debug, Serialize, Deserialize)]
pub struct Replay {
    pub run: u32,
    pub time: Timestamp,
}

impl Numbered for Replay {
    const NAME: &str = "replay";
}

const RESUMABLE: &str = "resumable";
const WARNING: &str = "warning";
pub const BASH_START_FILE: &str = "sendoff-shield.sh";

#[derive(Clone, Debug)]
pub struct Unit {
    dir: PathBuf,
}

impl Unit {
    pub fn at(dir: PathBuf) -> Self {
        Self { dir }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn list(&self) -> Result<Listing> {
        files::list(&self.dir).map(Listing)
    }

    pub fn path<T: Numbered>(&self, number: u32) -> PathBuf {
        self.dir.join(format!("{}.{number}.json", T::NAME))
    }

    pub fn read<T: Numbered>(&self, number: u32) -> Result<T> {
        files::expect_record(&self.path::<T>(number))
    }

    /// Writes the record unless that number is taken, and says whether it did.
    pub fn claim<T: Numbered>(&self, number: u32, record: &T) -> Result<bool> {
        files::claim_record(&self.path::<T>(number), record)
    }

    pub fn mark_stopped(&self, run: u32, marker: StopMarker) -> Result<()> {
        files::touch(&self.dir.join(marker.name(run)))
    }

    pub fn mark_cancelled_alone(&self, run: u32) -> Result<()> {
        files::touch(&self.dir.join(format!("alone.{run}")))
    }

    /// True for the first rank of the attempt that calls it, which then says how the attempt ended.
    pub fn claim_exiting(&self, attempt: u32, rank: u32) -> Result<bool> {
        files::claim_json(&self.dir.join(format!("halting.{attempt}")), &rank)
    }

    /// True for the first rank of the attempt that calls it, which a rank does when it panics.
    pub fn claim_first_panic(&self, attempt: u32, rank: u32) -> Result<bool> {
        files::claim_json(&self.dir.join(format!("panic.{attempt}.json")), &rank)
    }

    pub fn mark_resumable(&self) -> Result<()> {
        files::touch(&self.dir.join(RESUMABLE))
    }

    fn seen_as(&self, seen_as: FirstSeen, submission: u32) -> PathBuf {
        let what = if seen_as == FirstSeen::Pending { "pending" } else { "ended" };
        self.dir.join(format!("seen-{what}.{submission}.{}.json", host()))
    }

    pub fn mark_seen(&self, seen_as: FirstSeen, submission: u32) -> Result<()> {
        files::claim_json(&self.seen_as(seen_as, submission), &Timestamp::now()).map(drop)
    }

    /// The time since this host first called [`mark_seen`](Self::mark_seen), if it has.
    pub fn since_first_seen(
        &self,
        seen_as: FirstSeen,
        submission: u32,
    ) -> Result<Option<Duration>> {
        let first: Option<Timestamp> = files::read_json(&self.seen_as(seen_as, submission))?;
        Ok(first.map(|first| SystemTime::from(first).elapsed().unwrap_or_default()))
    }

    pub fn result(&self, attempt: u32, rank: u32) -> PathBuf {
        self.dir.join(result_name(attempt, rank))
    }

    pub fn journal(&self, attempt: u32, rank: u32) -> PathBuf {
        self.dir.join(format!("journal.{attempt}.{rank}.jsonl"))
    }

    pub fn log(&self, stream: Stream, rank: u32) -> PathBuf {
        self.dir.join(log_name(stream, rank))
    }

    /// Removes the logs and the work folder that hold nothing, since a quota counts them.
    pub fn remove_empty(&self, generation: u32, listing: &Listing) {
        for log in [Stream::Stdout, Stream::Stderr].map(|stream| self.log(stream, 0)) {
            if files::metadata(&log).is_ok_and(|found| found.is_some_and(|found| found.len() == 0))
            {
                let _ = fs::remove_file(log);
            }
        }
        if listing.0.contains(&files::name_of(&self.work_dir(generation))) {
            let _ = fs::remove_dir(self.work_dir(generation));
        }
    }

    /// Undoes [`remove_empty`](Self::remove_empty) where it can, for a caller who is about to use the paths.
    pub fn restore_empty(&self, generation: u32) {
        let is_absent = |path: &PathBuf| files::exists(path).is_ok_and(|exists| !exists);
        if self.list().is_ok_and(|listing| listing.last::<Attempt>() > 0) {
            let logs = [Stream::Stdout, Stream::Stderr].map(|stream| self.log(stream, 0));
            logs.iter().filter(|log| is_absent(log)).for_each(|log| drop(files::touch(log)));
            let _ =
                Some(self.work_dir(generation)).filter(is_absent).map(|dir| files::make_dir(&dir));
        }
    }

    pub fn progress(&self) -> PathBuf {
        self.dir.join("progress")
    }

    /// What every bash reads first in a command that is shielded from SIGTERM.
    pub fn bash_start_file(&self) -> PathBuf {
        self.dir.join(BASH_START_FILE)
    }

    /// Holds the stand-in for srun of a script that is stopped by this signal.
    pub fn shim_dir(&self, signal: &str) -> PathBuf {
        self.dir.join(format!("shims.{signal}"))
    }

    /// The text of what went wrong in a command without failing it, such as a stop without a save.
    pub fn warning(&self) -> PathBuf {
        self.dir.join(WARNING)
    }

    /// Replaces the progress file without a sync, since losing it costs nothing.
    pub fn write_progress(&self, done: u64, total: u64) -> Result<()> {
        let (path, new) = (self.progress(), self.dir.join("progress.new"));
        let _ = fs::remove_file(&new);
        let written = writeln!(files::append(&new)?, "{done}/{total}");
        written.and_then(|()| fs::rename(new, &path)).doing("write", &path)
    }

    /// The task's own folder, which lasts across attempts.
    pub fn work_dir(&self, generation: u32) -> PathBuf {
        self.dir.join(format!("work.{generation}"))
    }

    /// Where a rank copies another job's work folder, before it renames the copy into place.
    pub fn work_dir_copy(&self, attempt: u32, rank: u32) -> PathBuf {
        self.dir.join(format!("work.copy.{attempt}.{rank}"))
    }

    /// The file in which a command may leave its result.
    pub fn reported_result(&self, attempt: u32, rank: u32) -> PathBuf {
        self.dir.join(format!("reported.{attempt}.{rank}.json"))
    }

    /// In a worker's folder, an item's empty folder that this process keeps for its next item.
    pub fn spare_dir(&self, attempt: u32, generation: u32) -> PathBuf {
        self.dir.join(format!(".spare.{attempt}.{}.{generation}", std::process::id()))
    }

    pub fn hooks(&self, attempt: u32) -> HooksDir {
        HooksDir(self.dir.join(format!("hooks.{attempt}")))
    }

    pub fn checkpoints(&self, generation: u32) -> Checkpoints {
        Checkpoints { dir: self.dir.join(format!("checkpoints.{generation}")) }
    }
}

pub fn log_name(stream: Stream, rank: u32) -> String {
    match rank {
        0 => format!("{}.log", stream.name()),
        _ => format!("{}.{rank}.log", stream.name()),
    }
}

fn result_name(attempt: u32, rank: u32) -> String {
    format!("result.{attempt}.{rank}")
}

/// The names in a unit's folder at one moment.
#[derive(Clone, Debug)]
pub struct Listing(Vec<String>);

impl Listing {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn numbers<T: Numbered>(&self) -> impl Iterator<Item = u32> {
        self.0.iter().filter_map(|name| {
            let number = name.strip_prefix(T::NAME)?.strip_prefix('.')?.strip_suffix(".json")?;
            number.parse().ok().filter(|number| *number < u32::MAX)
        })
    }

    /// The highest number of that kind, or 0.
    pub fn last<T: Numbered>(&self) -> u32 {
        self.numbers::<T>().max().unwrap_or(0)
    }

    pub fn has<T: Numbered>(&self, number: u32) -> bool {
        self.numbers::<T>().any(|found| found == number)
    }

    pub fn stop_marker(&self, run: u32) -> Option<StopMarker> {
        let by_precedence = [StopMarker::PendingTooLong, StopMarker::Cancelled];
        by_precedence.into_iter().find(|marker| self.0.contains(&marker.name(run)))
    }

    /// Whether the item was cancelled by itself, and not with its array.
    pub fn was_cancelled_alone(&self, run: u32) -> bool {
        self.0.contains(&format!("alone.{run}"))
    }

    /// Whether a rank has stopped, and will post its [`FirstRankExit`] once it knows why.
    pub fn is_exiting(&self, attempt: u32) -> bool {
        self.0.contains(&format!("halting.{attempt}"))
    }

    pub fn has_warning(&self) -> bool {
        self.0.iter().any(|name| name == WARNING)
    }

    pub fn is_resumable(&self) -> bool {
        self.0.iter().any(|name| name == RESUMABLE)
    }

    /// Whether every rank of the attempt has committed a result.
    pub fn has_results(&self, attempt: &Attempt) -> bool {
        (0..attempt.world_size).all(|rank| self.0.contains(&result_name(attempt.number, rank)))
    }
}
