//! Reading a packed map: which pass an item is in, and what its range says of it.

use std::sync::MutexGuard;

use jiff::Timestamp;
use sendoff_backend::Control;
use sendoff_store::{
    Failure, Result, lock,
    packed::{NO_RECORD, PackedReader, PackedRun, PackedRunDir},
    unit::Outcome,
};

use super::StoredJob;

impl StoredJob {
    /// The reader of a packed map, set to look at the folder anew.
    pub fn packed(&self) -> MutexGuard<'_, PackedReader> {
        let mut reader = lock(&self.packed);
        reader.forget();
        reader
    }

    /// Once the last worker of a pass has ended, gives the items that are left their outcome.
    pub fn close_if_over(&self, worker: u64) -> Result<()> {
        let pass = self.packed().run_of_worker(worker)?;
        let mut failed: Option<Outcome> = None;
        for worker in pass.workers.clone().rev() {
            let Some(outcome) = self.read_unit(worker)?.outcome()? else { return Ok(()) };
            if outcome.failure == Some(Failure::Cancelled)
                || failed.is_none() && outcome.failure.is_some()
            {
                failed = Some(outcome);
            }
        }
        let failure = Some(Failure::Lost { message: NO_RECORD.into() });
        let otherwise =
            Outcome { attempt: None, failure, rank: 0, node: None, time: Timestamp::now() };
        PackedRunDir::of(&self.dir, pass.number).close(&failed.unwrap_or(otherwise))
    }

    /// Takes the workers that still wait out of the queue, once their pass has nothing left.
    pub fn dismiss_workers(&self, pass: &PackedRun) -> Result<()> {
        if !self.packed().is_finished(pass)? {
            return Ok(());
        }
        let mut idle = Vec::new();
        for worker in pass.workers.clone() {
            let view = self.read_unit(worker)?;
            let has_left =
                |attempt: u32| Result::<_>::Ok(view.journal(attempt)?.requeue().is_some());
            if !view.is_finished()
                && view.attempt()?.map_or(Ok(true), |attempt| has_left(attempt.number))?
            {
                idle.extend(self.scheduler_job(&view)?.map(|place| place.queued));
                self.commit(&view, None)?;
            }
        }
        self.tell(&idle, &Control::Cancel)
    }
}
