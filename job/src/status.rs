//! States, counts and `Info`.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    time::{Duration, SystemTime},
};

use sendoff_backend::options_of;
use sendoff_store::{Result, journal::Journal, lock, packed::FinalState, unit::Attempt};

use super::{StoredJob, refresh::is_unaccounted_for};
use crate::{Counts, Info, Observation, Progress, State, UnitView, observe};

/// The states of units that had finished, which hold until something is restarted.
#[derive(Default)]
pub(super) struct Finished {
    epoch: usize,
    states: HashMap<u64, State>,
}

impl StoredJob {
    pub fn observe(
        &self,
        units: impl IntoIterator<Item = u64>,
        fresh: bool,
    ) -> Result<Vec<Observation<'_>>> {
        observe(units.into_iter().map(|index| (self, index)), fresh)
    }

    fn unit_states(&self) -> Result<Vec<State>> {
        let (mut finished, epoch, count) =
            (lock(&self.finished), self.epoch()?, self.unit_count()?);
        if finished.epoch != epoch {
            *finished = Finished { epoch, states: HashMap::new() };
        }
        let mut states: Vec<State> = (0..count)
            .map(|index| finished.states.get(&index).copied().unwrap_or(State::Pending))
            .collect();
        for seen in
            self.observe((0..count).filter(|index| !finished.states.contains_key(index)), false)?
        {
            let state = seen.state()?;
            states[seen.view.index as usize] = state;
            if state.is_finished() {
                finished.states.insert(seen.view.index, state);
            }
        }
        Ok(states)
    }

    pub fn counts(&self) -> Result<Counts> {
        let mut counts = Counts::default();
        if !self.is_packed() {
            self.unit_states()?.into_iter().for_each(|state| counts.add(state, 1));
            return Ok(counts);
        }
        let items = self.items(None);
        let mut tally = self.tally(items.clone())?;
        if tally.total() < items.end {
            let workers = self.unit_states()?;
            tally = self.tally(items.clone())?;
            let mut left = items.end.saturating_sub(tally.total()) as usize;
            for holder in self.packed().holders()? {
                if let Some(state @ (State::Running | State::Suspended)) =
                    workers.get(holder.worker as usize).filter(|_| left > 0)
                {
                    counts.add(*state, 1);
                    left -= 1;
                }
            }
            counts.add(waiting_state(&workers), left);
        }
        (counts.completed, counts.failed) = (tally.completed as usize, tally.failed as usize);
        counts.cancelled = tally.cancelled as usize;
        Ok(counts)
    }

    pub fn state(&self, item: Option<u64>) -> Result<State> {
        let Some(index) = item else { return Ok(self.counts()?.state()) };
        if !self.is_packed() {
            return self.observe([index], false)?[0].state();
        }
        if let Some(final_state) = self.final_state(index)? {
            return Ok(final_state.into());
        }
        let workers = self.unit_states()?;
        let mut reader = self.packed();
        let (final_state, item) = (reader.final_state(index)?, reader.describe(index)?);
        let holder = item
            .claim
            .filter(|_| item.is_reached)
            .and_then(|claim| workers.get(claim.worker as usize));
        Ok(match (final_state, holder) {
            (Some(final_state), _) => final_state.into(),
            (None, Some(state @ (State::Running | State::Suspended))) => *state,
            (None, _) => waiting_state(&workers),
        })
    }

    /// The unit that runs an item: for a packed one, the worker that has claimed it, if any has.
    pub(super) fn unit_of(&self, item: u64) -> Result<Option<u64>> {
        match self.is_packed() {
            true => Ok(self.packed().describe(item)?.claim.map(|claim| claim.worker)),
            false => Ok(Some(item)),
        }
    }

    pub fn scheduler_id(&self, item: u64) -> Result<Option<String>> {
        let Some(unit) = self.unit_of(item)? else { return Ok(None) };
        Ok(self.scheduler_job(&self.read_unit(unit)?)?.map(|place| place.queued.id.id))
    }

    /// Whether the scheduler has had this job under that id, and if so for which item alone.
    pub fn known_to_scheduler_as(&self, id: &str) -> Result<Option<Option<u64>>> {
        let firsts = self.first_scheduler_ids()?;
        if self.is_array()
            && firsts.iter().any(|first| first.id == id)
            && firsts.len() as u64 != self.spec.len
        {
            return Ok(Some(None));
        }
        let could_be_an_element = firsts.iter().any(|first| id.starts_with(&first.id));
        if self.is_array() && !could_be_an_element && !self.has_later_batches() {
            return Ok(None);
        }
        for unit in 0..self.unit_count()? {
            let view = self.read_unit(unit)?;
            let mut ids: Vec<String> =
                self.scheduler_job(&view)?.map(|place| place.queued.id.id).into_iter().collect();
            ids.extend(attempts(&view)?.into_iter().map(|attempt| attempt.scheduler_id));
            if ids.iter().any(|known| known == id) {
                return Ok(Some((!self.is_packed()).then_some(unit)));
            }
        }
        Ok(firsts.iter().any(|first| first.id == id).then_some(None))
    }

    pub fn info(&self, item: Option<u64>) -> Result<Info> {
        let item = item.or((!self.is_array()).then_some(0));
        let units: Vec<u64> = match item {
            Some(item) => self.unit_of(item)?.into_iter().collect(),
            None => (0..self.unit_count()?).collect(),
        };
        let mut seen = self.observe(units.iter().copied(), false)?;
        if seen.iter().any(is_unaccounted_for) && !self.was_just_asked_in_vain() {
            seen = self.observe(units, true)?;
            self.note_answer(&seen);
        }
        let (spec, counts) = (&self.spec, item.is_none().then(|| self.counts()).transpose()?);
        let state = match (counts, seen.first()) {
            (Some(counts), _) => counts.state(),
            (None, Some(own)) if !self.is_packed() => own.state()?,
            (None, _) => self.state(item)?,
        };
        let telling = seen
            .iter()
            .find(|seen| seen.status().is_some() && seen.state().is_ok_and(|own| own == state));
        let status =
            telling.or(seen.first()).filter(|_| !state.is_finished()).and_then(Observation::status);
        let options = seen
            .iter()
            .max_by_key(|seen| seen.view.submission.time)
            .map(|seen| self.settings(&seen.view));
        let options = options.transpose()?.unwrap_or_else(|| spec.options.clone());
        let mut info = Info {
            id: self.id(item),
            name: options.name.clone(),
            key: spec.key.clone(),
            executor: spec.backend.name().to_owned(),
            command: item.map_or(Ok(spec.command.clone()), |item| self.command_of(item))?,
            state,
            failure: self.first_failure(item, state)?,
            counts,
            scheduler_id: match item {
                Some(item) => self.scheduler_id(item)?,
                None => self.first_scheduler_ids()?.into_iter().next().map(|first| first.id),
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
        match item.filter(|_| self.is_packed()) {
            Some(item) => self.add_packed(&mut info, item)?,
            None => seen.iter().try_for_each(|seen| add_unit(&mut info, &seen.view))?,
        }
        if item.is_none() {
            info.nodes = info.nodes.into_iter().collect::<BTreeSet<_>>().into_iter().collect();
        }
        info.ended = info.ended.filter(|_| state.is_finished());
        Ok(info)
    }

    fn first_failure(
        &self,
        item: Option<u64>,
        state: State,
    ) -> Result<Option<sendoff_store::Failure>> {
        let wanted = match state {
            State::Failed => FinalState::Failed,
            State::Cancelled => FinalState::Cancelled,
            _ => return Ok(None),
        };
        let mut first = None;
        self.final_states(self.items(item), |item, final_state| {
            first = first.or((final_state == Some(wanted)).then_some(item))
        })?;
        Ok(first.and_then(|item| self.outcomes(item..item + 1, 0).pop()?.ok()?.err()))
    }

    fn add_packed(&self, info: &mut Info, item: u64) -> Result<()> {
        let item = self.packed().describe(item)?;
        let has_begun = !matches!(info.state, State::Pending | State::Held | State::Cancelled)
            && item.claim.is_some();
        (info.run, info.attempts) =
            (item.pass.number, item.failed_attempts.len() as u32 + u32::from(has_begun));
        info.nodes.extend(item.claim.filter(|_| has_begun).map(|claim| claim.node));
        Ok(())
    }

    fn progress(&self, item: u64) -> Option<Progress> {
        let text = fs::read_to_string(self.item(item).progress()).ok()?;
        let (done, total) = text.trim_end().lines().next_back()?.split_once('/')?;
        Some(Progress { done: done.trim().parse().ok()?, total: total.trim().parse().ok()? })
    }
}

/// The state of the packed items that no worker is at.
fn waiting_state(workers: &[State]) -> State {
    let mut unfinished = workers.iter().filter(|state| !state.is_finished()).peekable();
    if unfinished.peek().is_some() && unfinished.all(|state| *state == State::Held) {
        State::Held
    } else {
        State::Pending
    }
}

pub(super) fn attempts(view: &UnitView) -> Result<Vec<Attempt>> {
    (1..=view.attempts()).map(|number| view.unit.read(number)).collect()
}

fn add_unit(info: &mut Info, view: &UnitView) -> Result<()> {
    let add =
        |sum: Option<Duration>, more: Duration| Some(sum.unwrap_or_default().saturating_add(more));
    (info.run, info.attempts) =
        (info.run.max(view.submission.run), info.attempts.saturating_add(view.attempts()));
    info.ended = info.ended.max(view.outcome()?.map(|outcome| outcome.time.into()));
    let attempts: Vec<Attempt> =
        attempts(view)?.into_iter().filter(|attempt| attempt.run == view.submission.run).collect();
    for attempt in &attempts {
        let began = SystemTime::from(attempt.time);
        info.started = Some(info.started.map_or(began, |started| started.min(began)));
        for rank in 0..attempt.world_size {
            let journal = Journal::read(&view.unit.journal(attempt.number, rank))?;
            let Some((ended, _, usage)) = journal.end() else { continue };
            if rank == 0 {
                info.run_time = add(
                    info.run_time,
                    SystemTime::from(ended).duration_since(began).unwrap_or_default(),
                );
            }
            if let Some(usage) = usage {
                info.cpu_time = add(info.cpu_time, usage.cpu_time);
                info.peak_memory = info.peak_memory.max(Some(usage.peak_memory));
            }
        }
    }
    if let Some(last) = attempts.into_iter().next_back() {
        info.ranks = last.world_size;
        info.nodes.extend(last.hosts);
    }
    Ok(())
}
