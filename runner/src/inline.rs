//! Running a job in its submitter's thread, for debuggers.

use std::sync::Arc;

use sendoff_backend::{BackendKind, RankInfo};
use sendoff_job::{Batch, NextStep, Parents, StoredJob, UnitView};
use sendoff_store::{Entry, JournalWriter, Process, Result, error, process::host};

use crate::{
    Context, FromTask, Shared, child::LoadedTask, share, supervisor::next_attempt, wire::TaskSetup,
};

/// Runs the units of a batch that this process has just submitted, if its job is an inline one.
pub fn run(job: &Arc<StoredJob>, batch: &Batch) -> Result<()> {
    if job.spec.backend != BackendKind::Inline || batch.submitter != Process::current() {
        return Ok(());
    }
    let mut loaded = None;
    for index in batch.units.iter() {
        loop {
            let view = job.read_unit(index)?;
            if view.is_finished() || view.submission.batch != batch.name {
                break;
            }
            let next = match (view.stop_marker(), job.parents(&view)?) {
                (Some(marker), _) => NextStep::Finish(Some(marker.into())),
                (_, Parents::Failed(failure)) => NextStep::Finish(Some(failure)),
                (_, Parents::Unfinished(_)) => {
                    std::thread::sleep(job.backend.pace());
                    NextStep::Again
                }
                (_, Parents::Done) => attempt(job, &view, &mut loaded)?,
            };
            if let NextStep::Finish(failure) = next {
                job.commit(&job.read_unit(index)?, failure)?;
            }
        }
    }
    Ok(())
}

fn attempt(
    job: &Arc<StoredJob>,
    view: &UnitView,
    loaded: &mut Option<LoadedTask>,
) -> Result<NextStep> {
    let missing = || error::damaged(job.dir(), "its receipt is missing");
    let queued = job.scheduler_job(view)?.ok_or_else(missing)?.queued;
    let script = queued.script.strip_prefix(job.dir()).unwrap_or(&queued.script).to_string_lossy();
    let rank = RankInfo::alone(queued.id, host().to_owned());
    let attempt = next_attempt(job, view, &rank, &script)?;
    let (number, unit, settings) = (attempt.number, view.index, job.settings(view)?);
    view.unit.claim(number, &attempt)?;
    let journal = Arc::new(JournalWriter::open(&view.unit.journal(number, 0))?);
    let listener = journal.clone();
    let folder = job.folder.root().into();
    let setup = TaskSetup {
        cpus: share::cpus(&settings, 0, Some(share::machine_cpus())),
        folder,
        job: job.spec.id,
        unit,
        settings,
        attempt,
        rank,
        slot: 0,
        is_in_slurm: false,
        is_batch_step: false,
    };
    let shared = Shared::new(job.clone(), setup, move |message| {
        if matches!(message, FromTask::Saved) {
            let _ = listener.write(Entry::Checkpoint);
        }
    });
    shared.set_time_left(None);
    let ending = match loaded.take().map_or_else(|| LoadedTask::load(job, None), Ok) {
        Ok(mut task) => {
            let ending = task.run_alone(&Context::new(&shared));
            // A single closure is used up by its call.
            *loaded = job.spec.shape.is_array().then_some(task);
            ending
        }
        Err(ending) => ending,
    };
    journal.write(Entry::End { ending: ending.clone(), usage: None })?;
    job.next_step(&job.read_unit(view.index)?, number, &ending)
}
