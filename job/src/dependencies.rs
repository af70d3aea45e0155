//! Jobs that a job names: those it runs after, and the one whose checkpoint it starts from.

use std::{collections::HashSet, ops::Range};

use sendoff_backend::{Control, SchedulerId, Settings};
use sendoff_store::{Failure, JobId, Result, error, packed::PackedReader, unit::Unit};

use super::{StoredJob, observe};

/// What the folder says of the jobs that one must run after.
#[derive(Debug, PartialEq, Eq)]
pub enum Parents {
    Done,
    Failed(Failure),
    /// Some have no outcome. These scheduler jobs, of which there may be none yet, are theirs.
    Unfinished(Vec<SchedulerId>),
}

impl Parents {
    pub fn behind(self) -> Vec<SchedulerId> {
        match self {
            Self::Unfinished(jobs) => jobs,
            _ => Vec::new(),
        }
    }
}

/// Each parent, and whether it has to complete.
fn named(options: &Settings) -> impl Iterator<Item = (JobId, bool)> {
    let strict = options.after.iter().flatten().map(|id| (*id, true));
    strict.chain(options.after_any.iter().flatten().map(|id| (*id, false)))
}

impl StoredJob {
    fn items_of(&self, id: JobId) -> Range<u64> {
        id.index().map_or(0..self.spec.len, |index| index..index + 1)
    }

    fn has_ended(&self, id: JobId) -> Result<bool> {
        let items = self.items_of(id);
        Ok(self.scan_unfinished(std::slice::from_ref(&items))? == [items.end])
    }

    /// Refuses names that could never be honoured.
    pub(super) fn check_references(&self, options: &Settings) -> Result<()> {
        for (id, _) in named(options) {
            let parent = StoredJob::open(&self.folder, id)?;
            if id.whole() == self.spec.id {
                return Err(error::invalid(format!("job {id} cannot run after itself")));
            }
            if parent.spec.backend != self.spec.backend && !parent.has_ended(id)? {
                let (theirs, ours) = (parent.spec.backend, self.spec.backend);
                return Err(error::invalid(format!(
                    "a {ours} job cannot be queued behind {id}, a {theirs} job; wait for that one first"
                )));
            }
        }
        if let Some(id) = options.resume_from {
            let source = StoredJob::open(&self.folder, id)?;
            if (id.index().is_some() || !source.spec.shape.is_array()) && source.has_ended(id)? {
                let (unit, generation) = source.latest_checkpoints(id.index().unwrap_or(0))?;
                if unit.checkpoints(generation).newest()?.is_none()
                    && !unit.work_dir(generation).exists()
                {
                    return Err(error::invalid(format!(
                        "job {id} ended without a checkpoint, so there is none to resume from"
                    )));
                }
            }
        }
        Ok(())
    }

    /// An item's folder, and the number of the checkpoints and the work folder in use.
    pub fn latest_checkpoints(&self, item: u64) -> Result<(Unit, u32)> {
        let generation = match self.is_packed() {
            true => PackedReader::generation(self.packed().runs()?, u32::MAX, item),
            false => self.read_unit(item)?.submission.generation,
        };
        Ok((self.item(item), generation))
    }

    /// What `resume_from` gives this item. From a whole array, that is the item of the same index.
    pub fn resume_source(&self, item: u64) -> Result<Option<(Unit, u32)>> {
        let Some(id) = self.spec.options.resume_from else { return Ok(None) };
        let source = StoredJob::open(&self.folder, id)?;
        let item = id.index().unwrap_or(if source.spec.shape.is_array() { item } else { 0 });
        (item < source.spec.len).then(|| source.latest_checkpoints(item)).transpose()
    }

    /// Fails those of these queued units that need one of `parents`, if it did not complete.
    ///
    /// They would find that out when they start, but another parent may keep them from starting.
    pub fn fail_if_orphaned(&self, units: &[u64], parents: &HashSet<JobId>) -> Result<()> {
        let (mut failed, epoch) = (HashSet::new(), self.epoch()?);
        for &id in parents {
            let has_failed = !self.folder.has_job(id)? || {
                let parent = StoredJob::open(&self.folder, id)?;
                let tally = parent.tally(parent.items_of(id))?;
                tally.failed + tally.cancelled > 0
            };
            failed.extend(has_failed.then_some(id));
        }
        let mut orphans = Vec::new();
        for &index in units.iter().filter(|_| !failed.is_empty()) {
            let view = self.read_unit(index)?;
            let has_begun =
                view.last_attempt()?.is_some_and(|last| last.run == view.submission.run);
            let needed = self.settings(&view)?.after.unwrap_or_default();
            if let Some(parent) = needed.into_iter().find(|id| failed.contains(id))
                && !has_begun
                && !view.is_finished()
                && view.stop_marker().is_none()
                // It may have been restarted meanwhile, after its parent was.
                && self.epoch()? == epoch
            {
                self.commit(&view, Some(Failure::Dependency { parent }))?;
                orphans.push(view);
            }
        }
        if let Err(error) = self.tell(&self.queued(&orphans)?, &Control::Cancel) {
            sendoff_store::warn!(
                "job {} has failed, but is still in the queue: {error}",
                self.spec.id
            );
        }
        Ok(())
    }

    /// With `tend`, parents whose scheduler jobs have ended are first given an outcome or a successor.
    pub fn parents(&self, options: &Settings, tend: bool) -> Result<Parents> {
        let (mut jobs, mut are_done) = (HashSet::new(), true);
        for (id, must_complete) in named(options) {
            let failed = Parents::Failed(Failure::Dependency { parent: id });
            if !self.folder.has_job(id)? {
                if must_complete {
                    return Ok(failed);
                }
                continue;
            }
            let parent = StoredJob::open(&self.folder, id)?;
            let items = parent.items_of(id);
            let units = if parent.is_packed() { 0..parent.unit_count()? } else { items.clone() };
            if tend {
                observe(units.clone().map(|index| (&parent, index)), true)?;
            }
            let tally = parent.tally(items.clone())?;
            if must_complete && tally.failed + tally.cancelled > 0 {
                return Ok(failed);
            }
            if tally.total() < items.end - items.start {
                are_done = false;
                for index in units.clone().filter(|_| parent.spec.backend == self.spec.backend) {
                    let view = parent.read_unit(index)?;
                    if let Some(place) =
                        parent.scheduler_job(&view)?.filter(|_| !view.is_finished())
                    {
                        jobs.insert(
                            place
                                .array
                                .filter(|_| units.end - units.start > 1)
                                .unwrap_or(place.queued.id),
                        );
                    }
                }
            }
        }
        Ok(if are_done { Parents::Done } else { Parents::Unfinished(jobs.into_iter().collect()) })
    }
}
