//! States and counts.

use sendoff_store::{FinalState, Result, Selection, lock};

use crate::{Counts, State, StoredJob, items::UnitStates, origins::Share, reconcile::Observation};

impl StoredJob {
    /// Reconciles these units and gives their states.
    pub(super) fn unit_states(&self, units: &Selection) -> Result<Vec<State>> {
        self.observe(units.iter(), false)?.iter().map(Observation::state).collect()
    }

    /// The state of every item, as how many in a row have each.
    pub fn states(&self) -> Result<Vec<(usize, State)>> {
        self.states_by(&|units| self.unit_states(units))
    }

    /// `own_states` gives the states of this job's own units.
    fn states_by(&self, own_states: UnitStates) -> Result<Vec<(usize, State)>> {
        let mut found = Vec::<(u64, usize, State)>::new();
        for share in self.shares_of(None)? {
            let (origin, mut ours, mut pruned) = (share.origin, share.ours(), None);
            let of_origin = |units: &Selection| origin.unit_states(units);
            let unit_states = if origin.spec.id == self.spec.id { own_states } else { &of_origin };
            let first = found.len();
            origin.storage.states(&share.theirs, unit_states, &mut |count, state| {
                let start = ours.nth(count - 1).map_or(0, |last| last + 1 - count as u64);
                match found.last_mut() {
                    Some(last)
                        if (last.0 + last.1 as u64, last.2) == (start, state)
                            && state == State::Completed =>
                    {
                        last.1 += count
                    }
                    _ => found.push((start, count, state)),
                }
            })?;
            for (item, _, state) in found[first..].iter_mut().filter(|it| it.2.may_be_pruned()) {
                if pruned.is_none() {
                    pruned = Some(share.select(|_, state| Ok(state? == Some(FinalState::Pruned)))?);
                }
                if pruned.as_ref().is_some_and(|pruned| pruned.contains(*item)) {
                    *state = State::Pruned;
                }
            }
        }
        found.sort_unstable_by_key(|(first, ..)| *first);
        let runs = found.chunk_by(|one, next| one.2 == next.2);
        Ok(runs.map(|run| (run.iter().map(|it| it.1).sum(), run[0].2)).collect())
    }

    pub fn counts(&self) -> Result<Counts> {
        self.counts_by(&|units| self.unit_states(units))
    }

    pub(super) fn counts_by(&self, own_states: UnitStates) -> Result<Counts> {
        if self.spec.computed.is_none() {
            let counts = self.storage.counts(own_states)?;
            if counts.failed + counts.cancelled == 0 || self.paths.marked_pruned()?.is_empty() {
                return Ok(counts);
            }
        }
        let mut counts = Counts::default();
        self.states_by(own_states)?.into_iter().for_each(|(items, state)| counts.add(state, items));
        Ok(counts)
    }

    pub(super) fn own_state(&self, item: u64, unit_states: UnitStates) -> Result<State> {
        let state = self.storage.state(item, unit_states)?;
        let is_pruned = state.may_be_pruned() && self.paths.marked_pruned()?.contains(&item);
        Ok(if is_pruned { State::Pruned } else { state })
    }

    /// The state of one item, or of the whole job.
    pub fn state(&self, item: Option<u64>) -> Result<State> {
        let item = self.named_item(item);
        let state = match item.map(|item| self.origin(item)).transpose()? {
            Some((origin, item)) => origin.own_state(item, &|units| origin.unit_states(units))?,
            None => self.counts()?.state(),
        };
        if state.is_finished() {
            return Ok(state);
        }
        // A wait has passed over such an item as if it had finished, and must end with its error.
        let error_of = |Share { origin, theirs, .. }| {
            let errors = &lock(&origin.polling).item_errors;
            theirs
                .into_iter()
                .find_map(|span| errors.range(span).next().map(|(_, why)| why.clone()))
        };
        self.shares_of(item)?.into_iter().find_map(error_of).map_or(Ok(state), Err)
    }

    /// A single job is its one item.
    pub(crate) fn named_item(&self, item: Option<u64>) -> Option<u64> {
        item.or((!self.is_array()).then_some(0))
    }

    /// The unit that runs one of its own items, if there is one; or all units.
    pub(crate) fn units_of(&self, item: Option<u64>) -> Result<Selection> {
        item.map_or_else(
            || self.storage.units(),
            |item| self.storage.unit_of(item).map(Selection::from_iter),
        )
    }
}
