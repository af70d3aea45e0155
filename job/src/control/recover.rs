//! Restarting the jobs that have failed only because one that they need had.

use std::{collections::HashSet, sync::Arc};

use jiff::SignedDuration;
use sendoff_store::{Failure, FinalState, JobId, Result, Selection};

use crate::{
    Batch, Parents, StoredJob, dependencies::parent_ids, items::only, lookup, origins::Share,
};

/// A job is submitted after those that it names, by a clock that is less wrong than this.
const MOST_SKEW: SignedDuration = SignedDuration::from_hours(1);

impl StoredJob {
    /// Restarts the items that have failed for this job, directly or through others, unless what they
    /// need is failed still. Gives each new batch with its job, and the number of items.
    pub fn restart_dependents(&self) -> Result<(Vec<(JobId, Batch)>, u64)> {
        let mut upstream: HashSet<JobId> =
            self.spec.reuses.iter().copied().chain([self.spec.id]).collect();
        let earliest =
            self.other_origins()?.map(|job| job.spec.submitted).fold(self.spec.submitted, Ord::min);
        let is_late_enough =
            |job: &StoredJob| job.spec.submitted.duration_until(earliest) < MOST_SKEW;
        let later =
            lookup::newest_first(self.folder.clone(), "").flatten().take_while(is_late_enough);
        let mut left = Vec::from_iter(later.map(Arc::new));
        let (mut batches, mut count) = (Vec::new(), 0);
        left.reverse();
        let mut downstream = Vec::new();
        while let found @ [_, ..] =
            &left.extract_if(.., |job| job.needs_any_of(&upstream)).collect::<Vec<_>>()[..]
        {
            upstream.extend(found.iter().map(|job| job.spec.id));
            downstream.extend_from_slice(found);
        }
        // A job with several parents can be restarted only after all of them. No item is restarted twice.
        let mut restarted = HashSet::new();
        loop {
            let before = count;
            for job in &downstream {
                let is_new = |item: &u64| restarted.insert((job.spec.id, *item));
                let items: Selection = job.items_to_recover()?.iter().filter(is_new).collect();
                count += items.len();
                batches.extend(job.restart(items, Box::default())?);
            }
            if count == before {
                return Ok((batches, count));
            }
        }
    }

    fn needs_any_of(&self, jobs: &HashSet<JobId>) -> bool {
        let parents = parent_ids(&self.spec.options).map(|(id, _)| id).chain(self.spec.each_result);
        parents.chain(self.spec.reuses.iter().copied()).any(|id| jobs.contains(&id.whole()))
    }

    /// Its own items that have failed for a parent, and whose parents no longer stand in their way.
    fn items_to_recover(&self) -> Result<Selection> {
        let is_failed = |parents| matches!(parents, Parents::Failed(_));
        if is_failed(self.read_parents(&self.spec.options, &|_, _| Ok(()))?) {
            return Ok(Selection::default());
        }
        let own = Share::own(self, self.storage.files().own.spans().collect());
        let (failed, mut chosen) =
            (own.select(|_, state| Ok(state? == Some(FinalState::Failed)))?, Selection::default());
        for item in failed.iter() {
            if let Some(Ok(Err(Failure::Dependency { .. }))) =
                self.storage.outcomes(&only(item), 0).pop()
                && !matches!(
                    self.read_own_parent(item, &|_, _| Ok(()))?,
                    Parents::Failed(Failure::Dependency { .. })
                )
            {
                chosen.push(item);
            }
        }
        Ok(chosen)
    }
}
