//! Reading a packed map: which run an item is in, and what its range says of it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, hash_map::Entry},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Attachment, Claim, FailedAttempt, FinalState, ItemView, PackedRun, PackedRunDir, RangeView,
    Tally,
};
use crate::{Failure, Outcome, Result, Stream, bail, error};

/// How many ranges are kept in memory.
const CACHED_RANGES: usize = 64;
/// The same while items are read out of order. It covers a map of some millions.
const CACHED_RANGES_OUT_OF_ORDER: usize = 512;

/// What is known of one item.
pub struct PackedItem {
    pub run: Arc<PackedRun>,
    pub claim: Option<Claim>,
    pub failed_attempts: Vec<FailedAttempt>,
    /// True while a worker is running this item.
    pub is_current: bool,
}

/// What a run's folder held when it was last read.
struct RunListing {
    closed: Option<Outcome>,
    withdrawn: BTreeSet<u64>,
    latest_claims: Option<BTreeMap<usize, u32>>,
}

/// Reads each file once until [`forget`](Self::forget) is called, so that its answers agree.
#[derive(Default)]
pub struct PackedReader {
    job_dir: PathBuf,
    runs: Vec<Arc<PackedRun>>,
    are_runs_current: bool,
    listings: HashMap<u32, RunListing>,
    /// The cached ranges, each with whether it has been read since the last `forget`.
    ranges: BTreeMap<(u32, usize), (RangeView, bool)>,
    finished_ranges: HashMap<(u32, usize), Tally>,
    pub is_read_out_of_order: bool,
}

impl PackedReader {
    pub fn new(job_dir: &Path) -> Self {
        Self { job_dir: job_dir.to_owned(), ..Self::default() }
    }

    fn dir(&self, run: &PackedRun) -> PackedRunDir {
        PackedRunDir::of(&self.job_dir, run.number)
    }

    pub fn runs(&mut self) -> Result<&[Arc<PackedRun>]> {
        while !self.are_runs_current {
            match PackedRunDir::of(&self.job_dir, self.runs.len() as u32 + 1).read()? {
                Some(run) => self.runs.push(Arc::new(run)),
                None => self.are_runs_current = true,
            }
        }
        Ok(&self.runs)
    }

    fn no_run(&self) -> crate::Error {
        error::damaged(&self.job_dir.join("passes"), "a packed run is missing")
    }

    pub fn run_of_worker(&mut self, worker: u64) -> Result<Arc<PackedRun>> {
        let found = self.runs()?.iter().find(|run| run.workers.contains(&worker)).cloned();
        found.ok_or_else(|| self.no_run())
    }

    /// The latest run that has the item, the range there, and its place in the range.
    fn locate(&mut self, item: u64) -> Result<(Arc<PackedRun>, usize, usize)> {
        let found =
            self.runs()?.iter().rev().find_map(|run| Some((run.clone(), run.place_of(item)?)));
        let (run, (range, place)) = found.ok_or_else(|| self.no_run())?;
        Ok((run, range, place))
    }

    /// The run that began an item's checkpoints, as of the run `number`.
    pub fn generation(runs: &[Arc<PackedRun>], number: u32, item: u64) -> u32 {
        let begins =
            |run: &&Arc<PackedRun>| run.number <= number && run.fresh.position(item).is_some();
        runs.iter().rev().find(begins).map_or(1, |run| run.number)
    }

    // `closed` is read before any claim, so a result from before the closing is never missed.
    fn listing(&mut self, run: &PackedRun) -> Result<&mut RunListing> {
        Ok(match self.listings.entry(run.number) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let dir = PackedRunDir::of(&self.job_dir, run.number);
                if !crate::files::exists(dir.path())? {
                    let dir = dir.path().display();
                    bail!(NotFound, "{dir} has been removed; submit the job again");
                }
                let (closed, withdrawn) = (dir.closed()?, dir.withdrawn()?);
                unknown.insert(RunListing { closed, withdrawn, latest_claims: None })
            }
        })
    }

    fn latest_claims(&mut self, run: &PackedRun, range: usize) -> Result<u32> {
        if self.listing(run)?.latest_claims.is_none() {
            self.listing(run)?.latest_claims = Some(self.dir(run).latest_claims()?);
        }
        let known = self.listing(run)?.latest_claims.as_ref();
        Ok(known.and_then(|known| known.get(&range).copied()).unwrap_or(0))
    }

    fn range(&mut self, run: &PackedRun, range: usize) -> Result<&mut RangeView> {
        let key = (run.number, range);
        let cached = self.ranges.get(&key);
        if !cached.is_some_and(|(view, is_current)| *is_current || view.is_finished()) {
            let (latest_claims, dir) = (self.latest_claims(run, range)?, self.dir(run));
            let known = self.ranges.remove(&key);
            let most =
                if self.is_read_out_of_order { CACHED_RANGES_OUT_OF_ORDER } else { CACHED_RANGES };
            if self.ranges.len() >= most {
                self.ranges.pop_first();
            }
            let mut view = known.map_or_else(|| RangeView::new(&dir, run, range), |(view, _)| view);
            view.refresh(latest_claims)?;
            self.ranges.insert(key, (view, true));
        }
        let view = self.ranges.get_mut(&key).map(|(view, _)| view);
        view.ok_or_else(|| error::damaged(&self.job_dir, "a range is missing"))
    }

    /// The failure of an item that has no record, if that is final.
    fn closing(&mut self, run: &PackedRun) -> Result<Option<Failure>> {
        Ok(self.listing(run)?.closed.as_ref().and_then(|closed| closed.failure.clone()))
    }

    fn record(&mut self, run: &PackedRun, range: usize, place: usize) -> Result<Option<ItemView>> {
        match self.latest_claims(run, range)? {
            0 => Ok(None),
            _ => self.range(run, range).map(|view| view.item(place)),
        }
    }

    /// The runs that have been closed though some of their ranges are not seen to be finished.
    pub fn closed_early(&mut self) -> Result<Vec<Arc<PackedRun>>> {
        let mut found = Vec::new();
        for run in self.runs()?.to_vec() {
            if matches!(self.closing(&run)?, Some(Failure::Lost { .. }))
                && !self.is_finished(&run)?
            {
                found.push(run);
            }
        }
        Ok(found)
    }

    pub fn final_state(&mut self, item: u64) -> Result<Option<FinalState>> {
        let (run, range, place) = self.locate(item)?;
        if self.listing(&run)?.withdrawn.contains(&item) {
            return Ok(Some(FinalState::Cancelled));
        }
        if let Some(found) = self.record(&run, range, place)? {
            return Ok(Some(found.final_state));
        }
        Ok(self.closing(&run)?.map(|failure| FinalState::of(Some(&failure))))
    }

    /// The item's encoded result or its failure, once it has either.
    pub fn outcome(&mut self, item: u64) -> Result<Option<Result<Vec<u8>, Failure>>> {
        let (run, range, place) = self.locate(item)?;
        if self.listing(&run)?.withdrawn.contains(&item) {
            return Ok(Some(Err(Failure::Cancelled)));
        }
        match self.record(&run, range, place)? {
            Some(found) => Ok(Some(self.range(&run, range)?.outcome(found)?.map(<[u8]>::to_vec))),
            // The seal may be newer than the view, so only a view read after it can show damage.
            None if self.finished_range(&run, range)?.is_some() => {
                let cached = self.ranges.entry((run.number, range));
                cached.and_modify(|(_, is_current)| *is_current = false);
                let path = self.dir(&run).claim_path(range, 1);
                match self.range(&run, range)?.item(place) {
                    Some(_) => self.outcome(item),
                    None => Err(error::damaged(&path, "a record is unreadable")),
                }
            }
            None => Ok(self.closing(&run)?.map(Err)),
        }
    }

    pub fn describe(&mut self, item: u64) -> Result<PackedItem> {
        let (run, range, place) = self.locate(item)?;
        let view = self.range(&run, range)?;
        let is_current = view.is_current(place);
        let (claim, failed_attempts) =
            (view.claim_of(place).cloned(), view.failed_attempts(place).to_vec());
        Ok(PackedItem { run, claim, failed_attempts, is_current })
    }

    /// The claim under which an item has ended, or is running.
    pub fn claim_if_begun(&mut self, item: u64) -> Result<Option<&Claim>> {
        let (run, range, place) = self.locate(item)?;
        let view = self.range(&run, range)?;
        Ok(view.claim_of(place).filter(|_| view.item(place).is_some() || view.is_current(place)))
    }

    pub fn attachment(&mut self, item: u64, kind: Attachment) -> Result<Option<Vec<u8>>> {
        let (run, range, place) = self.locate(item)?;
        self.range(&run, range)?.attachment(place, kind)
    }

    /// Closes the files of results that have been read.
    pub fn close_files(&mut self) {
        self.ranges.values_mut().for_each(|(view, _)| view.close());
    }

    /// How many runs an item had before the packed run `number`, and how many attempts in them.
    pub fn earlier_runs(&mut self, number: u32, item: u64) -> Result<(u32, u32)> {
        let earlier: Vec<_> =
            self.runs()?.iter().filter(|run| run.number < number).cloned().collect();
        let (mut runs, mut attempts) = (0, 0);
        for run in earlier {
            let Some((range, place)) = run.place_of(item) else { continue };
            runs += 1;
            // A restart is the cure for a damaged claim, so such a claim must not fail the new run.
            attempts += self.range(&run, range).map_or(1, |view| view.attempts(place));
        }
        Ok((runs, attempts))
    }

    /// The highest run number of any item.
    pub fn highest_run(&mut self) -> Result<u32> {
        let spans = self.runs()?.iter().flat_map(|run| run.items.spans());
        let mut edges: Vec<_> = spans.flat_map(|span| [(span.start, 1), (span.end, -1)]).collect();
        edges.sort_unstable();
        let depths = edges.iter().scan(0, |depth: &mut i32, (_, step)| {
            *depth += step;
            Some(depth.unsigned_abs())
        });
        Ok(depths.max().unwrap_or(1))
    }

    /// The parts of logs that the item printed, through all runs.
    pub fn printed(&mut self, item: u64, stream: Stream) -> Result<Vec<(PathBuf, Range<u64>)>> {
        let mut parts = Vec::new();
        for run in self.runs()?.to_vec() {
            if let Some((range, place)) = run.place_of(item) {
                parts.extend(self.range(&run, range)?.printed(place, stream));
            }
        }
        Ok(parts)
    }

    /// The part of a log that the item printed in the attempt that gave it its outcome.
    pub fn printed_last(
        &mut self,
        item: u64,
        stream: Stream,
    ) -> Result<Option<(PathBuf, Range<u64>)>> {
        let (run, range, place) = self.locate(item)?;
        Ok(self.range(&run, range)?.printed_last(place, stream))
    }

    /// The tally of a range that is sealed and finished, from its last record alone.
    fn finished_range(&mut self, run: &PackedRun, range: usize) -> Result<Option<Tally>> {
        let key = (run.number, range);
        if !self.finished_ranges.contains_key(&key)
            && let number @ 1.. = self.latest_claims(run, range)?
            && let (_, Some(tally)) = Claim::summary(&self.dir(run).claim_path(range, number))?
            && tally.total() == run.range(range).count() as u64
        {
            self.finished_ranges.insert(key, tally);
        }
        Ok(self.finished_ranges.get(&key).copied())
    }

    /// The tally of the whole range that starts at `item`, and its end, if that is quick to say.
    pub fn range_tally(&mut self, item: u64) -> Result<Option<(Tally, u64)>> {
        let (run, range, place) = self.locate(item)?;
        let positions = run.range(range);
        let end = item + (positions.end - positions.start);
        let is_unbroken = place == 0 && run.items.get(positions.end - 1) == Some(end - 1);
        if !is_unbroken || self.runs.len() > 1 || !self.listing(&run)?.withdrawn.is_empty() {
            return Ok(None);
        }
        let is_untouched = self.latest_claims(&run, range)? == 0 && self.closing(&run)?.is_none();
        let tally =
            if is_untouched { Some(Tally::default()) } else { self.finished_range(&run, range)? };
        Ok(tally.map(|tally| (tally, end)))
    }

    pub fn is_finished(&mut self, run: &PackedRun) -> Result<bool> {
        for range in (0..run.ends.len()).rev() {
            if self.finished_range(run, range)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The holders of ranges that have items to go.
    pub fn holders(&mut self) -> Result<Vec<Claim>> {
        let mut holders = Vec::new();
        for run in self.runs()?.to_vec() {
            for range in 0..run.ends.len() {
                if self.latest_claims(&run, range)? > 0
                    && self.finished_range(&run, range)?.is_none()
                {
                    let view = self.range(&run, range)?;
                    holders.extend(view.holder().filter(|_| !view.is_finished()).cloned());
                }
            }
        }
        Ok(holders)
    }

    pub fn cancel(&mut self, item: u64) -> Result<()> {
        let (run, ..) = self.locate(item)?;
        // A slot looks for the marker before it starts an item, so one not yet reached never starts.
        self.dir(&run).mark_cancelled(item)?;
        self.forget();
        if self.final_state(item)?.is_none() && self.describe(item)?.claim.is_some() {
            // The slot that holds its range may still begin it on an older listing.
            std::thread::sleep(self.dir(&run).life_of_a_listing());
            self.forget();
        }
        if self.final_state(item)?.is_none() && !self.describe(item)?.is_current {
            self.dir(&run).withdraw(item)?;
        }
        Ok(())
    }

    /// The items that have been cancelled, and that a slot has yet to stop.
    pub fn being_cancelled(&mut self) -> Result<Vec<u64>> {
        let mut items = Vec::new();
        for run in self.runs()?.to_vec() {
            for item in self.dir(&run).cancelled()? {
                if self.locate(item)?.0.number == run.number && self.final_state(item)?.is_none() {
                    items.push(item);
                }
            }
        }
        Ok(items)
    }

    pub fn forget(&mut self) {
        self.are_runs_current = false;
        self.listings.clear();
        self.ranges.values_mut().for_each(|(_, is_current)| *is_current = false);
    }
}
