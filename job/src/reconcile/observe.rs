//! Reconciling units now, in the calling thread, for a caller that wants their states.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use sendoff_backend::{Phase, Report, Status};
use sendoff_store::{FinalState, Result, Selection, lock};

use super::round::{TrackedUnit, reconcile, warn_if_unanswered};
use crate::{Parents, State, StoredJob, UnitView, state};

/// Of more units than this, those that are at rest are not read again and again.
const MANY_UNITS: usize = 16;

/// A unit that has just been reconciled, and what its scheduler said.
pub struct Observation<'a> {
    job: &'a StoredJob,
    pub view: UnitView,
    pub report: Report,
    /// True if it has a scheduler job of which the scheduler has said nothing.
    is_unaccounted_for: bool,
}

impl Observation<'_> {
    pub fn status(&self) -> Option<&Status> {
        state::status_in(&self.report)
    }

    /// The unit's state, from the folder first and the scheduler second.
    pub fn state(&self) -> Result<State> {
        if let Some(outcome) = self.view.outcome()? {
            return Ok(FinalState::of(outcome.failure.as_ref()).into());
        }
        let mut started = None;
        if let Some(attempt) = self.view.attempt()? {
            let journal = self.view.journal(attempt.number)?;
            started = (journal.end().is_none() || journal.requeue().is_none())
                .then_some(attempt.restarts);
        }
        Ok(state::derive(started, self.status(), self.job.was_held(&self.view)?))
    }

    pub fn is_running(&self) -> Result<bool> {
        Ok(matches!(self.state()?, State::Running | State::Suspended))
    }
}

impl StoredJob {
    /// Reconciles these units, and gives each as it then is, or its own error.
    pub(crate) fn observe_each(
        &self,
        units: impl IntoIterator<Item = u64>,
        fresh: bool,
    ) -> Vec<Result<Observation<'_>>> {
        let mut units: Vec<_> = units.into_iter().map(TrackedUnit::new).collect();
        let restart_count =
            (!fresh && units.len() > MANY_UNITS).then(|| self.paths.restart_count().ok()).flatten();
        restart_count.inspect(|count| self.recall(&mut units, *count));
        warn_if_unanswered(reconcile(units.iter_mut().map(|unit| (self, unit)).collect(), fresh));
        restart_count.inspect(|count| self.remember(&units, *count));
        let observation = |mut unit: TrackedUnit| {
            unit.error.take().map_or(Ok(()), |(error, _)| Err(error))?;
            let is_unaccounted_for = unit.is_unaccounted_for();
            let view = unit.view.map_or_else(|| self.read_unit(unit.index), Ok)?;
            Ok(Observation { job: self, view, report: unit.report, is_unaccounted_for })
        };
        units.into_iter().map(observation).collect()
    }

    /// Gives the units that were at rest their last views, unless any has been restarted since.
    fn recall(&self, units: &mut [TrackedUnit], restart_count: usize) {
        let (known_as_of, resting) = &*lock(&self.resting_units);
        for unit in units.iter_mut().filter(|_| *known_as_of == restart_count) {
            if let Some((view, queued, report)) = resting.get(&unit.index).cloned() {
                (unit.view, unit.queued, unit.report, unit.is_remembered) =
                    (Some(view), queued, report, true);
            }
        }
    }

    /// Keeps the views of the units that are at rest, so that following a large array costs what
    /// its running items do. Once all have finished nobody follows it, and nothing is kept.
    fn remember(&self, units: &[TrackedUnit], restart_count: usize) {
        let resting = |unit: &TrackedUnit| {
            let view = unit.view.as_ref().filter(|view| !view.listing.is_empty())?;
            let phase = state::status_in(&unit.report).map(|status| status.phase);
            let waits = matches!(phase, Some(Phase::Pending | Phase::Held))
                && !unit.has_deadline
                && !view.is_underway().ok()?;
            (view.is_finished() || waits)
                .then(|| (unit.index, (view.clone(), unit.queued.clone(), unit.report.clone())))
        };
        let is_over = units.iter().all(TrackedUnit::is_finished);
        *lock(&self.resting_units) =
            (restart_count, units.iter().filter(|_| !is_over).filter_map(resting).collect());
    }

    /// Reconciles all of these units, and then fails if any of them had an error.
    pub fn observe(
        &self,
        units: impl IntoIterator<Item = u64>,
        fresh: bool,
    ) -> Result<Vec<Observation<'_>>> {
        self.observe_each(units, fresh).into_iter().collect()
    }

    /// Like [`observe`](Self::observe), with a fresh query if the scheduler's last listing lacks a unit.
    pub(crate) fn observe_with_status(&self, units: &Selection) -> Result<Vec<Observation<'_>>> {
        let is_incomplete = |seen: &[Observation]| seen.iter().any(|unit| unit.is_unaccounted_for);
        let mut seen = self.observe(units.iter(), false)?;
        // Asking again at once would cost a query for each job, and give the same answer.
        let was_just_asked =
            lock(&self.asked_in_vain).is_some_and(|then| then.elapsed() < self.backend.pace());
        if is_incomplete(&seen) && !was_just_asked {
            seen = self.observe(units.iter(), true)?;
            *lock(&self.asked_in_vain) = is_incomplete(&seen).then(Instant::now);
        }
        Ok(seen)
    }

    /// How the parents stand, once those whose scheduler jobs have ended have an outcome or a successor.
    ///
    /// After its first attempt in a run, a unit waits only for the result that is its input.
    pub fn parents(&self, view: &UnitView) -> Result<Parents> {
        let observe =
            |parent: &StoredJob, units: &Selection| parent.observe(units.iter(), true).map(drop);
        let own = self.storage.item_of(view.index).map(|item| self.read_own_parent(item, &observe));
        let own = own.transpose()?.unwrap_or(Parents::Done);
        if view.attempt_of_run()?.is_some() {
            return Ok(own);
        }
        Ok(match (own, self.read_parents(&self.settings(view)?, &observe)?) {
            (failed @ Parents::Failed(_), _) | (_, failed @ Parents::Failed(_)) => failed,
            (Parents::Unfinished(own), Parents::Unfinished(others)) => {
                Parents::Unfinished([own, others].concat())
            }
            (Parents::Done, others) => others,
            (own, _) => own,
        })
    }

    /// Reconciles the units of the array whose results are this job's inputs.
    pub fn observe_input_array(&self) -> Result<()> {
        let Some(array) = self.input_array()? else { return Ok(()) };
        let observe =
            |parent: &StoredJob, units: &Selection| parent.observe(units.iter(), false).map(drop);
        self.jobs_to_wait_for(array, &[array.items(None)], &observe).map(drop)
    }

    /// Reconciles whole jobs and single items, with one fresh query of each back end.
    ///
    /// The error is a scheduler's. A job whose files are at fault says so when it is next read.
    pub fn refresh(jobs: &[(Arc<Self>, Option<u64>)]) -> Result<()> {
        let mut by_back_end = BTreeMap::<usize, Vec<(&Self, TrackedUnit)>>::new();
        for (job, item) in jobs {
            for share in job.shares_of(*item).unwrap_or_default() {
                let origin = share.origin;
                let units = match item.and(share.theirs.first()) {
                    Some(item) => {
                        origin.storage.unit_to_ask_about(item.start).map(Selection::from_iter)
                    }
                    None => origin.storage.units_for(&share.theirs),
                };
                let group = by_back_end.entry(Arc::as_ptr(&origin.backend).addr()).or_default();
                group.extend(
                    units.unwrap_or_default().iter().map(|index| (origin, TrackedUnit::new(index))),
                );
            }
        }
        let refresh = |mut group: Vec<(&Self, TrackedUnit)>| {
            let answered =
                reconcile(group.iter_mut().map(|(job, unit)| (*job, unit)).collect(), true);
            for (job, _) in group.iter().filter(|(_, unit)| unit.is_unaccounted_for()) {
                *lock(&job.asked_in_vain) = Some(Instant::now());
            }
            answered
        };
        by_back_end.into_values().map(refresh).fold(Ok(()), Result::and)
    }
}
