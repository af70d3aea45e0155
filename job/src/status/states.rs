//! States, counts and `Info`.

use std::ops::Range;

use sendoff_backend::options_of;
use sendoff_store::{Failure, FinalState, Result, files, lock};

use crate::{Counts, Info, Progress, State, StoredJob, info, reconcile::Observation};

impl StoredJob {
    /// Reconciles these units and gives their states.
    fn unit_states(&self, units: Range<u64>) -> Result<Vec<State>> {
        self.observe(units, false)?.iter().map(Observation::state).collect()
    }

    /// The state of every item, as how many in a row have each.
    pub fn states(&self) -> Result<Vec<(usize, State)>> {
        let mut runs = Vec::<(usize, State)>::new();
        self.storage.states(&|units| self.unit_states(units), &mut |count, state| match runs
            .last_mut()
        {
            Some(last) if last.1 == state => last.0 += count,
            _ => runs.push((count, state)),
        })?;
        Ok(runs)
    }

    pub fn counts(&self) -> Result<Counts> {
        self.storage.counts(&|units| self.unit_states(units))
    }

    /// The state of one item, or of the whole job.
    pub fn state(&self, item: Option<u64>) -> Result<State> {
        let state = match item {
            Some(item) => self.storage.state(item, &|units| self.unit_states(units))?,
            None => self.counts()?.state(),
        };
        // A wait has passed over such an item as if it had finished, and must end with its error.
        match lock(&self.polling).item_errors.range(self.items(item)).next() {
            Some((_, error)) if !state.is_finished() => Err(error.clone()),
            _ => Ok(state),
        }
    }

    /// The unit that runs an item, if there is one; or all units.
    pub(crate) fn units_of(&self, item: Option<u64>) -> Result<Range<u64>> {
        Ok(match item {
            Some(item) => self.storage.unit_of(item)?.map_or(0..0, |unit| unit..unit + 1),
            None => 0..self.storage.unit_count()?,
        })
    }

    pub fn info(&self, item: Option<u64>) -> Result<Info> {
        let (spec, item) = (&self.spec, item.or((!self.is_array()).then_some(0)));
        let units = self.units_of(item)?;
        let seen = self.observe_with_status(units.clone())?;
        // What has just been seen is used again, so that the state agrees with the scheduler's words.
        let unit_states = |asked: Range<u64>| match asked == units {
            true => seen.iter().map(Observation::state).collect(),
            false => self.unit_states(asked),
        };
        let (state, counts) = match item {
            Some(item) => (self.storage.state(item, &unit_states)?, None),
            None => {
                self.storage.counts(&unit_states).map(|counts| (counts.state(), Some(counts)))?
            }
        };
        let is_typical = |seen: &&Observation| seen.state().is_ok_and(|own| own == state);
        let typical = seen.iter().filter(|seen| seen.status().is_some()).find(is_typical);
        let status =
            typical.or(seen.first()).filter(|_| !state.is_finished()).and_then(Observation::status);
        let options = match seen.iter().max_by_key(|seen| seen.view.submission.time) {
            Some(latest) => self.settings(&latest.view)?,
            None => spec.options.clone(),
        };
        let failed = self.first_failure(item, state)?;
        let mut info = Info {
            id: self.id(item),
            name: options.name.clone(),
            key: spec.key.clone(),
            executor: spec.backend.name().to_owned(),
            command: item.map_or(Ok(spec.command.clone()), |item| self.command_of(item))?,
            state,
            error_line: failed.as_ref().and_then(|(item, why)| self.error_line(*item, why)),
            failure: failed.map(|(_, failure)| failure),
            warning: self.warning(item, &seen),
            counts,
            scheduler_id: match item {
                Some(item) => self.scheduler_id(item)?,
                None => self.first_scheduler_ids()?.into_iter().next(),
            },
            scheduler_state: status.map(|status| status.state.clone()),
            reason: status.and_then(|status| status.reason.clone()),
            nodes: Vec::new(),
            ranks: options.ranks(),
            run: 1,
            attempts: 0,
            submitted: spec.submitted.into(),
            started: None,
            ended: None,
            run_time: None,
            cpu_time: None,
            peak_memory: None,
            progress: item.and_then(|item| self.progress(item)),
            options: options_of(options),
        };
        if let Some(item) = item {
            self.storage.add_to_info(&mut info, item, seen.first().map(|seen| &seen.view))?;
        } else {
            seen.iter().try_for_each(|seen| info::add_unit(&mut info, &seen.view))?;
            self.storage.add_to_array_info(&mut info)?;
            info.nodes.sort();
            info.nodes.dedup();
        }
        info.ended = info.ended.filter(|_| state.is_finished());
        Ok(info)
    }

    /// The first of the items that is in `state`, and its failure.
    fn first_failure(&self, item: Option<u64>, state: State) -> Result<Option<(u64, Failure)>> {
        let wanted = match state {
            State::Failed => FinalState::Failed,
            State::Cancelled => FinalState::Cancelled,
            _ => return Ok(None),
        };
        let mut first = None;
        self.storage.final_states(self.items(item), &mut |item, state| {
            first = first.or((state? == Some(wanted)).then_some(item));
            Ok(())
        })?;
        let failure = |item| self.storage.outcomes(item..item + 1, 0).pop()?.ok()?.err();
        Ok(first.and_then(|item| Some((item, failure(item)?))))
    }

    fn progress(&self, item: u64) -> Option<Progress> {
        let text = String::from_utf8(files::read(&self.item(item).progress()).ok()??).ok()?;
        let (done, total) = text.trim_end().lines().next_back()?.split_once('/')?;
        Some(Progress { done: done.trim().parse().ok()?, total: total.trim().parse().ok()? })
    }
}
