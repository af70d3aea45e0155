//! Stopping units for good, and taking their scheduler jobs out of the queue.

use std::collections::BTreeSet;

use sendoff_backend::Control;
use sendoff_store::{Error, PackedReader, PackedRun, Result, StopMarker, error, files};

use crate::{StoredJob, UnitView};

impl StoredJob {
    /// Writes the marker, unless the unit has finished, and gives the unit as it is after that.
    fn mark_stopped(&self, index: u64, marker: StopMarker) -> Result<Option<UnitView>> {
        let view = self.read_unit(index)?;
        if view.is_finished() {
            return Ok(None);
        }
        view.unit.mark_stopped(view.submission.run, marker)?;
        // An attempt may have begun before the marker was there.
        let view = self.read_unit(index)?;
        Ok((!view.is_finished() && view.stop_marker().is_some()).then_some(view))
    }

    /// Stops those of these units that have not finished, and gives the batches of any that have
    /// no scheduler job. A unit whose files are at fault is reported after the others are stopped.
    pub(crate) fn stop_units(
        &self,
        units: impl IntoIterator<Item = u64>,
        marker: StopMarker,
    ) -> Result<BTreeSet<String>> {
        let mut errors = Vec::new();
        // The markers come first: whatever the scheduler does next, no attempt starts the task.
        let mark =
            |index| self.mark_stopped(index, marker).map_err(|error| errors.push(error)).ok()?;
        let views: Vec<UnitView> = units.into_iter().filter_map(mark).collect();
        let unsent = self.take_out_of_queue(&views, &mut errors);
        // A running supervisor commits the outcome itself, once its task has saved and is gone.
        let finish = |view: &UnitView| {
            if !view.is_underway()? {
                return self.commit(view, view.stop_marker().map(Into::into));
            }
            files::sync_dir(view.unit.dir());
            Ok(())
        };
        errors.extend(views.iter().filter_map(|view| finish(view).err()));
        errors.pop().map_or(Ok(unsent), Err)
    }

    /// Cancels these units' scheduler jobs, and gives the batches of those that have none.
    fn take_out_of_queue(&self, views: &[UnitView], errors: &mut Vec<Error>) -> BTreeSet<String> {
        let (mut jobs, mut unsent) = (Vec::new(), BTreeSet::new());
        for view in views {
            match self.scheduler_job(view).or_else(|_| self.job_on_receipt(view)) {
                Ok(Some(job)) => jobs.push(job.queued),
                Ok(None) => _ = unsent.insert(view.submission.batch.clone()),
                Err(error) => errors.push(error),
            }
        }
        let cancelled = self.control_jobs(&jobs, &Control::Cancel);
        errors.extend(cancelled.err().map(|cause| self.left_in_queue("is", &cause)));
        unsent
    }

    fn left_in_queue(&self, is: &str, cause: &Error) -> Error {
        let id = self.spec.id;
        let what = format!("job {id} is cancelled and will not go on, but {is} still in the queue");
        error::new(cause.kind(), format!("{what} until it is cancelled again: {cause}"))
    }

    /// A job whose receipt was lost is in the queue all the same, and if it is held it stays there.
    pub(crate) fn cancel_unrecorded(&self, batches: BTreeSet<String>) -> Result<()> {
        let recover = |name: String| self.batch(&name).and_then(|it| self.recover_receipt(&it));
        batches.into_iter().map(recover).fold(Ok(()), Result::and).map_err(|cause| {
            self.note_unsent_cancel();
            self.left_in_queue("may be", &cause)
        })
    }

    /// Repeats the cancels that did not reach the scheduler. Their units may have finished since.
    pub(crate) fn resend_cancels(&self) -> Result<()> {
        if !files::exists(&self.paths.unsent_cancel())? {
            return Ok(());
        }
        let is_unwanted = |view: &UnitView| {
            view.stop_marker().is_some() || view.is_finished() && matches!(view.attempt(), Ok(None))
        };
        let units = self.storage.units()?;
        let views = units.iter().filter_map(|index| self.read_unit(index).ok());
        // A cancel that fails again writes the note again.
        files::remove(&self.paths.unsent_cancel())?;
        let mut errors = Vec::new();
        let unsent =
            self.take_out_of_queue(&Vec::from_iter(views.filter(is_unwanted)), &mut errors);
        errors.pop().map_or_else(|| self.cancel_unrecorded(unsent), Err)
    }

    /// Cancels a scheduler job that was submitted just as its unit was cancelled or finished.
    pub fn cancel_if_unwanted(&self, index: u64) -> Result<()> {
        let view = self.read_unit(index)?;
        let is_unwanted =
            (view.stop_marker().is_some() || view.is_finished()) && view.attempt()?.is_none();
        self.tell_scheduler(is_unwanted.then_some(&view), &Control::Cancel)
    }

    /// Takes the workers that still wait out of the queue, once their run has no items left.
    pub fn dismiss_workers(&self, run: &PackedRun) -> Result<()> {
        if !PackedReader::new(self.dir()).is_finished(run)? {
            return Ok(());
        }
        let mut waiting = Vec::new();
        for worker in run.workers.clone() {
            let view = self.read_unit(worker)?;
            let is_in_queue = match view.attempt()? {
                Some(attempt) => view.journal(attempt.number)?.requeue().is_some(),
                None => true,
            };
            if is_in_queue && !view.is_finished() {
                self.commit(&view, None)?;
                waiting.push(view);
            }
        }
        self.tell_scheduler(&waiting, &Control::Cancel)
    }
}
