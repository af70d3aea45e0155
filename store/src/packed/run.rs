//! A *packed run*: one set of workers over one set of items. Restarting items makes a new one.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Outcome, Result, Selection, error, files};

/// Ranges are few, so that files are few, and short, so that an item is quick to find.
const RANGES: u64 = 256;
const RANGES_PER_SLOT: u64 = 16;
const MAX_RANGE: u64 = 16_384;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackedRun {
    pub number: u32,
    pub items: Selection,
    /// The items that had completed, and so start without their checkpoints.
    pub fresh: Selection,
    /// The numbers of its workers.
    pub workers: Range<u64>,
    pub batch: String,
    /// Where each range ends, as a position in `items`.
    pub ends: Vec<u64>,
    pub time: Timestamp,
}

impl PackedRun {
    /// Cuts `len` items into ranges for `slots` processes. The last ones shrink, so that all
    /// slots finish together.
    pub fn cut(len: u64, slots: u64) -> Vec<u64> {
        let slots = slots.clamp(1, 1 << 32);
        let longest = len.div_ceil(RANGES.max(RANGES_PER_SLOT * slots)).clamp(1, MAX_RANGE);
        let next =
            |end: &u64| (*end < len).then(|| end + ((len - end) / (2 * slots)).clamp(1, longest));
        std::iter::successors(Some(0), next).skip(1).collect()
    }

    /// The items of a range, as spans.
    pub fn items_of(&self, range: usize) -> impl Iterator<Item = Range<u64>> {
        let positions = self.range(range);
        let item = |position| self.items.get(position).unwrap_or(u64::MAX);
        self.items.within(item(positions.start)..item(positions.end))
    }

    /// The positions in `items` that a range covers.
    pub fn range(&self, range: usize) -> Range<u64> {
        let end = |range: usize| self.ends.get(range).copied().unwrap_or(self.items.len());
        range.checked_sub(1).map_or(0, end)..end(range)
    }

    pub fn range_at(&self, position: u64) -> usize {
        self.ends.partition_point(|end| *end <= position)
    }

    /// The item's range and its place there, if this run has the item.
    pub fn place_of(&self, item: u64) -> Option<(usize, usize)> {
        let position = self.items.position(item)?;
        let range = self.range_at(position);
        Some((range, (position - self.range(range).start) as usize))
    }

    /// Whether the numbers agree, as they do unless the file is damaged.
    fn is_sound(&self) -> bool {
        let short =
            |range: Range<u64>| (1..=MAX_RANGE).contains(&range.end.saturating_sub(range.start));
        self.ends.last().copied().unwrap_or(0) == self.items.len()
            && (0..self.ends.len()).all(|range| short(self.range(range)))
    }
}

#[derive(Clone, Debug)]
pub struct PackedRunDir {
    dir: PathBuf,
}

impl PackedRunDir {
    pub fn of(job_dir: &Path, number: u32) -> Self {
        Self { dir: job_dir.join(format!("passes/{number}")) }
    }

    pub fn path(&self) -> &Path {
        &self.dir
    }

    pub fn read(&self) -> Result<Option<PackedRun>> {
        let path = self.dir.join("pass.json");
        match files::read_json::<PackedRun>(&path)? {
            Some(run) if !run.is_sound() => Err(error::damaged(&path, "its ranges do not fit")),
            run => Ok(run),
        }
    }

    pub fn claim(&self, run: &PackedRun) -> Result<bool> {
        files::claim_json(&self.dir.join("pass.json"), run)
    }

    /// The claims on a range are numbered from 1.
    pub fn claim_path(&self, range: usize, number: u32) -> PathBuf {
        self.dir.join(format!("claims/{range}.{number}"))
    }

    /// How often each claimed range has been taken.
    pub fn latest_claims(&self) -> Result<BTreeMap<usize, u32>> {
        let mut latest_claims = BTreeMap::new();
        for name in files::list(&self.dir.join("claims"))? {
            if let Some((range, number)) = name.split_once('.')
                && let (Ok(range), Ok(number)) = (range.parse(), number.parse())
            {
                let last: &mut u32 = latest_claims.entry(range).or_default();
                *last = (*last).max(number);
            }
        }
        Ok(latest_claims)
    }

    /// Once all workers have ended: the outcome of every item that has none of its own.
    pub fn closed(&self) -> Result<Option<Outcome>> {
        files::read_json(&self.dir.join("closed.json"))
    }

    pub fn close(&self, outcome: &Outcome) -> Result<()> {
        files::claim_json(&self.dir.join("closed.json"), outcome).map(drop)
    }

    /// Asks the workers to skip or stop one item.
    pub fn mark_cancelled(&self, item: u64) -> Result<()> {
        files::touch(&self.dir.join(format!("banned/{item}")))
    }

    /// How long a slot goes by one listing of the cancelled items, so that quick items share it.
    pub fn life_of_a_listing(&self) -> Duration {
        Duration::from_millis(if files::Mount::of(&self.dir).is_shared() { 100 } else { 1 })
    }

    pub fn cancelled(&self) -> Result<BTreeSet<u64>> {
        self.numbers_in("banned")
    }

    /// Records that a cancelled item had not started. It is cancelled, whatever a worker writes.
    pub fn withdraw(&self, item: u64) -> Result<()> {
        files::touch(&self.dir.join(format!("withdrawn/{item}")))
    }

    pub fn withdrawn(&self) -> Result<BTreeSet<u64>> {
        self.numbers_in("withdrawn")
    }

    fn numbers_in(&self, name: &str) -> Result<BTreeSet<u64>> {
        Ok(files::list(&self.dir.join(name))?.iter().filter_map(|name| name.parse().ok()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_cover_every_item_once_and_stay_few() {
        assert_eq!(PackedRun::cut(0, 2), [0_u64; 0]);
        assert_eq!(PackedRun::cut(3, 2), [1, 2, 3]);
        for (len, slots, most) in [(5_000, 2, 300), (1_000_000, 2, 300), (10_000_000, 2, 700)] {
            let ends = PackedRun::cut(len, slots);
            assert!(ends.is_sorted_by(|a, b| a < b) && ends.len() < most, "{len}: {}", ends.len());
            assert_eq!(ends[ends.len() - 2..], [len - 1, len]);
        }
    }
}
