//! Items whose parents have run again since they began. Restarts are counted, so no clock matters.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use sendoff_store::{ErrorKind, Failure, JobId, ParentRuns, Result, Selection};

use crate::{JobSpec, Parents, StoredJob, dependencies::parent_ids, items::Spans, origins::Share};

/// Staleness is followed through this many stages, since a listing reads them for each job.
const MOST_STAGES: u32 = 16;

impl JobSpec {
    pub fn has_parents(&self) -> bool {
        self.each_result.is_some() || parent_ids(&self.options).next().is_some()
    }
}

impl StoredJob {
    /// How often the parents of the whole job have been restarted. One that has been removed counts as never.
    pub fn restarts_of_parents(&self) -> Result<u64> {
        let of_parent = |(id, _)| match StoredJob::open(&self.folder, id) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
            parent => parent?.restarts(id.index()),
        };
        parent_ids(&self.spec.options).map(of_parent).sum()
    }

    /// In a map over results, each of these items whose own parent has been restarted, and how often.
    pub fn restarts_of_own_parents(&self, items: Spans) -> Result<Vec<(u64, u32)>> {
        let array = match self.input_array() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            array => array?,
        };
        let mut own = Vec::new();
        for share in array.map_or(Ok(Vec::new()), |array| array.shares(items))? {
            let counts = share.restarts()?.unwrap_or_default();
            own.extend(share.ours().zip(counts).filter(|(_, count)| *count > 0));
        }
        own.sort_unstable();
        Ok(own)
    }

    /// What to record when these items begin. It is `None` for a job without parents.
    pub fn parent_runs(&self, items: Spans) -> Result<Option<ParentRuns>> {
        let read = || {
            Ok(ParentRuns {
                shared: self.restarts_of_parents()?,
                own: self.restarts_of_own_parents(items)?,
            })
        };
        self.spec.has_parents().then(read).transpose()
    }

    /// Those of its own items that are stale by their own parents.
    pub(crate) fn stale_items(&self, items: Spans) -> Result<Selection> {
        let Some(now) = self.parent_runs(items)?.filter(|now| *now != ParentRuns::default()) else {
            return Ok(Selection::default());
        };
        let asked = Selection::covering(items.iter().cloned());
        let mut stale = self.paths.marked_stale()?;
        stale.retain(|item| asked.contains(*item));
        let mut not_begun = BTreeSet::from_iter(now.own.iter().map(|(item, _)| *item));
        self.storage.visit_parent_runs(items, &mut |item, then| {
            not_begun.remove(&item);
            let is_stale =
                now.shared > then.shared || now.of_own_parent(item) > then.of_own_parent(item);
            stale.extend(is_stale.then_some(item));
        })?;
        // An item that was pruned with its parent has never begun.
        for &item in self.paths.marked_pruned()?.intersection(&not_begun) {
            let parent = self.read_own_parent(item, &|_, _| Ok(()))?;
            stale.extend((parent != Parents::Failed(Failure::Pruned)).then_some(item));
        }
        Ok(stale.into_iter().collect())
    }

    /// Whether one item is stale or any is, also through a stale parent.
    pub fn is_stale(&self, item: Option<u64>) -> Result<bool> {
        self.is_any_stale(&[self.items(item)], MOST_STAGES, &mut HashSet::new())
    }

    fn is_any_stale(&self, items: Spans, stages: u32, seen: &mut HashSet<JobId>) -> Result<bool> {
        if stages == 0 || !self.spec.has_parents() {
            return Ok(false);
        }
        // A parent that has been removed makes nothing stale.
        let is_so = |found: Result<bool>| match found {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            found => found,
        };
        for Share { origin, theirs, .. } in self.shares(items)? {
            if !origin.stale_items(&theirs)?.is_empty() {
                return Ok(true);
            }
            let of_array = |array: Option<&Arc<Self>>| {
                array.map_or(Ok(false), |array| array.is_any_stale(&theirs, stages - 1, seen))
            };
            if is_so(origin.input_array().and_then(of_array))? {
                return Ok(true);
            }
            for (id, _) in parent_ids(&origin.spec.options) {
                let is_new = seen.insert(id);
                let of_parent =
                    |it: Self| it.is_any_stale(&[it.items(id.index())], stages - 1, seen);
                if is_new && is_so(Self::open(&self.folder, id).and_then(of_parent))? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
