//! Running a job in its submitter's thread, for debuggers.

use std::sync::Arc;

use jiff::Timestamp;
use sendoff_backend::BackendKind;
use sendoff_job::{Batch, NextStep, Parents, StoredJob, UnitView};
use sendoff_store::{
    Result, error,
    journal::{Ending, Entry, JournalWriter},
    process::{Process, host},
    unit::Attempt,
};

use crate::{
    Context,
    child::{self, wire::Note, work::Work},
    context::Shared,
    supervisor::admission::free_port,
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
            let next = match (view.stop_marker(), job.parents(&batch.options)?) {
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

fn attempt(job: &Arc<StoredJob>, view: &UnitView, loaded: &mut Option<Work>) -> Result<NextStep> {
    let queued = job.scheduler_job(view)?.map(|place| place.queued);
    let queued = queued.ok_or_else(|| error::damaged(job.dir(), "its receipt is missing"))?;
    let attempt = Attempt {
        number: view.attempts() + 1,
        run: view.submission.run,
        generation: view.submission.generation,
        submission: view.submission_number,
        scheduler_id: queued.id.id,
        cluster: queued.id.cluster,
        script: queued
            .script
            .strip_prefix(job.dir())
            .unwrap_or(&queued.script)
            .to_string_lossy()
            .into_owned(),
        restarts: 0,
        hosts: vec![host().to_owned()],
        world_size: 1,
        rendezvous: ("127.0.0.1".into(), free_port()),
        time: Timestamp::now(),
    };
    let number = attempt.number;
    view.unit.claim(number, &attempt)?;
    let journal = Arc::new(JournalWriter::open(&view.unit.journal(number, 0))?);
    let listener = journal.clone();
    let tell = move |note: &Note| {
        if matches!(note, Note::Saved) {
            let _ = listener.write(Entry::Checkpoint);
        }
    };
    let shared = Shared::new(
        job.clone(),
        job.settings(view)?,
        view.index,
        (attempt, Default::default()),
        tell,
    );
    shared.set_time_left(None);
    let ending = match loaded.take().map_or_else(|| Work::load(job, None), Ok) {
        Ok(mut work) => {
            let ending = child::run_alone(&mut work, &Context::new(shared, view.index));
            // A single closure is used up by its call.
            *loaded = job.spec.shape.is_array().then_some(work);
            ending
        }
        Err(failure) => Ending::Failed(failure),
    };
    journal.write(Entry::End { ending: ending.clone(), usage: None })?;
    job.next_step(&job.read_unit(view.index)?, number, &ending)
}
