//! The back end that runs a job in its submitter's thread, for debuggers.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use sendoff_backend::{
    Backend, Control, Launch, Phase, Queued, Receipt, Report, SchedulerId, Settings, Status,
    Submitted,
};
use sendoff_store::{
    Result, error,
    journal::{Ending, Entry, JournalWriter},
    process::{Stat, host},
    unit::Attempt,
};

use crate::{
    Context,
    child::{self, wire::Note, work::Work},
    context::Shared,
    job::{Batch, Next, Parents, StoredJob, View},
    supervisor::admission::free_port,
};

/// Its "scheduler id" is the submitter's pid. Accepting a job runs nothing: [`run`] does.
pub(crate) struct Inline;

impl Backend for Inline {
    fn accept(&self, settings: &Settings) -> Result<()> {
        let holds = settings.hold_on_exit.is_some().then_some("hold_on_exit");
        if let Some(option) = settings.hooks().map(|(name, _)| name).chain(holds).next() {
            return Err(error::invalid(format!(
                "the inline executor has no supervisor to carry out {option}; use the local one"
            )));
        }
        match settings.ranks() {
            1 => Ok(()),
            _ => Err(error::invalid(
                "the inline executor has one thread, so one rank; use the local one for more",
            )),
        }
    }

    fn max_slots(&self) -> Result<u64> {
        Ok(u64::MAX)
    }

    fn render(&self, _: &Launch) -> Result<String> {
        Ok("# This job runs inline, in the thread that submits it.\n".into())
    }

    fn check(&self, _: &Launch) -> Result<String> {
        Ok("the job would run at once, in this thread".into())
    }

    fn submit(&self, launch: &Launch) -> Result<Submitted> {
        let id =
            SchedulerId { id: std::process::id().to_string(), cluster: Some(host().to_owned()) };
        Ok(Submitted::Accepted(if launch.slots.is_some() {
            Receipt::Array(id)
        } else {
            Receipt::Jobs(vec![id])
        }))
    }

    fn find(&self, _: &Launch) -> Result<Option<Receipt>> {
        Ok(None)
    }

    fn query(&self, jobs: &[Queued], _: bool) -> Result<Vec<Report>> {
        let report = |job: &Queued| {
            let pid = job.id.id.split('_').next().and_then(|pid| pid.parse().ok());
            match (job.id.cluster.as_deref() == Some(host()), pid.and_then(Stat::of)) {
                (false, _) => Report::Unseen,
                (true, None) => Report::Gone,
                (true, Some(_)) => Report::Known(Status {
                    phase: Phase::Active,
                    state: "RUNNING".into(),
                    reason: None,
                    restarts: None,
                }),
            }
        };
        Ok(jobs.iter().map(report).collect())
    }

    fn pace(&self) -> Duration {
        Duration::from_millis(250)
    }

    fn control(&self, _: &[Queued], control: &Control) -> Result<()> {
        match control {
            Control::Cancel => Ok(()),
            _ => Err(error::invalid(
                "an inline job has no scheduler to control it; use the local executor",
            )),
        }
    }
}

/// Runs the units of a batch that this process has just submitted, one after another.
pub fn run(job: &Arc<StoredJob>, batch: &Batch) -> Result<()> {
    let mut loaded = None;
    for index in batch.units.iter() {
        loop {
            let view = job.look(index)?;
            if view.is_finished() || view.ticket.batch != batch.name {
                break;
            }
            let next = match (view.ban(), job.parents(&batch.options, true)?) {
                (Some(ban), _) => Next::Finish(Some(ban.into())),
                (_, Parents::Failed(failure)) => Next::Finish(Some(failure)),
                (_, Parents::Unfinished(_)) => {
                    std::thread::sleep(job.backend.pace());
                    Next::Again
                }
                (_, Parents::Done) => attempt(job, &view, &mut loaded)?,
            };
            if let Next::Finish(failure) = next {
                job.commit(&job.look(index)?, failure)?;
            }
        }
    }
    Ok(())
}

fn attempt(job: &Arc<StoredJob>, view: &View, loaded: &mut Option<Work>) -> Result<Next> {
    let queued = job.place(view)?.map(|place| place.queued);
    let queued = queued.ok_or_else(|| error::damaged(job.dir(), "its receipt is missing"))?;
    let attempt = Attempt {
        number: view.attempts() + 1,
        run: view.ticket.run,
        life: view.ticket.life,
        ticket: view.ticket_number,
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
    job.next(&job.look(view.index)?, number, &ending)
}
