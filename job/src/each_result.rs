//! Letting each item of a map over results start as soon as its own parent has finished.
//!
//! A scheduler is told only that the map waits for its parents' jobs as a whole, so it starts
//! whatever else happens. Whoever sees a parent finish *unblocks* its child, which makes that sooner.

use sendoff_backend::Control;
use sendoff_store::{ErrorKind, FinalState, Result, Selection, warn};

use crate::{StoredJob, UnitView, origins::Share};

impl StoredJob {
    /// Has the jobs that compute this map's parents tell it when those finish.
    pub(crate) fn ask_to_be_told(&self) -> Result<()> {
        let Some(array) = self.input_array()? else { return Ok(()) };
        for share in array.shares(&Vec::from_iter(self.storage.files().own.spans()))? {
            // The parent may be another user's. Its children then start when all of it has ended.
            let _ = share.origin.paths.add_dependent(self.spec.id);
        }
        Ok(())
    }

    /// Tells the maps over this job's results that these of its own items have finished.
    pub fn tell_dependents(&self, finished: &Selection) -> Result<()> {
        let tell = |id| {
            let child = match StoredJob::open(&self.folder, id) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                child => child?,
            };
            let Some(array) = child.input_array()? else { return Ok(()) };
            let segments = array.segments(array.items(None))?;
            let own = segments.filter(|segment| segment.origin.spec.id == self.spec.id);
            let items = Selection::covering(own.flat_map(|segment| {
                let ours = move |item| segment.first + (item - segment.theirs.start);
                finished
                    .within(segment.theirs.clone())
                    .map(move |span| ours(span.start)..ours(span.end))
            }));
            match child.is_packed() {
                true => child
                    .unblock_workers(|_| items.iter().filter(|item| child.computes(*item)).count()),
                false => child.unblock_items(&items),
            }
        };
        self.paths.dependents()?.into_iter().map(tell).fold(Ok(()), Result::and)
    }

    /// The same for a unit that has its outcome, if it is an array's item.
    pub fn tell_dependents_of(&self, unit: u64) -> Result<()> {
        let item = self.storage.item_of(unit).map(|item| Selection::from(item..item + 1));
        item.filter(|_| self.is_array()).map_or(Ok(()), |item| self.tell_dependents(&item))
    }

    pub(crate) fn has_unfinished_inputs(&self) -> Result<bool> {
        self.input_array()?.map_or(Ok(false), |array| array.has_finished(None).map(|has| !has))
    }

    /// A parent that finishes while its child is being queued finds nothing to unblock.
    pub(crate) fn unblock_after_sending(&self) {
        if let Err(error) = self.unblock_ready() {
            warn!("job {} may wait for all of its parent's items: {error}", self.spec.id);
        }
    }

    fn computes(&self, item: u64) -> bool {
        self.storage.files().own.contains(item)
    }

    /// Unblocks one unit if its parent has finished while it was being queued.
    pub fn unblock_if_ready(&self, unit: u64) -> Result<()> {
        match self.storage.item_of(unit) {
            Some(item) => self.unblock_items(&(item..item + 1).into()),
            None => self.unblock_ready(),
        }
    }

    /// Unblocks whatever has a finished parent, for a caller who was not told which that is.
    pub(crate) fn unblock_ready(&self) -> Result<()> {
        let Some(array) = self.input_array()? else { return Ok(()) };
        let own = Share::own(self, self.storage.files().own.spans().collect());
        let open = own.select(|_, state| Ok(state.is_ok_and(|state| state.is_none())))?;
        if !self.is_packed() {
            return self.unblock_items(&open);
        }
        let spans = Vec::from_iter(open.spans());
        let ready = array.select(&spans, |_, state| Ok(!matches!(state, Ok(None))))?.len() as usize;
        let slots = self.spec.options.slots.unwrap_or(1) as usize;
        self.unblock_workers(|busy| ready.saturating_sub(busy * slots))
    }

    /// Whether the unit is queued behind its parents' jobs, and behind nothing else.
    fn is_blocked(&self, view: &UnitView) -> Result<bool> {
        if view.is_finished()
            || view.stop_marker().is_some()
            || view.listing.is_unblocked(view.submission_number)
            || view.attempt()?.is_some()
        {
            return Ok(false);
        }
        let (batch, position) = (self.batch(&view.submission.batch)?, view.submission.position);
        let part =
            self.part_near(&batch.name, position)?.filter(|it| position < it.first + it.count);
        Ok(part.is_some_and(|part| self.can_be_unblocked(&batch, part.first)))
    }

    /// Unblocks those whose parents have completed, and ends those whose parents have not.
    fn unblock_items(&self, items: &Selection) -> Result<()> {
        let Some(array) = self.input_array()? else { return Ok(()) };
        let (restart_count, mut finished) = (self.paths.restart_count()?, Vec::new());
        array.select(&Vec::from_iter(items.spans()), |item, state| {
            finished
                .extend(state.ok().flatten().filter(|_| self.computes(item)).map(|it| (item, it)));
            Ok(false)
        })?;
        let (mut ready, mut doomed) = (Vec::new(), Vec::new());
        for (item, state) in finished {
            let view = self.read_unit(item)?;
            match state {
                FinalState::Completed => ready.extend(self.is_blocked(&view)?.then_some(view)),
                _ => doomed.extend(array.failure_of_child(item, state).map(|why| (view, why))),
            }
        }
        let ended = Selection::covering(doomed.iter().map(|(view, _)| view.index..view.index + 1));
        self.end_unstarted(doomed, restart_count)?;
        self.unblock(ready)?;
        if ended.is_empty() { Ok(()) } else { self.tell_dependents(&ended) }
    }

    /// `items` says how many items need a slot, given how many workers run or are about to.
    fn unblock_workers(&self, items: impl Fn(usize) -> usize) -> Result<()> {
        let (mut blocked, mut busy) = (Vec::new(), 0);
        for worker in self.storage.units()?.iter() {
            let view = self.read_unit(worker)?;
            match self.is_blocked(&view)? {
                true => blocked.push(view),
                false => busy += usize::from(!view.is_finished()),
            }
        }
        blocked.truncate(items(busy).div_ceil(self.spec.options.slots.unwrap_or(1) as usize));
        self.unblock(blocked)
    }

    fn unblock(&self, views: Vec<UnitView>) -> Result<()> {
        if !views.is_empty() && !self.backend.can_unblock() {
            views
                .iter()
                .try_for_each(|view| view.unit.mark_unblocked(view.submission_number + 1))?;
            return self.replace_waiting(views, None);
        }
        self.tell_scheduler(&views, &Control::Unblock)?;
        views.iter().try_for_each(|view| view.unit.mark_unblocked(view.submission_number))
    }
}
