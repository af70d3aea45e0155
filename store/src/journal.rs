//! What one rank's supervisor saw during one attempt: JSON lines, each with a checksum.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use jiff::Timestamp;
use nix::fcntl::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};

use crate::{Cause, Error, Failure, IoContext, Result, failpoint, files};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "entry", rename_all = "snake_case")]
pub enum Entry {
    Checkpoint,
    /// A request to stop; again if its cause changes.
    Interrupt {
        cause: Cause,
    },
    /// The task's processes are gone.
    End {
        ending: Ending,
        usage: Option<Usage>,
    },
    /// The unit is in the queue again.
    Requeue {
        held: bool,
    },
    /// The scheduler has ended the job for good, and not for a cancel, so a successor is due.
    Stranded,
    /// A worker has got on with its items, so this attempt was not in vain.
    Progress,
    /// How long the rank's log of errors was when the attempt began. A first attempt has no such entry.
    LogStart {
        offset: u64,
    },
    /// An entry from a later version.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Completed,
    Failed(Failure),
    Interrupted(Cause),
}

impl Ending {
    /// The task could not be started, for this reason.
    pub fn launch_failure(why: impl ToString) -> Self {
        Self::Failed(Failure::Launch { message: why.to_string() })
    }
}

/// An error of sendoff's own, unlike one of the task's, keeps the task from starting.
impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::launch_failure(error)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// In bytes, of the largest process.
    pub peak_memory: u64,
    pub cpu_time: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalLine {
    pub time: Timestamp,
    #[serde(flatten)]
    pub entry: Entry,
}

/// A line is `{"crc":"XXXXXXXX","is":JSON}`, where the checksum is that of the JSON's bytes.
pub fn wrap(json: &str) -> String {
    format!("{{\"crc\":\"{}\",\"is\":{json}}}", files::crc(json))
}

/// Set aside where the file system can, so that an attempt that fills the disk can still say so.
const RESERVED_BYTES: i32 = 2048;

pub struct JournalWriter {
    file: File,
    path: PathBuf,
    /// A write has failed, and may have left part of a line.
    is_torn: AtomicBool,
}

impl JournalWriter {
    pub fn open(path: &Path) -> Result<Self> {
        let writer =
            Self { file: files::append(path)?, path: path.to_owned(), is_torn: false.into() };
        writer.reserve();
        Ok(writer)
    }

    fn reserve(&self) {
        if let Some(end) = self.file.metadata().ok().and_then(|found| found.len().try_into().ok()) {
            let keep_size = FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = fallocate(&self.file, keep_size, end, RESERVED_BYTES.into());
        }
    }

    pub fn write(&self, entry: Entry) -> Result<()> {
        let is_last = matches!(entry, Entry::End { .. });
        let line = JournalLine { time: Timestamp::now(), entry };
        let json = serde_json::to_string(&line).doing("write", &self.path)?;
        let lead = if self.is_torn.load(SeqCst) { "\n" } else { "" };
        let written =
            failpoint::write_all(&self.file, format!("{lead}{}\n", wrap(&json)).as_bytes());
        self.is_torn.store(written.is_err(), SeqCst);
        if !is_last {
            self.reserve();
        }
        written.and_then(|()| self.file.sync_data()).doing("write", &self.path)
    }
}

/// The sound lines of a journal.
#[derive(Clone, Debug, Default)]
pub struct Journal(pub Vec<JournalLine>);

impl Journal {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_until(path, |journal| journal.end().is_some() && journal.requeue().is_some())
    }

    /// Reads the journal of an attempt whose run has its outcome. Nothing follows the end then.
    pub fn read_of_ended_run(path: &Path) -> Result<Self> {
        Self::read_until(path, |journal| journal.end().is_some())
    }

    fn read_until(path: &Path, is_final: fn(&Self) -> bool) -> Result<Self> {
        let parse_line = |line: &str| {
            let json = line.split_once("\"is\":")?.1.strip_suffix('}')?;
            serde_json::from_str(json).ok().filter(|_| wrap(json) == line)
        };
        let parse = |bytes: &[u8]| {
            let journal =
                Self(String::from_utf8_lossy(bytes).lines().filter_map(parse_line).collect());
            let is_final = is_final(&journal);
            Ok((journal, is_final))
        };
        Ok(files::read_final(path, parse)?.unwrap_or_default())
    }

    pub fn end(&self) -> Option<(Timestamp, &Ending, Option<Usage>)> {
        self.0.iter().find_map(|line| match &line.entry {
            Entry::End { ending, usage } => Some((line.time, ending, *usage)),
            _ => None,
        })
    }

    pub fn last_cause(&self) -> Option<Cause> {
        self.0.iter().rev().find_map(|line| match line.entry {
            Entry::Interrupt { cause } => Some(cause),
            _ => None,
        })
    }

    /// When the unit was queued again, and whether it was held.
    pub fn requeue(&self) -> Option<(Timestamp, bool)> {
        self.0.iter().find_map(|line| match line.entry {
            Entry::Requeue { held } => Some((line.time, held)),
            _ => None,
        })
    }

    pub fn has(&self, entry: &Entry) -> bool {
        self.0.iter().any(|line| line.entry == *entry)
    }
}
