//! Reading a packed map: which run an item is in, and what its range says of it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Claim, FailedAttempt, FinalState, ItemView, PackedRun, PackedRunDir, RangeView, Tally,
};
use crate::{
    Failure, Result, error,
    folder::await_visible,
    unit::{Outcome, Stream},
};

/// So many ranges are kept in memory.
const CACHED_RANGES: usize = 64;

/// Why an item has no record, though every worker of its pass completed.
pub const NO_RECORD: &str = "its record is damaged; restart it";

/// What is known of one item.
pub struct PackedItem {
    pub pass: Arc<PackedRun>,
    pub claim: Option<Claim>,
    pub failed_attempts: Vec<FailedAttempt>,
    /// Whether the holder of its range is at it.
    pub is_reached: bool,
}

/// What a pass's folder held when it was last looked at.
struct Glimpse {
    closed: Option<Outcome>,
    withdrawn: BTreeSet<u64>,
    takes: Option<BTreeMap<usize, u32>>,
}

/// Answers from one moment: what it reads, it reads once until [`forget`](Self::forget) is called.
pub struct PackedReader {
    job_dir: PathBuf,
    passes: Vec<Arc<PackedRun>>,
    are_passes_current: bool,
    glimpses: HashMap<u32, Glimpse>,
    /// Each with whether it is current.
    ranges: BTreeMap<(u32, usize), (RangeView, bool)>,
    finished_ranges: HashMap<(u32, usize), Tally>,
}

impl PackedReader {
    pub fn new(job_dir: &Path) -> Self {
        let (passes, glimpses, ranges, finished_ranges) = Default::default();
        Self {
            job_dir: job_dir.to_owned(),
            passes,
            are_passes_current: false,
            glimpses,
            ranges,
            finished_ranges,
        }
    }

    fn dir(&self, pass: &PackedRun) -> PackedRunDir {
        PackedRunDir::of(&self.job_dir, pass.number)
    }

    pub fn runs(&mut self) -> Result<&[Arc<PackedRun>]> {
        while !self.are_passes_current {
            match PackedRunDir::of(&self.job_dir, self.passes.len() as u32 + 1).read()? {
                Some(pass) => self.passes.push(Arc::new(pass)),
                None => self.are_passes_current = true,
            }
        }
        Ok(&self.passes)
    }

    fn no_pass(&self) -> crate::Error {
        error::damaged(&self.job_dir.join("passes"), "a pass is missing")
    }

    pub fn run_of_worker(&mut self, worker: u64) -> Result<Arc<PackedRun>> {
        let found = self.runs()?.iter().find(|pass| pass.workers.contains(&worker)).cloned();
        found.ok_or_else(|| self.no_pass())
    }

    /// The latest pass that has the item, the range there, and its place in the range.
    fn locate(&mut self, item: u64) -> Result<(Arc<PackedRun>, usize, usize)> {
        let found = self
            .runs()?
            .iter()
            .rev()
            .find_map(|pass| Some((pass.clone(), pass.items.position(item)?)));
        let (pass, position) = found.ok_or_else(|| self.no_pass())?;
        let range = pass.range_at(position);
        let place = (position - pass.range(range).start) as usize;
        Ok((pass, range, place))
    }

    /// The pass that began an item's checkpoints, as of the pass `number`.
    pub fn generation(passes: &[Arc<PackedRun>], number: u32, item: u64) -> u32 {
        let begins =
            |pass: &&Arc<PackedRun>| pass.number <= number && pass.fresh.position(item).is_some();
        passes.iter().rev().find(begins).map_or(1, |pass| pass.number)
    }

    // `closed` is read before any claim, so a result from before the closing is never missed.
    fn glimpse(&mut self, pass: &PackedRun) -> Result<&mut Glimpse> {
        use std::collections::hash_map::Entry;
        Ok(match self.glimpses.entry(pass.number) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let dir = PackedRunDir::of(&self.job_dir, pass.number);
                if dir.is_missing() {
                    return Err(error::damaged(&self.job_dir, "it has been removed"));
                }
                unknown.insert(Glimpse {
                    closed: dir.closed()?,
                    withdrawn: dir.withdrawn()?,
                    takes: None,
                })
            }
        })
    }

    fn takes(&mut self, pass: &PackedRun, range: usize) -> Result<u32> {
        if self.glimpse(pass)?.takes.is_none() {
            self.glimpse(pass)?.takes = Some(self.dir(pass).takes()?);
        }
        Ok(self
            .glimpse(pass)?
            .takes
            .as_ref()
            .and_then(|takes| takes.get(&range).copied())
            .unwrap_or(0))
    }

    fn range(&mut self, pass: &PackedRun, range: usize) -> Result<&mut RangeView> {
        let key = (pass.number, range);
        let is_usable = self
            .ranges
            .get(&key)
            .is_some_and(|(view, is_current)| *is_current || view.is_finished());
        if !is_usable {
            let (takes, dir) = (self.takes(pass, range)?, self.dir(pass));
            let known = self.ranges.remove(&key);
            if self.ranges.len() >= CACHED_RANGES {
                self.ranges.pop_first();
            }
            let mut view =
                known.map_or_else(|| RangeView::new(&dir, pass, range), |(view, _)| view);
            view.refresh(takes)?;
            self.ranges.insert(key, (view, true));
        }
        let job_dir = &self.job_dir;
        self.ranges
            .get_mut(&key)
            .map(|(view, _)| view)
            .ok_or_else(|| error::damaged(job_dir, "a range is missing"))
    }

    /// The failure of an item that has no record, if that is final.
    fn closing(&mut self, pass: &PackedRun) -> Result<Option<Failure>> {
        Ok(self.glimpse(pass)?.closed.as_ref().and_then(|closed| closed.failure.clone()))
    }

    fn record(&mut self, pass: &PackedRun, range: usize, place: usize) -> Result<Option<ItemView>> {
        let read = |reader: &mut Self| match reader.takes(pass, range)? {
            0 => Ok(None),
            _ => reader.range(pass, range).map(|view| view.item(place)),
        };
        let mut found = read(self);
        if matches!(found, Ok(None))
            && matches!(self.closing(pass)?, Some(Failure::Lost { message }) if message == NO_RECORD)
        {
            // Another node's records may show after the end of their pass.
            await_visible(&self.job_dir.clone(), || {
                self.forget();
                found = read(self);
                !matches!(found, Ok(None))
            });
        }
        found
    }

    pub fn final_state(&mut self, item: u64) -> Result<Option<FinalState>> {
        let (pass, range, place) = self.locate(item)?;
        if self.glimpse(&pass)?.withdrawn.contains(&item) {
            return Ok(Some(FinalState::Cancelled));
        }
        if let Some(found) = self.record(&pass, range, place)? {
            return Ok(Some(found.final_state));
        }
        Ok(self.closing(&pass)?.map(|failure| FinalState::of(Some(&failure))))
    }

    /// The item's encoded result or its failure, once it has either.
    pub fn outcome(&mut self, item: u64) -> Result<Option<Result<Vec<u8>, Failure>>> {
        let (pass, range, place) = self.locate(item)?;
        if self.glimpse(&pass)?.withdrawn.contains(&item) {
            return Ok(Some(Err(Failure::Cancelled)));
        }
        match self.record(&pass, range, place)? {
            Some(found) => Ok(Some(self.range(&pass, range)?.outcome(found)?.map(<[u8]>::to_vec))),
            // The seal may be newer than the view, so only a view read after it can show damage.
            None if self.finished_range(&pass, range)?.is_some() => {
                self.ranges
                    .entry((pass.number, range))
                    .and_modify(|(_, is_current)| *is_current = false);
                match self.range(&pass, range)?.item(place) {
                    Some(_) => self.outcome(item),
                    None => Err(error::damaged(
                        &self.dir(&pass).claim_path(range, 1),
                        "a record is unreadable",
                    )),
                }
            }
            None => Ok(self.closing(&pass)?.map(Err)),
        }
    }

    pub fn describe(&mut self, item: u64) -> Result<PackedItem> {
        let (pass, range, place) = self.locate(item)?;
        let view = self.range(&pass, range)?;
        let is_reached = view.holder().is_some() && view.first_unfinished() == Some(place);
        let (claim, failed_attempts) =
            (view.claim_of(place).cloned(), view.failed_attempts(place).to_vec());
        Ok(PackedItem { pass, claim, failed_attempts, is_reached })
    }

    /// The parts of logs that the item printed, through all passes.
    pub fn printed(&mut self, item: u64, stream: Stream) -> Result<Vec<(PathBuf, Range<u64>)>> {
        let mut parts = Vec::new();
        for pass in self.runs()?.to_vec() {
            if let Some(position) = pass.items.position(item) {
                let range = pass.range_at(position);
                parts.extend(
                    self.range(&pass, range)?
                        .printed((position - pass.range(range).start) as usize, stream),
                );
            }
        }
        Ok(parts)
    }

    /// The tally of a range that is sealed and finished, from its last record alone.
    fn finished_range(&mut self, pass: &PackedRun, range: usize) -> Result<Option<Tally>> {
        let key = (pass.number, range);
        if !self.finished_ranges.contains_key(&key)
            && let take @ 1.. = self.takes(pass, range)?
            && let (_, Some(tally)) = Claim::glance(&self.dir(pass).claim_path(range, take))?
            && tally.total() == pass.range(range).count() as u64
        {
            self.finished_ranges.insert(key, tally);
        }
        Ok(self.finished_ranges.get(&key).copied())
    }

    /// The items of each range of the first pass, which tend to finish in order.
    pub fn strides(&mut self) -> Result<Vec<Range<u64>>> {
        Ok(self.runs()?.first().map_or_else(Vec::new, |pass| {
            (0..pass.ends.len()).map(|range| pass.range(range)).collect()
        }))
    }

    /// The tally of the whole range that starts at `item`, and its end, if that is quick to say.
    pub fn shortcut(&mut self, item: u64) -> Result<Option<(Tally, u64)>> {
        let (pass, range, place) = self.locate(item)?;
        if place > 0 || self.passes.len() > 1 || !self.glimpse(&pass)?.withdrawn.is_empty() {
            return Ok(None);
        }
        let is_untouched = self.takes(&pass, range)? == 0 && self.closing(&pass)?.is_none();
        let tally =
            if is_untouched { Some(Tally::default()) } else { self.finished_range(&pass, range)? };
        Ok(tally.map(|tally| (tally, pass.range(range).end)))
    }

    pub fn is_finished(&mut self, pass: &PackedRun) -> Result<bool> {
        for range in (0..pass.ends.len()).rev() {
            if self.finished_range(pass, range)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The holders of ranges that have items to go.
    pub fn holders(&mut self) -> Result<Vec<Claim>> {
        let mut holders = Vec::new();
        for pass in self.runs()?.to_vec() {
            for range in 0..pass.ends.len() {
                if self.takes(&pass, range)? > 0 && self.finished_range(&pass, range)?.is_none() {
                    let view = self.range(&pass, range)?;
                    holders.extend(view.holder().filter(|_| !view.is_finished()).cloned());
                }
            }
        }
        Ok(holders)
    }

    pub fn cancel(&mut self, item: u64) -> Result<()> {
        let (pass, ..) = self.locate(item)?;
        // A slot looks for the marker before it starts an item, so one not yet reached never starts.
        self.dir(&pass).mark_cancelled(item)?;
        self.forget();
        if self.final_state(item)?.is_none() && !self.describe(item)?.is_reached {
            self.dir(&pass).withdraw(item)?;
        }
        Ok(())
    }

    pub fn forget(&mut self) {
        self.are_passes_current = false;
        self.glimpses.clear();
        self.ranges.values_mut().for_each(|(_, is_current)| *is_current = false);
    }
}
