//! A claim on a range of items, which is also the log of what became of them.
//!
//! A record is a tag, an item's place in the range, and a payload.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Cause, Ending, Failure, IoContext, ParentRuns, PendingFile, Result, Stream, error, failpoint,
    files::{self, READABLE},
    format,
    records::{self, FRAME_BYTES, RecordReader},
};

pub(super) mod tag {
    /// The first record: a JSON `Claim`.
    pub const CLAIM: u8 = b'C';
    /// An item's encoded result.
    pub const VALUE: u8 = b'V';
    /// An item's JSON `Failure`.
    pub const FAILURE: u8 = b'F';
    /// A JSON `FailedAttempt`.
    pub const FAILED_ATTEMPT: u8 = b'S';
    /// The lengths of the two logs once the item had ended.
    pub const MARK: u8 = b'M';
    /// The last record: the holder has let go. It has the range's `Tally`.
    pub const SEAL: u8 = b'Z';
}

/// What an item may leave beside its outcome. Each is a record, whose tag this is, just before that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attachment {
    /// A `TypedError`, in MessagePack.
    TypedError = b'E' as isize,
    /// The lines of metrics of an item that has ended too soon to get a file for them.
    Metrics = b'R' as isize,
}

const HEAD_BYTES: usize = 5;
const SEAL_BYTES: u64 = (FRAME_BYTES + HEAD_BYTES + 24) as u64;

/// Who holds a range.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub worker: u64,
    pub attempt: u32,
    pub node: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parents: Option<ParentRuns>,
    pub time: Timestamp,
}

/// An attempt at an item that gave it no outcome.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailedAttempt {
    Interrupted(Cause),
    /// It failed, with retries left.
    Failed(Failure),
    /// Its worker died without a word.
    WorkerLost,
    /// It ran out of memory or time, and its worker is replaced by a larger one. That costs it no retry.
    Outgrew,
}

impl From<&FailedAttempt> for Ending {
    fn from(failed_attempt: &FailedAttempt) -> Self {
        match failed_attempt {
            FailedAttempt::Interrupted(cause) => Self::Interrupted(*cause),
            FailedAttempt::Failed(failure) => Self::Failed(failure.clone()),
            FailedAttempt::WorkerLost => Self::Interrupted(Cause::NodeFailure),
            FailedAttempt::Outgrew => Self::Interrupted(Cause::Requeued),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinalState {
    Completed,
    Failed,
    Cancelled,
    Pruned,
}

impl FinalState {
    pub fn of(failure: Option<&Failure>) -> Self {
        match failure {
            None => Self::Completed,
            Some(Failure::Cancelled) => Self::Cancelled,
            Some(Failure::Pruned) => Self::Pruned,
            Some(_) => Self::Failed,
        }
    }
}

/// How many items have each outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub completed: u64,
    pub failed: u64,
    pub cancelled: u64,
    /// No claim says this. A marker makes an item that has failed or was cancelled a pruned one.
    pub pruned: u64,
}

impl Tally {
    pub fn count(&mut self, final_state: Option<FinalState>) {
        match final_state {
            Some(FinalState::Completed) => self.completed += 1,
            Some(FinalState::Failed) => self.failed += 1,
            Some(FinalState::Cancelled) => self.cancelled += 1,
            Some(FinalState::Pruned) => self.pruned += 1,
            None => {}
        }
    }

    pub fn merge(&mut self, other: Tally) {
        self.completed += other.completed;
        self.failed += other.failed;
        self.cancelled += other.cancelled;
        self.pruned += other.pruned;
    }

    pub fn total(&self) -> u64 {
        [self.failed, self.cancelled, self.pruned]
            .into_iter()
            .fold(self.completed, u64::saturating_add)
    }
}

pub(super) struct ClaimRecord<'a> {
    pub tag: u8,
    pub place: u32,
    pub payload: &'a [u8],
    /// The offset of the next record.
    pub next: u64,
}

impl<'a> ClaimRecord<'a> {
    pub fn read(reader: &'a mut RecordReader, offset: u64) -> Result<Option<Self>> {
        Ok(reader.read(offset)?.and_then(|(bytes, next)| {
            let (&[tag, place @ ..], payload) = bytes.split_first_chunk::<HEAD_BYTES>()?;
            Some(Self { tag, place: u32::from_le_bytes(place), payload, next })
        }))
    }
}

fn push(buffer: &mut Vec<u8>, tag: u8, place: usize, payload: &[u8]) -> Result<()> {
    let [a, b, c, d] = (place as u32).to_le_bytes();
    records::frame(buffer, &[tag, a, b, c, d], payload)
}

pub(super) fn numbers<const N: usize>(payload: &[u8]) -> Option<[u64; N]> {
    let (words, _) = payload.as_chunks::<8>();
    Some(<[[u8; 8]; N]>::try_from(words).ok()?.map(u64::from_le_bytes))
}

impl Claim {
    /// Claims the range, unless that claim exists, and says whether it did.
    pub fn create(&self, path: &Path) -> Result<bool> {
        let mut bytes = format::preamble();
        push(&mut bytes, tag::CLAIM, 0, &serde_json::to_vec(self).doing("write", path)?)?;
        PendingFile::holding(path, READABLE, &bytes)?.claim()
    }

    /// The holder, and the tally if it has let go, without reading the records between.
    pub fn summary(path: &Path) -> Result<(Claim, Option<Tally>)> {
        let mut reader = RecordReader::open(path)?;
        let claim = ClaimRecord::read(&mut reader, RecordReader::FIRST)?
            .filter(|first| first.tag == tag::CLAIM)
            .and_then(|first| serde_json::from_slice(first.payload).ok())
            .ok_or_else(|| error::damaged(path, "it does not name its worker"))?;
        let end = reader.length.saturating_sub(SEAL_BYTES);
        let tally = ClaimRecord::read(&mut reader, end)?
            .filter(|last| last.tag == tag::SEAL)
            .and_then(|seal| numbers(seal.payload))
            .map(|[completed, failed, cancelled]| Tally {
                completed,
                failed,
                cancelled,
                pruned: 0,
            });
        Ok((claim, tally))
    }

    /// Where the items of a claim print.
    pub fn log(path: &Path, stream: Stream) -> PathBuf {
        format!("{}.{}.log", path.display(), stream.name()).into()
    }

    pub fn log_lengths(path: &Path) -> [u64; 2] {
        [Stream::Stdout, Stream::Stderr]
            .map(|stream| files::length(&Self::log(path, stream)).unwrap_or(0))
    }
}

/// Appends to a claim. A slot writes while it lives, and its supervisor after that.
pub struct ClaimWriter {
    pub file: File,
    path: PathBuf,
    buffer: Vec<u8>,
}

impl ClaimWriter {
    /// Opens the claim after its `sound` bytes, dropping the torn record of a writer that died.
    pub fn open(path: &Path, sound: u64) -> Result<Self> {
        let file = files::append(path)?;
        if file.metadata().doing("write", path)?.len() > sound {
            failpoint::step();
            file.set_len(sound).doing("write", path)?;
        }
        Ok(Self { file, path: path.to_owned(), buffer: Vec::new() })
    }

    pub fn value(&mut self, place: usize, encoded: &[u8]) -> Result<()> {
        push(&mut self.buffer, tag::VALUE, place, encoded)
    }

    pub fn failure(&mut self, place: usize, failure: &Failure) -> Result<()> {
        self.json(tag::FAILURE, place, failure)
    }

    pub fn failed_attempt(&mut self, place: usize, failed_attempt: &FailedAttempt) -> Result<()> {
        self.json(tag::FAILED_ATTEMPT, place, failed_attempt)
    }

    pub fn attach(&mut self, place: usize, kind: Attachment, bytes: &[u8]) -> Result<()> {
        push(&mut self.buffer, kind as u8, place, bytes)
    }

    pub fn mark(&mut self, place: usize, log_lengths: [u64; 2]) -> Result<()> {
        push(&mut self.buffer, tag::MARK, place, log_lengths.map(u64::to_le_bytes).as_flattened())
    }

    fn json(&mut self, tag: u8, place: usize, value: &impl Serialize) -> Result<()> {
        push(&mut self.buffer, tag, place, &serde_json::to_vec(value).doing("write", &self.path)?)
    }

    /// Hands the records so far to the kernel, where they outlive this process.
    pub fn flush(&mut self) -> Result<()> {
        let written = failpoint::write_all(&self.file, &self.buffer);
        self.buffer.clear();
        written.doing("write", &self.path)
    }

    /// Lets go of the range, finished or not.
    pub fn seal(mut self, tally: Tally) -> Result<()> {
        // The seal vouches for the records, so they reach the disk first.
        self.flush()?;
        self.file.sync_data().doing("write", &self.path)?;
        let counts = [tally.completed, tally.failed, tally.cancelled].map(u64::to_le_bytes);
        push(&mut self.buffer, tag::SEAL, 0, counts.as_flattened())?;
        self.flush()?;
        for log in [Stream::Stdout, Stream::Stderr].map(|stream| Claim::log(&self.path, stream)) {
            if files::length(&log).is_ok_and(|length| length == 0) {
                let _ = fs::remove_file(log);
            }
        }
        Ok(())
    }
}
