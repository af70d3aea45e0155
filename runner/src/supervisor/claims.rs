//! How a worker claims ranges of items, and takes over those that other workers have left.

use std::{collections::BTreeMap, collections::HashSet, sync::Arc};

use jiff::Timestamp;
use sendoff_backend::Settings;
use sendoff_job::StoredJob;
use sendoff_store::{
    Cause, Claim, Ending, FailedAttempt, Failure, PackedReader, PackedRun, PackedRunDir, RangeView,
    Result,
};

use super::state::log_if_failed;
use crate::child::record_failed_attempt;

/// A range that this worker holds, and the number of its claim on it.
#[derive(Clone, Copy, Debug)]
pub(super) struct HeldRange {
    pub range: usize,
    pub number: u32,
    /// The items before this place do not wait for their parents.
    pub ready: usize,
}

pub(super) struct Claims<'a> {
    job: &'a StoredJob,
    pub run: Arc<PackedRun>,
    pub dir: PackedRunDir,
    claim: Claim,
    settings: Settings,
    /// The ranges before this one have been claimed by someone.
    untouched: usize,
    /// The ranges that had a claim when they were last listed.
    taken: BTreeMap<usize, u32>,
    finished: HashSet<usize>,
    /// Ranges that other workers have left, each with how its current item's attempt ended, if it had begun.
    left: Vec<(HeldRange, Option<FailedAttempt>)>,
    /// The other workers that held a range at the last search.
    pub busy_workers: Vec<u64>,
    /// In a map over results, how many of each range's first items have parents that have finished.
    ready: Option<Vec<usize>>,
    /// Whether the last search has found a range that nobody holds, and that waits for a parent.
    pub is_any_waiting: bool,
}

impl<'a> Claims<'a> {
    pub fn new(job: &'a StoredJob, claim: Claim, settings: Settings) -> Result<Self> {
        let run = PackedReader::new(job.dir()).run_of_worker(claim.worker)?;
        let dir = PackedRunDir::of(job.dir(), run.number);
        let (taken, finished, left, busy_workers) = Default::default();
        let ready = job.spec.each_result.map(|_| vec![0; run.ends.len()]);
        Ok(Self {
            job,
            run,
            dir,
            claim,
            settings,
            untouched: 0,
            taken,
            finished,
            left,
            busy_workers,
            ready,
            is_any_waiting: false,
        })
    }

    fn ready_in(&self, range: usize) -> usize {
        self.ready.as_ref().map_or(usize::MAX, |ready| ready[range])
    }

    /// Finds out how far each range's parents have come.
    fn look_at_parents(&mut self) -> Result<()> {
        let Some((ready, array)) = self.ready.as_mut().zip(self.job.input_array()?) else {
            return Ok(());
        };
        let is_open = |range: &usize| {
            ready[*range] < self.run.range(*range).count() && !self.finished.contains(range)
        };
        let open = Vec::from_iter((0..ready.len()).filter(is_open));
        let spans = Vec::from_iter(open.iter().flat_map(|range| self.run.items_of(*range)));
        let mut firsts = array.first_unfinished(&spans)?.into_iter();
        for range in open {
            let (mut count, mut is_unbroken) = (0, true);
            for (span, first) in self.run.items_of(range).zip(&mut firsts) {
                count += if is_unbroken { first - span.start } else { 0 };
                is_unbroken &= first == span.end;
            }
            ready[range] = count as usize;
        }
        Ok(())
    }

    /// The claim that this worker makes on a range now.
    fn claim_on(&self, range: usize) -> Result<Claim> {
        let mut claim = Claim { time: Timestamp::now(), ..self.claim.clone() };
        if let Some(parents) = &mut claim.parents {
            parents.own =
                self.job.restarts_of_own_parents(&Vec::from_iter(self.run.items_of(range)))?;
        }
        Ok(claim)
    }

    /// Looks for ranges whose holders have let go or have ended. Age alone never frees one.
    pub fn find_abandoned(&mut self) -> Result<()> {
        (self.left, self.busy_workers, self.is_any_waiting) = Default::default();
        let _moment = sendoff_store::files::Moment::begin();
        self.taken = self.dir.latest_claims()?;
        self.look_at_parents()?;
        for (&range, &number) in self.taken.iter().rev() {
            if self.finished.contains(&range) || range >= self.run.ends.len() {
                continue;
            }
            let next = HeldRange { range, number: number + 1, ready: self.ready_in(range) };
            let own = (self.claim.worker, self.claim.attempt);
            match Claim::summary(&self.dir.claim_path(range, number))? {
                (_, Some(tally)) if tally.total() == self.run.range(range).count() as u64 => {
                    self.finished.insert(range);
                }
                (_, Some(tally)) if tally.total() >= next.ready as u64 => {
                    self.is_any_waiting = true
                }
                (_, Some(_)) => self.left.push((next, None)),
                (holder, None) if (holder.worker, holder.attempt) == own => {}
                (holder, None) => {
                    let view = self.job.read_unit(holder.worker)?;
                    if !view.is_over(holder.attempt)? {
                        self.busy_workers.push(holder.worker);
                        continue;
                    }
                    let failed_attempt = match view.ending(holder.attempt)? {
                        Some(ending)
                            if self.job.growth(&view, holder.attempt, &ending)?.is_some() =>
                        {
                            Some(FailedAttempt::Outgrew)
                        }
                        // It was the worker that was cancelled, not the item.
                        Some(Ending::Interrupted(Cause::Cancelled)) => None,
                        Some(Ending::Interrupted(cause)) => Some(FailedAttempt::Interrupted(cause)),
                        Some(Ending::Failed(failure @ Failure::OutOfMemory)) => {
                            Some(FailedAttempt::Failed(failure))
                        }
                        _ => Some(FailedAttempt::WorkerLost),
                    };
                    self.left.push((next, failed_attempt));
                }
            }
        }
        Ok(())
    }

    /// Claims a range: one that was left, or else a new one.
    pub fn claim_next(&mut self) -> Result<Option<HeldRange>> {
        while let Some((held, failed_attempt)) = self.left.pop() {
            if self.claim_on(held.range)?.create(&self.dir.claim_path(held.range, held.number))? {
                if let Some(failed_attempt) = failed_attempt {
                    self.charge(held, self.blame(held, failed_attempt)?)?;
                }
                return Ok(Some(held));
            }
        }
        for range in self.untouched..self.run.ends.len() {
            let held = HeldRange { range, number: 1, ready: self.ready_in(range) };
            // Ranges are mostly taken in turn, so one listing spares many tries.
            let is_free = !self.taken.contains_key(&range);
            if is_free && held.ready == 0 {
                self.is_any_waiting = true;
                continue;
            }
            self.untouched += usize::from(self.untouched == range);
            if is_free {
                if self.claim_on(range)?.create(&self.dir.claim_path(range, 1))? {
                    self.taken.insert(range, 1);
                    return Ok(Some(held));
                }
                self.taken = self.dir.latest_claims()?;
            }
        }
        Ok(None)
    }

    /// When a whole worker is killed for its memory, any of its slots may have been the cause, so
    /// an item is blamed only if it has been through the loss of a worker before.
    fn blame(&self, held: HeldRange, failed_attempt: FailedAttempt) -> Result<FailedAttempt> {
        if matches!(failed_attempt, FailedAttempt::Failed(_))
            && self.settings.slots.unwrap_or(1) != 1
        {
            let view = self.view(held)?;
            let is_suspect =
                |place| view.failed_attempts(place).contains(&FailedAttempt::WorkerLost);
            if !view.first_unfinished().is_some_and(is_suspect) {
                return Ok(FailedAttempt::WorkerLost);
            }
        }
        Ok(failed_attempt)
    }

    fn view(&self, held: HeldRange) -> Result<RangeView> {
        let mut view = RangeView::new(&self.dir, &self.run, held.range);
        view.refresh(held.number).map(|()| view)
    }

    /// The item that the range's slot is running.
    pub fn current_item(&self, held: HeldRange) -> Result<Option<u64>> {
        let (first, view) = (self.run.range(held.range).start, self.view(held)?);
        Ok(view.first_unfinished().and_then(|place| self.run.items.get(first + place as u64)))
    }

    /// Records a failed attempt for the item that a process was running when it ended.
    pub fn charge(&self, held: HeldRange, failed_attempt: FailedAttempt) -> Result<()> {
        let view = self.view(held)?;
        let mut writer = view.writer()?;
        if let Some(place) = view.first_unfinished() {
            let path = self.dir.claim_path(held.range, held.number);
            writer.mark(place, Claim::log_lengths(&path))?;
            let earlier = view.failed_attempts(place);
            let item =
                self.run.items.get(self.run.range(held.range).start + place as u64).unwrap_or(0);
            let failed_attempt = match self.settings.growth_after(&(&failed_attempt).into()) {
                Some(_) => FailedAttempt::Outgrew,
                None => failed_attempt,
            };
            record_failed_attempt(
                (self.job, item),
                &mut writer,
                place,
                earlier,
                &failed_attempt,
                &self.settings,
            )?;
        }
        writer.flush()
    }

    pub fn release(&mut self, held: HeldRange) -> Result<()> {
        let view = self.view(held)?;
        if view.is_finished() {
            self.finished.insert(held.range);
        } else if let Some(ready) = &mut self.ready {
            // A parent may have been restarted.
            ready[held.range] = 0;
        }
        view.writer()?.seal(view.tally())?;
        let spans = self.run.items_of(held.range);
        let finished = spans.flatten().take(view.tally().total() as usize).collect();
        log_if_failed(self.job.tell_dependents(&finished));
        Ok(())
    }
}
