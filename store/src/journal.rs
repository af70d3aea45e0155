//! What one rank's supervisor saw during one attempt: JSON lines, each with a checksum.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Cause, Failure, Result, error::Doing, files};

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
    /// A worker has got on with its items, so this attempt was not in vain.
    Progress,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// In bytes, of the largest process.
    pub peak_memory: u64,
    pub cpu_time: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    pub time: Timestamp,
    #[serde(flatten)]
    pub entry: Entry,
}

/// A line is `{"crc":"XXXXXXXX","is":JSON}`, where the checksum is that of the JSON's bytes.
fn wrap(json: &str) -> String {
    format!("{{\"crc\":\"{:08x}\",\"is\":{json}}}", crc32fast::hash(json.as_bytes()))
}

pub struct JournalWriter {
    file: File,
    path: PathBuf,
}

impl JournalWriter {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { file: files::append(path)?, path: path.to_owned() })
    }

    pub fn write(&self, entry: Entry) -> Result<()> {
        let line = Line { time: Timestamp::now(), entry };
        let json = serde_json::to_string(&line).doing("write", &self.path)?;
        let written = (&self.file).write_all((wrap(&json) + "\n").as_bytes());
        written.and_then(|()| self.file.sync_data()).doing("write", &self.path)
    }
}

/// The sound lines of a journal.
#[derive(Clone, Debug, Default)]
pub struct Journal(pub Vec<Line>);

impl Journal {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = files::if_present(fs::read(path), path)?.unwrap_or_default();
        let parse = |line: &str| {
            let json = line.split_once("\"is\":")?.1.strip_suffix('}')?;
            serde_json::from_str(json).ok().filter(|_| wrap(json) == line)
        };
        Ok(Self(String::from_utf8_lossy(&bytes).lines().filter_map(parse).collect()))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn torn_and_altered_lines_are_ignored() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal");
        let writer = JournalWriter::open(&path).unwrap();
        writer.write(Entry::Interrupt { cause: Cause::Preempted }).unwrap();
        writer.write(Entry::Requeue { held: false }).unwrap();
        writer.write(Entry::Checkpoint).unwrap();
        let text = fs::read_to_string(&path).unwrap().replace("false", "true");
        fs::write(&path, &text[..text.len() - 4]).unwrap();
        let entries: Vec<_> =
            Journal::read(&path).unwrap().0.into_iter().map(|line| line.entry).collect();
        assert_eq!(entries, [Entry::Interrupt { cause: Cause::Preempted }]);
    }
}
