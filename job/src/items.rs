//! The outcomes of items, read in the same way whether or not they are packed.

use std::{collections::HashSet, ops::Range};

use sendoff_store::{
    Failure, Result, files,
    folder::await_visible,
    packed::{FinalState, Tally},
    sealed::Sealed,
};

use super::{SHARD, StoredJob};

/// How much of a packed map's results is read at once.
const BATCH_ITEMS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;

/// A result that has passed its checksum.
pub enum Encoded {
    File(Box<Sealed>),
    Bytes(Vec<u8>),
}

/// An item's result or its failure; an error if its files cannot be read.
pub type ItemOutcome = Result<Result<Encoded, Failure>>;

impl StoredJob {
    pub fn final_state(&self, item: u64) -> Result<Option<FinalState>> {
        match self.is_packed() {
            true => self.packed().final_state(item),
            false => Ok(self
                .read_unit(item)?
                .outcome()?
                .map(|outcome| FinalState::of(outcome.failure.as_ref()))),
        }
    }

    pub fn final_states(
        &self,
        items: Range<u64>,
        mut visit: impl FnMut(u64, Option<FinalState>),
    ) -> Result<()> {
        let mut packed = self.is_packed().then(|| self.packed());
        for item in items {
            visit(
                item,
                packed
                    .as_mut()
                    .map_or_else(|| self.final_state(item), |reader| reader.final_state(item))?,
            );
        }
        Ok(())
    }

    pub fn tally(&self, items: Range<u64>) -> Result<Tally> {
        let (mut tally, mut item) = (Tally::default(), items.start);
        let mut packed = self.is_packed().then(|| self.packed());
        while item < items.end {
            match packed.as_mut().map(|reader| reader.shortcut(item)).transpose()?.flatten() {
                Some((of_range, end)) if end <= items.end => {
                    tally.merge(of_range);
                    item = end;
                }
                _ => {
                    tally.count(packed.as_mut().map_or_else(
                        || self.final_state(item),
                        |reader| reader.final_state(item),
                    )?);
                    item += 1;
                }
            }
        }
        Ok(tally)
    }

    /// For each span, its first item without an outcome, or its end.
    pub fn scan_unfinished(&self, spans: &[Range<u64>]) -> Result<Vec<u64>> {
        if self.is_packed() {
            let mut reader = self.packed();
            let scan = |span: &Range<u64>| {
                let mut item = span.start;
                while item < span.end {
                    match reader.shortcut(item)? {
                        Some((tally, end)) if tally.total() == end - item => {
                            item = end.min(span.end)
                        }
                        _ if reader.final_state(item)?.is_some() => item += 1,
                        _ => break,
                    }
                }
                Ok(item)
            };
            return spans.iter().map(scan).collect();
        }
        // An item that has not begun has no folder, so one listing answers for a thousand.
        let begun = (spans.len() > 16).then(|| self.begun_items()).transpose()?;
        let scan = |span: &Range<u64>| {
            for item in span.clone() {
                // An item whose files cannot be read has that error as its outcome.
                let is_unfinished = || self.read_unit(item).is_ok_and(|view| !view.is_finished());
                if begun.as_ref().is_some_and(|begun| !begun.contains(&item)) || is_unfinished() {
                    return Ok(item);
                }
            }
            Ok(span.end)
        };
        spans.iter().map(scan).collect()
    }

    fn begun_items(&self) -> Result<HashSet<u64>> {
        let mut begun = HashSet::new();
        for shard in 0..self.spec.len.div_ceil(SHARD) {
            let names = files::list(&self.dir.join(format!("items/{shard}")))?;
            begun.extend(names.iter().filter_map(|name| name.parse::<u64>().ok()));
        }
        if begun.is_empty() && !self.folder.has_job(self.spec.id)? {
            return Err(super::missing(&self.folder, self.spec.id));
        }
        Ok(begun)
    }

    /// The outcomes of some of the first items, up to one that has none, as `rank` has them.
    pub fn outcomes(&self, items: Range<u64>, rank: u32) -> Vec<ItemOutcome> {
        if !self.is_packed() {
            return items
                .take(1)
                .filter_map(|item| self.unit_outcome(item, rank).transpose())
                .collect();
        }
        let (mut reader, mut outcomes, mut bytes) = (self.packed(), Vec::new(), 0);
        for item in items.take(BATCH_ITEMS) {
            let Some(outcome) = reader.outcome(item).transpose() else { break };
            bytes += outcome.iter().flatten().map(Vec::len).sum::<usize>();
            outcomes.push(outcome.map(|outcome| outcome.map(Encoded::Bytes)));
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        outcomes
    }

    fn unit_outcome(&self, item: u64, rank: u32) -> Result<Option<Result<Encoded, Failure>>> {
        let view = self.read_unit(item)?;
        let Some(outcome) = view.outcome()? else { return Ok(None) };
        if let Some(failure) = outcome.failure {
            return Ok(Some(Err(failure)));
        }
        let path = view.unit.result(outcome.attempt.unwrap_or(0), rank);
        // Another node's result may show after the outcome, and a listing refreshes the cache.
        let has_shown = || view.unit.list().is_ok_and(|names| names.is_empty()) || path.exists();
        let sealed = Sealed::open(&path).or_else(|_| {
            await_visible(&self.dir, has_shown);
            Sealed::open(&path)
        })?;
        Ok(Some(Ok(Encoded::File(sealed.into()))))
    }
}
