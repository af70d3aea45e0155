//! How a worker comes by ranges of items.

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;
use sendoff_backend::Settings;
use sendoff_store::{
    Result,
    journal::Ending,
    packed::{Claim, Pass, PassDir, RangeView, Setback},
};

use crate::{child::settle, job::StoredJob};

/// A range that this worker holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Held {
    pub range: usize,
    pub take: u32,
}

pub(super) struct Claims<'a> {
    job: &'a StoredJob,
    pub pass: Arc<Pass>,
    pub dir: PassDir,
    claim: Claim,
    settings: Settings,
    /// The ranges before this one have been claimed by someone.
    untouched: usize,
    finished: HashSet<usize>,
    /// Ranges that others have left, each with whether its holder died at an item, and of what.
    left: Vec<(Held, Option<Setback>)>,
    /// The other workers that held a range at the last sweep.
    pub busy_workers: Vec<u64>,
}

impl<'a> Claims<'a> {
    pub fn new(job: &'a StoredJob, claim: Claim, settings: Settings) -> Result<Self> {
        let pass = job.packed().pass_of_worker(claim.worker)?;
        let dir = PassDir::of(job.dir(), pass.number);
        let (finished, left, busy_workers) = Default::default();
        Ok(Self { job, pass, dir, claim, settings, untouched: 0, finished, left, busy_workers })
    }

    /// Looks for ranges whose holders have let go or have ended. Age alone never frees one.
    pub fn sweep(&mut self) -> Result<()> {
        (self.left, self.busy_workers) = Default::default();
        for (range, take) in self.dir.takes()?.into_iter().rev() {
            if self.finished.contains(&range) || range >= self.pass.ends.len() {
                continue;
            }
            let next = Held { range, take: take + 1 };
            match Claim::glance(&self.dir.claim_path(range, take))? {
                (_, Some(tally)) if tally.total() == self.pass.range(range).count() as u64 => {
                    self.finished.insert(range);
                }
                (_, Some(_)) => self.left.push((next, None)),
                (holder, None)
                    if (holder.worker, holder.attempt)
                        == (self.claim.worker, self.claim.attempt) => {}
                (holder, None) => {
                    let view = self.job.look(holder.worker)?;
                    if !view.is_over(holder.attempt)? {
                        self.busy_workers.push(holder.worker);
                        continue;
                    }
                    let setback = match view.ending(holder.attempt)? {
                        // It was the worker that was cancelled, not the item.
                        Some(Ending::Interrupted(sendoff_store::Cause::Cancelled)) => None,
                        Some(Ending::Interrupted(cause)) => Some(Setback::Interrupted(cause)),
                        Some(Ending::Failed(failure @ sendoff_store::Failure::OutOfMemory)) => {
                            Some(Setback::Failed(failure))
                        }
                        _ => Some(Setback::WorkerLost),
                    };
                    self.left.push((next, setback));
                }
            }
        }
        Ok(())
    }

    /// Claims a range: one that was left, or else a new one.
    pub fn take(&mut self) -> Result<Option<Held>> {
        let claim = Claim { time: Timestamp::now(), ..self.claim.clone() };
        while let Some((held, setback)) = self.left.pop() {
            if claim.take(&self.dir.claim_path(held.range, held.take))? {
                if let Some(setback) = setback {
                    self.charge(held, self.benefit_of_the_doubt(held, setback)?)?;
                }
                return Ok(Some(held));
            }
        }
        while self.untouched < self.pass.ends.len() {
            let held = Held { range: self.untouched, take: 1 };
            self.untouched += 1;
            let path = self.dir.claim_path(held.range, held.take);
            if !path.exists() && claim.take(&path)? {
                return Ok(Some(held));
            }
        }
        Ok(None)
    }

    /// When a whole worker is killed for its memory, any of its slots may have been the cause, so
    /// an item is blamed only if it has been through the loss of a worker before.
    fn benefit_of_the_doubt(&self, held: Held, setback: Setback) -> Result<Setback> {
        if !matches!(setback, Setback::Failed(_)) || self.settings.slots.unwrap_or(1) == 1 {
            return Ok(setback);
        }
        let view = self.view(held)?;
        let is_suspect = |place| view.setbacks(place).contains(&Setback::WorkerLost);
        Ok(if view.first_unfinished().is_some_and(is_suspect) {
            setback
        } else {
            Setback::WorkerLost
        })
    }

    fn view(&self, held: Held) -> Result<RangeView> {
        let mut view = RangeView::new(&self.dir, &self.pass, held.range);
        view.refresh(held.take).map(|()| view)
    }

    /// The item that a slot is at.
    pub fn current_item(&self, held: Held) -> Result<Option<u64>> {
        let place = self.view(held)?.first_unfinished();
        Ok(place.and_then(|place| {
            self.pass.items.get(self.pass.range(held.range).start + place as u64)
        }))
    }

    /// Records what befell the item that a process was at when it ended.
    pub fn charge(&self, held: Held, setback: Setback) -> Result<()> {
        let view = self.view(held)?;
        let mut writer = view.writer()?;
        if let Some(place) = view.first_unfinished() {
            writer.mark(place, Claim::log_lengths(&self.dir.claim_path(held.range, held.take)))?;
            settle(&mut writer, place, (view.setbacks(place), setback), &self.settings)?;
        }
        writer.flush()
    }

    pub fn release(&mut self, held: Held) -> Result<()> {
        let view = self.view(held)?;
        if view.is_finished() {
            self.finished.insert(held.range);
        }
        view.writer()?.seal(view.tally())
    }
}
