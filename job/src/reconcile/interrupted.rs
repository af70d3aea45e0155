//! Taking up the units whose supervisors were killed before they had queued them again.
//!
//! A supervisor marks its unit as soon as it is told to stop. Every job of the folder that starts
//! sees to the markers that are left, so that no submitter has to be alive.

use std::time::{Duration, Instant};

use sendoff_backend::Phase;
use sendoff_store::{ErrorKind, JobId, Result, files, notice::log_error};

use super::Observation;
use crate::stored::StoredJob;

/// How long a job puts off its own task for others. Each that it queues goes on with the rest.
const TIME_FOR_OTHERS: Duration = Duration::from_secs(10);

impl StoredJob {
    /// Reconciles the folder's marked units, and with `whole_job` all of this job's.
    /// `starting` is the unit that this process has just begun an attempt at.
    pub fn take_up_interrupted(&self, starting: u64, whole_job: bool) -> Result<()> {
        if whole_job && self.is_array() {
            self.observe_each(self.storage.units()?.iter(), false);
        }
        let mut marked = self.folder.interrupted()?;
        if let Some(own) = marked.get_mut(&self.spec.id).filter(|own| own.contains(&starting)) {
            own.retain(|unit| *unit != starting);
            files::remove(&self.folder.interrupted_marker(self.spec.id, starting))?;
        }
        let (began, mut jobs) = (Instant::now(), Vec::from_iter(marked));
        // Jobs that come back together should not all begin with the same one.
        let start = jobs.partition_point(|(id, _)| *id < self.spec.id);
        jobs.rotate_left(start);
        for (id, units) in jobs.iter().take_while(|_| began.elapsed() < TIME_FOR_OTHERS) {
            let _ = self.take_up(*id, units).inspect_err(log_error);
        }
        Ok(())
    }

    fn take_up(&self, id: JobId, units: &[u64]) -> Result<()> {
        let unmark = |unit: u64| files::remove(&self.folder.interrupted_marker(id, unit));
        let job = match StoredJob::open(&self.folder, id) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return units.iter().copied().try_for_each(unmark);
            }
            job => job?,
        };
        if (job.spec.backend, job.spec.owner) != (self.spec.backend, self.spec.owner) {
            return Ok(());
        }
        let all = job.storage.units()?;
        for seen in
            job.observe_each(units.iter().copied().filter(|unit| all.contains(*unit)), false)
        {
            let seen = seen?;
            if job.is_seen_to(&seen)? {
                unmark(seen.view.index)?;
            }
        }
        Ok(())
    }

    /// Whether the unit has an outcome, or is in the queue again.
    fn is_seen_to(&self, seen: &Observation) -> Result<bool> {
        let waits = seen
            .status()
            .is_some_and(|status| matches!(status.phase, Phase::Pending | Phase::Held));
        Ok(seen.view.is_finished()
            || waits && !seen.is_running()?
            || seen.view.attempt()?.is_none() && self.queued(&seen.view)?.is_some())
    }
}
