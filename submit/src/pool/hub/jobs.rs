//! The thread that submits, watches and cancels the workers' jobs.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use sendoff_backend::BackendKind;
use sendoff_job::Work;
use sendoff_runner::pool::worker::{self, Posting};
use sendoff_store::{Folder, sealed::Label};

use super::{Letter, Mailbox, Offer};
use crate::{Executor, Job, JobId, Result, link::Link, task};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// What a job whose worker is gone gets to record its own end, before it is cancelled.
const TIME_TO_END: Duration = Duration::from_secs(15);

/// Each names a request by its ticket.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Chore {
    Submit { ticket: u64, profile: usize },
    Attached(u64),
    Detached(u64),
    Cancel(u64),
}

pub(super) enum News {
    Queued(u64, JobId),
    /// The job ended before it attached; without a job, it was not accepted.
    Failed(u64, Option<JobId>, String),
}

enum Stage {
    Awaited,
    Attached,
    /// To be cancelled then, unless it has ended.
    Unwanted(Instant),
}

pub(super) struct Jobs {
    pub folder: Folder,
    pub backend: BackendKind,
    pub offers: Vec<Offer>,
    pub hub: (String, u16),
    pub secret: PathBuf,
    pub calls_dir: PathBuf,
    pub mailbox: Arc<Mailbox>,
}

impl Jobs {
    /// Does the chores until no more can come, and then cancels every job.
    pub fn run(self, chores: Receiver<Chore>) -> Result<(), String> {
        let (mut jobs, mut looked) = (BTreeMap::<u64, (Job<()>, Stage)>::new(), Instant::now());
        loop {
            let change = match chores.recv_timeout(LOOK_EVERY) {
                Ok(Chore::Submit { ticket, profile }) => {
                    let job = self.submit(ticket, &self.offers[profile]);
                    self.tell(match &job {
                        Ok(job) => News::Queued(ticket, job.id()),
                        Err(refusal) => News::Failed(ticket, None, refusal.to_string()),
                    });
                    jobs.extend(job.map(|job| (ticket, (job, Stage::Awaited))));
                    None
                }
                Ok(Chore::Attached(ticket)) => Some((ticket, Stage::Attached)),
                Ok(Chore::Detached(ticket)) => {
                    Some((ticket, Stage::Unwanted(Instant::now() + TIME_TO_END)))
                }
                Ok(Chore::Cancel(ticket)) => Some((ticket, Stage::Unwanted(Instant::now()))),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => break,
            };
            if let Some((ticket, new)) = change {
                jobs.entry(ticket).and_modify(|(_, stage)| *stage = new);
            }
            if looked.elapsed() >= LOOK_EVERY {
                jobs.retain(|ticket, (job, stage)| self.look_after(*ticket, job, stage));
                looked = Instant::now();
            }
        }
        let cancel = |(job, _): &(Job<()>, _)| {
            let error = job.cancel().err().filter(|_| !has_ended(job))?;
            Some(format!("the pool could not cancel job {}: {error}", job.id()))
        };
        jobs.values().filter_map(cancel).reduce(|first, _| first).map_or(Ok(()), Err)
    }

    fn tell(&self, news: News) {
        self.mailbox.post(Letter::News(news));
    }

    fn submit(&self, ticket: u64, offer: &Offer) -> Result<Job<()>> {
        let posting = Posting {
            ticket,
            hub: self.hub.clone(),
            secret: self.secret.clone(),
            calls_dir: self.calls_dir.clone(),
            cpus: offer.share.cpus,
            gpus: offer.share.gpus,
            memory: offer.share.memory,
            max_idle: offer.max_idle,
        };
        let work = Work::Closure(
            sendoff_runner::task::Closure::from(task!([posting], |context| worker::run(
                context, posting
            )))
            .into_writer(),
        );
        let draft = Executor::on_login_node(
            self.folder.root(),
            Some(self.backend),
            offer.settings.clone(),
        )?
        .draft()?
        .impatient();
        let nothing = Label::of::<()>(offer.settings.codec.unwrap_or_default());
        Job::whole(draft.submit(work, None, nothing.clone(), nothing).map(Link::Here)?)
    }

    /// Says whether the job still needs looking after.
    fn look_after(&self, ticket: u64, job: &Job<()>, stage: &mut Stage) -> bool {
        match stage {
            Stage::Attached => true,
            Stage::Awaited => {
                let why = match job.wait_timeout(Duration::ZERO) {
                    Ok(None) => return true,
                    Ok(Some(_)) => job.result().err(),
                    Err(unreadable) => Some(unreadable),
                };
                let words =
                    why.map_or("its job ended before it attached".into(), |why| why.to_string());
                self.tell(News::Failed(ticket, Some(job.id()), words));
                *stage = Stage::Unwanted(Instant::now());
                true
            }
            Stage::Unwanted(_) if has_ended(job) => false,
            Stage::Unwanted(when) if Instant::now() < *when => true,
            Stage::Unwanted(when) => {
                *when = Instant::now() + TIME_TO_END;
                job.cancel().is_err_and(|error| error.kind() != crate::ErrorKind::NotFound)
            }
        }
    }
}

/// It reads only the folder.
fn has_ended(job: &Job<()>) -> bool {
    matches!(job.wait_timeout(Duration::ZERO), Ok(Some(_)))
}
