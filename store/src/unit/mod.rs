//! The folder of a *unit*: what one scheduler job runs. That is a job, an array's item or a worker.

mod listing;
mod records;

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use serde::Serialize;

pub use self::{listing::Listing, records::*};
use crate::{Checkpoints, HooksDir, IoContext, Result, files, process::host};

const RESUMABLE: &str = "resumable";
const WARNING: &str = "warning";
const USAGE: &str = "usage";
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

    /// Where the scheduler's word on how a job ended is kept, while its late files are waited for.
    pub fn scheduler_end(&self, submission: u32, attempts: u32) -> PathBuf {
        self.dir.join(format!("scheduler-end.{submission}.{attempts}.json"))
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

    /// The text of what went wrong in a task without failing it, such as a stop without a save.
    pub fn warning(&self) -> PathBuf {
        self.dir.join(WARNING)
    }

    pub fn write_progress(&self, done: u64, total: u64) -> Result<()> {
        replace_quickly(&self.progress(), &format!("{done}/{total}"))
    }

    /// What rank 0's processes use now, while an attempt runs.
    pub fn usage(&self) -> PathBuf {
        self.dir.join(USAGE)
    }

    pub fn write_usage(&self, usage: &impl Serialize) -> Result<()> {
        replace_quickly(&self.usage(), &serde_json::to_string(usage).doing("write", &self.dir)?)
    }

    /// The records that the task has reported, since its checkpoints began.
    pub fn metrics(&self, generation: u32) -> PathBuf {
        self.dir.join(metrics_name(generation))
    }

    /// The file to which a command may append its metrics.
    pub fn reported_metrics(&self, attempt: u32) -> PathBuf {
        self.dir.join(format!("reported.{attempt}.jsonl"))
    }

    /// The JSON of its parent's result, while a command runs on that.
    pub fn parent_result(&self, attempt: u32, rank: u32) -> PathBuf {
        self.dir.join(format!("input.{attempt}.{rank}.json"))
    }

    /// The error of the user's own type that a rank returned.
    pub fn typed_error(&self, attempt: u32, rank: u32) -> PathBuf {
        self.dir.join(format!("error.{attempt}.{rank}"))
    }

    /// Records that this submission no longer waits for the rest of its parent's array.
    pub fn mark_unblocked(&self, submission: u32) -> Result<()> {
        files::touch(&self.dir.join(unblocked_name(submission)))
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

/// Replaces a file of one line without a sync, since losing it costs nothing.
fn replace_quickly(path: &Path, line: &str) -> Result<()> {
    let new = path.with_extension("new");
    let _ = fs::remove_file(&new);
    let written = files::append(&new)?.write_all(format!("{line}\n").as_bytes());
    written.and_then(|()| fs::rename(new, path)).doing("write", path)
}

fn metrics_name(generation: u32) -> String {
    format!("metrics.{generation}.jsonl")
}

fn unblocked_name(submission: u32) -> String {
    format!("unblocked.{submission}")
}

fn result_name(attempt: u32, rank: u32) -> String {
    format!("result.{attempt}.{rank}")
}
