//! The thread that submits, watches and cancels the workers' jobs.

use std::{
    collections::BTreeMap,
    sync::Arc,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use sendoff_backend::{BackendKind, Control};
use sendoff_job::{NewJob, Request, StoredJob, Work};
use sendoff_runner::{Closure, Context, task::task};
use sendoff_store::{ErrorKind, Folder, Label, PoolDir, Result};

use super::inbox::{HubInbox, HubInput, JobUpdate};
use crate::{
    ResolvedProfile,
    worker::{self, WorkerConfig},
};

const CHECK_EVERY: Duration = Duration::from_millis(250);
/// How long a job whose worker has detached gets to record its own end, before it is cancelled.
pub(super) const TIME_TO_END: Duration = Duration::from_secs(15);

/// What the hub wants done with the job of the worker that has this id.
pub(super) enum JobAction {
    /// With the position of its profile.
    Submit(u64, usize),
    SetStage(u64, JobStage),
}

pub(super) enum JobStage {
    /// Its worker has not attached yet, so the hub is told if the job ends.
    Awaited,
    Attached,
    /// The job is cancelled at this time, unless it has ended.
    Unwanted(Instant),
}

pub(super) struct WorkerJobs {
    pub folder: Folder,
    pub backend: BackendKind,
    pub profiles: Vec<ResolvedProfile>,
    /// The host and port that workers dial.
    pub address: (String, u16),
    pub dir: PoolDir,
    pub inbox: Arc<HubInbox>,
}

impl WorkerJobs {
    /// Performs the actions until no more can come, and then cancels every job.
    pub fn run(self, actions: Receiver<JobAction>) -> Result<(), String> {
        let (mut jobs, mut checked) = (BTreeMap::new(), Instant::now());
        loop {
            match actions.recv_timeout(CHECK_EVERY) {
                Ok(JobAction::Submit(worker_id, profile)) => {
                    let job = self.submit(worker_id, &self.profiles[profile]);
                    let update = match &job {
                        Ok(job) => JobUpdate::Queued(job.spec.id),
                        Err(refusal) => JobUpdate::Failed(None, refusal.to_string()),
                    };
                    self.inbox.push(HubInput::Job(worker_id, update));
                    jobs.extend(job.map(|job| (worker_id, (job, JobStage::Awaited))));
                }
                Ok(JobAction::SetStage(worker_id, new)) => {
                    jobs.entry(worker_id).and_modify(|(_, stage)| *stage = new);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if checked.elapsed() >= CHECK_EVERY {
                jobs.retain(|worker_id, (job, stage)| self.check(*worker_id, job, stage));
                checked = Instant::now();
            }
        }
        let cancel = |(job, _): &(Arc<StoredJob>, _)| {
            let error = job.control(None, Control::Cancel).err();
            let error = error.filter(|_| !has_ended(job).unwrap_or(false))?;
            Some(format!("the pool could not cancel job {}: {error}", job.spec.id))
        };
        jobs.values().filter_map(cancel).reduce(|first, _| first).map_or(Ok(()), Err)
    }

    fn submit(&self, worker_id: u64, profile: &ResolvedProfile) -> Result<Arc<StoredJob>> {
        let &ResolvedProfile { ref spec, share, ref settings, .. } = profile;
        let (hub, dir) = (self.address.clone(), self.dir.clone());
        let config = WorkerConfig { worker_id, hub, dir, share, max_idle: spec.max_idle };
        let task = task(config, |config| move |context: &Context| worker::run(context, config));
        let work = Work::Closure(Closure::from(task).into_writer());
        let nothing = Label::of::<()>(settings.codec.unwrap_or_default());
        self.backend.backend(&self.folder).require(settings)?;
        let job = NewJob::new(&self.folder, self.backend, settings.clone())?;
        job.impatient().submit(work, Request::of(nothing.clone(), nothing))
    }

    /// Acts on the job's stage, and says whether the job must be checked again.
    fn check(&self, worker_id: u64, job: &Arc<StoredJob>, stage: &mut JobStage) -> bool {
        match stage {
            JobStage::Attached => {}
            JobStage::Awaited => {
                let error = match has_ended(job) {
                    Ok(false) => return true,
                    Ok(true) => job.results(0..1, 0).pop().and_then(Result::err),
                    Err(unreadable) => Some(unreadable),
                };
                let why =
                    error.map_or("its job ended before it attached".into(), |e| e.to_string());
                self.inbox
                    .push(HubInput::Job(worker_id, JobUpdate::Failed(Some(job.spec.id), why)));
                *stage = JobStage::Unwanted(Instant::now());
            }
            JobStage::Unwanted(_) if has_ended(job).unwrap_or(false) => return false,
            JobStage::Unwanted(when) if Instant::now() < *when => {}
            JobStage::Unwanted(when) => {
                *when = Instant::now() + TIME_TO_END;
                let cancelled = job.control(None, Control::Cancel);
                return cancelled.is_err_and(|error| error.kind() != ErrorKind::NotFound);
            }
        }
        true
    }
}

/// Reads only the folder, and leaves it to the job model's poller to ask the scheduler.
fn has_ended(job: &Arc<StoredJob>) -> Result<bool> {
    let _waiting = job.begin_waiting();
    Ok(job.first_unfinished(&[job.items(None)])? == [1])
}
