//! Items whose parents have run again since they began. Restarts are counted, so no clock matters.

use sendoff_store::{ErrorKind, ParentRuns, Result, Selection};

use crate::{JobSpec, StoredJob, dependencies::parent_ids, items::Spans, origins::Share};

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

    /// Those of its own items that are stale.
    pub(crate) fn stale_items(&self, items: Spans) -> Result<Selection> {
        let mut stale = Vec::new();
        if let Some(now) = self.parent_runs(items)?.filter(|now| *now != ParentRuns::default()) {
            self.storage.visit_parent_runs(items, &mut |item, then| {
                let is_stale =
                    now.shared > then.shared || now.of_own_parent(item) > then.of_own_parent(item);
                stale.extend(is_stale.then_some(item..item + 1));
            })?;
        }
        Ok(Selection::covering(stale))
    }

    /// Whether one item is stale, or any is.
    pub fn is_stale(&self, item: Option<u64>) -> Result<bool> {
        let is_stale =
            |any, share: &Share| Ok(any || !share.origin.stale_items(&share.theirs)?.is_empty());
        self.shares_of(item)?.iter().try_fold(false, is_stale)
    }
}
