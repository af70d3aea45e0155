//! Asking the schedulers about many jobs at once, now.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Instant,
};

use sendoff_backend::{Queued, Report};
use sendoff_store::{Result, lock};

use super::StoredJob;
use crate::{Observation, apply, locate};

/// When a new query last failed to find the job, since the scheduler was silent or had forgotten it.
#[derive(Default)]
pub(super) struct LastAsked(Mutex<Option<Instant>>);

/// Whether the unit has a scheduler job of which the scheduler has said nothing.
pub(super) fn is_unaccounted_for(seen: &Observation) -> bool {
    seen.queued.is_some() && !seen.view.is_finished() && seen.status().is_none()
}

impl StoredJob {
    /// Asking again at once would cost a query for each job, and give the same answer.
    pub(super) fn was_just_asked_in_vain(&self) -> bool {
        lock(&self.last_asked.0).is_some_and(|then| then.elapsed() < self.backend.pace())
    }

    pub(super) fn note_answer(&self, seen: &[Observation]) {
        if seen.iter().any(is_unaccounted_for) {
            *lock(&self.last_asked.0) = Some(Instant::now());
        }
    }

    /// Makes one query of each back end about jobs and items, and acts on the answers.
    ///
    /// The error is a scheduler's. A job whose files are at fault says so when it is next read.
    pub fn refresh(jobs: &[(Arc<StoredJob>, Option<u64>)]) -> Result<()> {
        let mut groups = BTreeMap::<usize, Vec<(&StoredJob, Vec<Observation>)>>::new();
        for (core, item) in jobs {
            if let Ok(seen) = core.unfinished_units(*item) {
                groups.entry(Arc::as_ptr(&core.backend).addr()).or_default().push((core, seen));
            }
        }
        let answers: Vec<Result<()>> = groups.into_values().map(ask_together).collect();
        answers.into_iter().collect()
    }

    fn unfinished_units(&self, item: Option<u64>) -> Result<Vec<Observation<'_>>> {
        let units = match item {
            Some(item) if !self.is_packed() => item..item + 1,
            // A listing of a million items must not look at the workers a million times.
            Some(item) if self.final_state(item)?.is_some() => 0..0,
            Some(item) => self.unit_of(item)?.map_or(0..0, |worker| worker..worker + 1),
            None => 0..self.unit_count()?,
        };
        let mut seen = locate(units.map(|index| (self, index)))?;
        seen.retain(|seen| !seen.view.is_finished());
        Ok(seen)
    }
}

fn ask_together(mut group: Vec<(&StoredJob, Vec<Observation>)>) -> Result<()> {
    let all = group.iter().flat_map(|(_, seen)| seen);
    let jobs: Vec<Queued> = all.filter_map(|seen| seen.queued.clone()).collect();
    let answer = match group.first().filter(|_| !jobs.is_empty()) {
        Some((core, _)) => core.backend.query(&jobs, true),
        None => Ok(Vec::new()),
    };
    let mut reports = answer.iter().flatten().cloned();
    for (_, seen) in &mut group {
        for seen in seen.iter_mut().filter(|seen| seen.queued.is_some()) {
            seen.report = reports.next().unwrap_or(Report::Unseen);
        }
        let _ = apply(seen);
    }
    group.iter().for_each(|(core, seen)| core.note_answer(seen));
    answer.map(drop)
}
