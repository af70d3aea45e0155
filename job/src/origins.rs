//! Items that a cached job reuses. Each is computed by one job, its *origin*, which answers for it.
//!
//! A job's storage knows only its own items. The methods here answer for all of them, and for pruning.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use sendoff_store::{
    ErrorKind, FinalState, Fingerprint, ItemMap, Result, Sealed, Selection, Tally, err, error,
};

use crate::{StoredJob, items::Spans, stored::Reused};

/// Items that are next to each other here and in their origin.
pub(crate) struct Segment<'a> {
    pub origin: &'a StoredJob,
    /// This job's index for the first of them.
    pub first: u64,
    pub theirs: Range<u64>,
}

impl Segment<'_> {
    /// This job's index after the last of them.
    pub fn end(&self) -> u64 {
        self.first + (self.theirs.end - self.theirs.start)
    }
}

/// All segments of one origin.
pub(crate) struct Share<'a> {
    pub origin: &'a StoredJob,
    pub theirs: Vec<Range<u64>>,
    /// This job's index for the first item of each span.
    pub firsts: Vec<u64>,
}

impl<'a> Share<'a> {
    /// Some of a job's own items. They can be read even if what it reuses has been removed.
    pub fn own(origin: &'a StoredJob, theirs: Vec<Range<u64>>) -> Self {
        Self { origin, firsts: theirs.iter().map(|span| span.start).collect(), theirs }
    }

    /// Groups segments by their origins, and keeps their order.
    pub fn group(segments: impl IntoIterator<Item = Segment<'a>>) -> Vec<Self> {
        let mut shares = Vec::<Self>::new();
        for Segment { origin, first, theirs } in segments {
            let at = shares.iter().rposition(|share| share.origin.spec.id == origin.spec.id);
            let at = at.unwrap_or_else(|| {
                shares.push(Self { origin, theirs: Vec::new(), firsts: Vec::new() });
                shares.len() - 1
            });
            shares[at].theirs.push(theirs);
            shares[at].firsts.push(first);
        }
        shares
    }

    /// This job's index for each item.
    pub fn ours(&self) -> impl Iterator<Item = u64> {
        let spans = self.firsts.iter().zip(&self.theirs);
        spans.flat_map(|(first, theirs)| *first..first + (theirs.end - theirs.start))
    }

    pub fn their_items(&self) -> Selection {
        Selection::covering(self.theirs.iter().cloned())
    }

    pub fn has_finished(&self) -> Result<bool> {
        let firsts = self.origin.storage.first_unfinished(&self.theirs)?;
        Ok(firsts.into_iter().eq(self.theirs.iter().map(|span| span.end)))
    }

    /// Gives `visit` each item by this job's index, with its final state.
    pub fn final_states(
        &self,
        visit: &mut dyn FnMut(u64, Result<Option<FinalState>>) -> Result<()>,
    ) -> Result<()> {
        let (mut ours, mut marked) = (self.ours(), None::<BTreeSet<u64>>);
        self.origin.storage.final_states(&self.theirs, &mut |item, mut state| {
            if let Ok(Some(FinalState::Failed | FinalState::Cancelled)) = state {
                if marked.is_none() {
                    marked = Some(self.origin.paths.marked_pruned()?);
                }
                if marked.as_ref().is_some_and(|marked| marked.contains(&item)) {
                    state = Ok(Some(FinalState::Pruned));
                }
            }
            visit(ours.next().unwrap_or(item), state)
        })
    }

    /// Those of the items whose final state is wanted, by this job's indices.
    pub fn select(
        &self,
        mut is_wanted: impl FnMut(u64, Result<Option<FinalState>>) -> Result<bool>,
    ) -> Result<Selection> {
        let mut chosen = Vec::<Range<u64>>::new();
        self.final_states(&mut |item, state| {
            match (is_wanted(item, state)?, chosen.last_mut()) {
                (true, Some(last)) if last.end == item => last.end += 1,
                (true, _) => chosen.push(item..item + 1),
                (false, _) => {}
            }
            Ok(())
        })?;
        Ok(Selection::covering(chosen))
    }

    pub fn tally(&self) -> Result<Tally> {
        let mut tally = self.origin.storage.tally(&self.theirs)?;
        if tally.failed + tally.cancelled > 0 && !self.origin.paths.marked_pruned()?.is_empty() {
            tally = Tally::default();
            self.final_states(&mut |_, state| state.map(|state| tally.count(state)))?;
        }
        Ok(tally)
    }

    /// How often each item has been restarted; `None` if the origin never has been.
    pub fn restarts(&self) -> Result<Option<Vec<u32>>> {
        let has_any = self.origin.paths.restart_count()? > 0;
        has_any.then(|| self.origin.storage.restarts(&self.theirs)).transpose()
    }
}

impl StoredJob {
    fn reuse_map(&self) -> Result<Option<&Reused>> {
        if self.spec.computed.is_some() && self.reused.get().is_none() {
            let (path, id) = (self.paths.reused(), self.spec.id);
            self.storage.files().check_exists()?;
            let map: ItemMap = Sealed::open(&path)?.decode()?;
            let open = |other| match Self::open(&self.folder, other) {
                Err(why) if why.kind() == ErrorKind::NotFound => Err(err!(
                    NotFound,
                    "job {id} reuses items of job {other}, which has been removed; submit it again"
                )),
                opened => opened.map(Arc::new),
            };
            let others =
                map.jobs.iter().map(|other| (*other != id).then(|| open(*other)).transpose());
            let jobs: Vec<_> = others.collect::<Result<_>>()?;
            let covered =
                map.within(0..self.spec.len).filter(|span| (span.job as usize) < jobs.len());
            if covered.map(|span| u64::from(span.len)).sum::<u64>() != self.spec.len {
                return Err(error::damaged(&path, "it does not cover the job's items"));
            }
            self.reused.get_or_init(|| (map, jobs));
        }
        Ok(self.reused.get())
    }

    /// The other jobs that compute some of its items.
    pub(crate) fn other_origins(&self) -> Result<impl Iterator<Item = &Arc<StoredJob>>> {
        Ok(self.reuse_map()?.into_iter().flat_map(|(_, jobs)| jobs.iter().flatten()))
    }

    /// The items' segments, in the order of this job's indices.
    pub(crate) fn segments(&self, items: Range<u64>) -> Result<impl Iterator<Item = Segment<'_>>> {
        let map = self.reuse_map()?;
        let whole = Segment { origin: self, first: items.start, theirs: items.clone() };
        let mapped = map.map(|(map, jobs)| {
            map.within(items).map(|span| Segment {
                origin: jobs[span.job as usize].as_deref().unwrap_or(self),
                first: span.first,
                theirs: span.their_first..span.their_first + u64::from(span.len),
            })
        });
        Ok(mapped.into_iter().flatten().chain(map.is_none().then_some(whole)))
    }

    /// The items by their origins, each in its origin's order, which is the quickest to read.
    pub(crate) fn shares(&self, items: Spans) -> Result<Vec<Share<'_>>> {
        let mut segments = Vec::new();
        for span in items {
            segments.extend(self.segments(span.clone())?);
        }
        segments.sort_by_key(|segment| segment.theirs.start);
        Ok(Share::group(segments))
    }

    /// The shares of one item, or of all.
    pub(crate) fn shares_of(&self, item: Option<u64>) -> Result<Vec<Share<'_>>> {
        self.shares(&[self.items(item)])
    }

    /// The job that computes an item, and its index there.
    pub fn origin(&self, item: u64) -> Result<(&StoredJob, u64)> {
        let segment = self.segments(item..item + 1)?.next();
        Ok(segment.map_or((self, item), |segment| (segment.origin, segment.theirs.start)))
    }

    /// An origin of this job's items, as a handle that can be tracked.
    pub(crate) fn handle_of<'a>(self: &'a Arc<Self>, origin: &StoredJob) -> Result<&'a Arc<Self>> {
        Ok(self.other_origins()?.find(|job| job.spec.id == origin.spec.id).unwrap_or(self))
    }

    /// Whether one item has an outcome, or all have.
    pub(crate) fn has_finished(&self, item: Option<u64>) -> Result<bool> {
        self.shares_of(item)?.iter().try_fold(true, |all, share| Ok(all && share.has_finished()?))
    }

    pub(crate) fn tally(&self, item: Option<u64>) -> Result<Tally> {
        let mut tally = Tally::default();
        for share in self.shares_of(item)? {
            tally.merge(share.tally()?);
        }
        Ok(tally)
    }

    /// Those of the items whose final state is wanted.
    pub(crate) fn select(
        &self,
        items: Spans,
        mut is_wanted: impl FnMut(u64, Result<Option<FinalState>>) -> Result<bool>,
    ) -> Result<Selection> {
        let mut chosen = Vec::new();
        for share in self.shares(items)? {
            chosen.extend(share.select(&mut is_wanted)?.spans());
        }
        Ok(Selection::covering(chosen))
    }

    /// What a cache knows each item by, where that is another job's input.
    pub(crate) fn identities(
        &self,
        item: Option<u64>,
    ) -> Result<impl Iterator<Item = Fingerprint>> {
        Ok(self.segments(self.items(item))?.flat_map(|Segment { origin, theirs, .. }| {
            let job = Fingerprint::of_bytes(origin.spec.id.to_string().as_bytes());
            theirs.map(move |item| job.then(Fingerprint::of_bytes(&item.to_le_bytes())))
        }))
    }

    /// The same for one item or the whole job, as a capture. Each submission under a cache has a new id,
    /// and this stays while its items do.
    pub fn identity(&self, item: Option<u64>) -> Result<Fingerprint> {
        Ok(self.identities(item)?.fold(Fingerprint::default(), Fingerprint::then))
    }

    /// How often one item has been restarted, or the sum over all.
    pub(crate) fn restarts(&self, item: Option<u64>) -> Result<u64> {
        let of_share =
            |share: &Share| Ok(share.restarts()?.into_iter().flatten().map(u64::from).sum::<u64>());
        self.shares_of(item)?.iter().map(of_share).sum()
    }

    /// Spans that cover all items, within which items tend to finish in order.
    pub fn strides(&self) -> Result<Vec<Range<u64>>> {
        let mut starts = Vec::from_iter((self.spec.len > 0).then_some(0));
        for share in self.shares_of(None)? {
            if self.spec.computed.is_some() && share.has_finished()? {
                continue;
            }
            let theirs = share.origin.storage.stride_starts()?;
            for (first, span) in share.firsts.iter().zip(&share.theirs) {
                let within = &theirs[theirs.partition_point(|start| *start < span.start)..];
                let within = within.iter().take_while(|start| **start < span.end);
                let edges = within.chain([&span.start, &span.end]);
                starts.extend(edges.map(|edge| first + (edge - span.start)));
            }
        }
        starts.push(self.spec.len);
        starts.sort_unstable();
        starts.dedup();
        Ok(starts.windows(2).map(|pair| pair[0]..pair[1]).collect())
    }
}
