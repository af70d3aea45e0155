//! What a supervisor and its task's process say to each other: JSON lines over a socket.

use std::{io::Write, os::unix::net::UnixStream, path::PathBuf, time::Duration};

use sendoff_backend::Settings;
use sendoff_store::{Failure, JobId, journal::Ending, unit::Attempt};
use serde::{Deserialize, Serialize};

use crate::context::Rank;

/// The first line from the supervisor.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Brief {
    pub folder: PathBuf,
    pub job: JobId,
    pub unit: u64,
    pub settings: Settings,
    pub attempt: Attempt,
    pub rank: Rank,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Save and end.
    Stop,
    /// The job is cancelled or out of time, so a command's exit proves nothing.
    CutShort,
    /// The answer to [`Note::Doubt`]. If the job is being stopped, `Stop` has come before it.
    Settled,
    TimeLeft(Option<Duration>),
    /// Run the items of a range that has been claimed.
    Range {
        range: usize,
        take: u32,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    Resumable,
    Saved,
    /// A command has exited, perhaps of a signal that has not yet reached the job's other processes.
    Doubt,
    /// A thread has panicked. If the process then aborts, this is why.
    Panicked(Failure),
    /// A slot has loaded its task, or has nothing more to do in its range.
    Idle,
    /// The process is about to exit. For a slot, `Completed` means that it is between items.
    Ended(Ending),
}

/// A peer that is gone is noticed by its exit, so a failed write needs no handling.
pub(crate) fn send(mut socket: &UnixStream, message: &impl Serialize) {
    if let Ok(mut line) = serde_json::to_vec(message) {
        line.push(b'\n');
        let _ = socket.write_all(&line);
    }
}
