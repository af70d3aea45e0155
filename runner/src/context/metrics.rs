//! Writing an attempt's metrics in batches, behind those of earlier attempts that still hold.

use std::{io::Write, path::PathBuf};

use sendoff_store::{
    IoContext, Metrics, PendingFile, Result, bail,
    files::{self, READABLE},
    metrics::{self, MAX_BYTES, MAX_RECORD_BYTES},
};

/// More than this is written at once, whenever the last batch was.
const MAX_PENDING_BYTES: usize = 4 << 20;
/// A number with this name says how far the work has come.
const STEP: &str = "step";

/// Which of the records of earlier attempts come before the state that this one starts from.
pub(super) enum Kept {
    /// That many bytes, which a checkpoint has recorded.
    Bytes(u64),
    /// Those before the step that it first reports. If they have no steps, all or none.
    BeforeItsStep { otherwise_all: bool },
}

pub(super) struct MetricsWriter {
    path: PathBuf,
    pending: Vec<u8>,
    /// The length that the file should have.
    written: u64,
    has_opened: bool,
    /// The name of the steps of earlier records, and where those records end, until a step is reported.
    awaited_step: Option<(String, usize)>,
    is_full: bool,
}

/// `step`, or else the first name whose numbers are whole, never fall, and rise at some point.
fn name_of_steps(text: &[u8]) -> Option<String> {
    let counts = |name: &&str| {
        let mut all = metrics::records(text).filter_map(|(_, record)| record.get(name));
        let Some(first) = all.next() else { return false };
        let next = |last: f64, next: f64| (next >= last && next.fract() == 0.0).then_some(next);
        *name == STEP || all.try_fold(first, next).is_some_and(|last| last > first)
    };
    let latest = metrics::latest(&text[text.len().saturating_sub(MAX_RECORD_BYTES)..]);
    [STEP].into_iter().chain(latest.iter().map(|(name, _)| name)).find(counts).map(String::from)
}

impl MetricsWriter {
    /// `earlier` is the file of this item, or of the one that it resumes from.
    pub fn begin(path: PathBuf, earlier: Option<(PathBuf, Kept)>) -> Result<Self> {
        let (pending, written, has_opened, awaited_step, is_full) = Default::default();
        let mut writer = Self { path, pending, written, has_opened, awaited_step, is_full };
        let Some((from, kept)) = earlier else { return Ok(writer) };
        let Some(mut text) = files::read(&from)? else { return Ok(writer) };
        let (length, step) = match kept {
            Kept::Bytes(length) => (length as usize, None),
            Kept::BeforeItsStep { otherwise_all } => match name_of_steps(&text) {
                None if !otherwise_all => (0, None),
                step => (text.len(), step),
            },
        };
        // An attempt may have been killed within a line.
        let whole = text[..length.min(text.len())].iter().rposition(|byte| *byte == b'\n');
        text.truncate(whole.map_or(0, |last| last + 1));
        (writer.written, writer.awaited_step) =
            (text.len() as u64, step.map(|name| (name, text.len())));
        match from == writer.path {
            true => writer.flush_and(|_| Ok(()))?,
            false => PendingFile::holding(&writer.path, READABLE, &text)?.replace()?,
        }
        Ok(writer)
    }

    /// Adds a record, and says whether it is the first that there is no room for.
    pub fn push(&mut self, record: &Metrics) -> Result<bool> {
        if let Some((name, end)) = &self.awaited_step
            && let Some(step) = record.get(name)
        {
            let mut text = files::read(&self.path)?.unwrap_or_default();
            let end = text.len().min(*end);
            let is_repeated =
                |(_, old): &(_, Metrics)| old.get(name).is_some_and(|old| old >= step);
            let repeated = metrics::records(&text[..end]).find(is_repeated);
            if let Some((start, _)) = repeated {
                text.drain(start..end);
                PendingFile::holding(&self.path, READABLE, &text)?.replace()?;
                self.written = text.len() as u64;
            }
            self.awaited_step = None;
        }
        if self.is_full || self.written + self.pending.len() as u64 >= MAX_BYTES {
            return Ok(!std::mem::replace(&mut self.is_full, true));
        }
        let start = self.pending.len();
        serde_json::to_writer(&mut self.pending, record).doing("write", &self.path)?;
        if self.pending.len() - start >= MAX_RECORD_BYTES {
            self.pending.truncate(start);
            bail!("a record of metrics is limited to 64 KiB; report fewer numbers at once");
        }
        self.pending.push(b'\n');
        if self.pending.len() >= MAX_PENDING_BYTES {
            // They stay for the next try, and a full disk must not fail the task.
            let _ = self.flush();
        }
        Ok(false)
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.has_pending() { self.flush_and(|_| Ok(())) } else { Ok(()) }
    }

    /// Puts all records on the disk, and gives their length for a checkpoint to keep.
    pub fn sync(&mut self) -> Result<u64> {
        self.flush_and(std::fs::File::sync_data).map(|()| self.written)
    }

    fn flush_and(&mut self, then: fn(&std::fs::File) -> std::io::Result<()>) -> Result<()> {
        let mut file = files::append(&self.path)?;
        // This drops what does not hold, also after a write that failed halfway.
        if !std::mem::take(&mut self.has_opened)
            && file.metadata().doing("write", &self.path)?.len() > self.written
        {
            file.set_len(self.written).doing("write", &self.path)?;
        }
        file.write_all(&self.pending).and_then(|()| then(&file)).doing("write", &self.path)?;
        (self.written, self.has_opened) = (self.written + self.pending.len() as u64, true);
        self.pending.clear();
        Ok(())
    }

    /// The lines of an item that has no file of them, for its claim to hold instead.
    pub fn take_if_fileless(&mut self) -> Option<Vec<u8>> {
        (self.written == 0 && !self.has_opened).then(|| std::mem::take(&mut self.pending))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_resuming(earlier: &str, kept: Kept, later: &str) -> String {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("metrics");
        std::fs::write(&path, earlier.replace(' ', "\n")).unwrap();
        let mut writer = MetricsWriter::begin(path.clone(), Some((path.clone(), kept))).unwrap();
        for line in later.split(' ') {
            writer.push(&serde_json::from_str(line).unwrap()).and(writer.flush()).unwrap();
        }
        std::fs::read_to_string(path).unwrap().replace('\n', " ")
    }

    #[test]
    fn what_came_after_the_saved_state_is_dropped() {
        let by_step = |otherwise_all| Kept::BeforeItsStep { otherwise_all };
        for (earlier, kept, later, expected) in [
            (r#"{"a":1} {"a":2} "#, Kept::Bytes(8), r#"{"a":3}"#, r#"{"a":1} {"a":3} "#),
            (r#"{"a":1} {"a""#, Kept::Bytes(99), r#"{"a":3}"#, r#"{"a":1} {"a":3} "#),
            (
                r#"{"step":1} {"step":2} {"a":0} "#,
                by_step(true),
                r#"{"b":7} {"step":2}"#,
                r#"{"step":1} {"b":7} {"step":2} "#,
            ),
            (
                r#"{"a":0.5,"epoch":1} {"a":0.7,"epoch":2} "#,
                by_step(false),
                r#"{"epoch":2}"#,
                r#"{"a":0.5,"epoch":1} {"epoch":2} "#,
            ),
            (r#"{"a":0.5} "#, by_step(true), r#"{"a":0.4}"#, r#"{"a":0.5} {"a":0.4} "#),
            (r#"{"a":0.5} "#, by_step(false), r#"{"a":0.4}"#, r#"{"a":0.4} "#),
        ] {
            assert_eq!(after_resuming(earlier, kept, later), expected);
        }
    }
}
