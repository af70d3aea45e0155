//! How an executor reaches its folder: in this process, or through the agent on a login node.

use std::time::Duration;

use sendoff_backend::{BackendKind, Finding};
use sendoff_job::{Contents, JobSpec, Request, StoredJob, Work, gc, lookup};
use sendoff_store::{IoContext, JobId, Result, SentError, error};

use crate::{
    doctor,
    job_ref::JobRef,
    local_executor::LocalExecutor,
    ssh::{
        forward::{AgentClient, Forwarded, Route, forward},
        open_jobs,
        upload::{self, FileChunk},
    },
};

/// A listing over ssh starts with a short page, and its pages grow to the longest.
const FIRST_PAGE: usize = 32;
const LONGEST_PAGE: usize = 8192;

pub(crate) struct ExecutorRef {
    /// With an agent, `executor` describes the executor on the login node.
    pub agent: Option<AgentClient>,
    pub executor: LocalExecutor,
}

impl Forwarded for ExecutorRef {
    type Local = LocalExecutor;
    type Address = LocalExecutor;

    fn route(&self) -> Route<'_, LocalExecutor, LocalExecutor> {
        let Self { agent, executor } = self;
        agent.as_ref().map_or(Route::Local(executor), |agent| Route::Remote(agent, executor))
    }

    fn open(executor: LocalExecutor) -> Result<LocalExecutor> {
        let refusal = "the inline executor runs in this thread, so it cannot have a `login`";
        match executor.backend {
            Some(BackendKind::Inline) => Err(error::invalid(refusal)),
            _ => Ok(executor),
        }
    }
}

/// Some jobs, newest first, and unless they are the last, where the next page begins.
type SpecPage = (Vec<Result<JobSpec, SentError>>, Option<JobId>);

forward! {
    OPERATIONS: ExecutorRef as executor =>
    fn kind() -> BackendKind [Files, Rerun] { Ok(executor.kind()) }
    fn check() -> String [Scheduler, Rerun] { executor.check() }
    fn script(items: Option<u64>) -> String [Scheduler, Rerun] {
        executor.kind().backend(&executor.folder()?).render(&executor.new_job()?.launch(items)?)
    }
    fn gc(age: Duration, is_dry: bool) -> gc::Garbage [Long, Rerun] {
        gc::collect(&executor.folder()?, age, is_dry)
    }
    fn doctor(probe: Option<Duration>) -> Vec<Finding> [Long, Rerun] { doctor::examine(executor, probe) }
    fn open_spec(id: JobId) -> JobSpec [Files, Rerun] { Ok(StoredJob::open(&executor.folder()?, id)?.spec) }
    fn find_spec(text: String) -> (JobSpec, Option<u64>) [Files, Rerun] {
        lookup::find(&executor.folder()?, &text).map(|(job, item)| (job.spec, item))
    }
    fn list_specs(before: Option<JobId>, size: usize) -> SpecPage [Files, Rerun] {
        let (jobs, next) = lookup::page(&executor.folder()?, before, size)?;
        Ok((jobs.into_iter().map(|job| Ok(job?.spec)).collect(), next))
    }
    fn latest_backend() -> Option<BackendKind> [Files, Rerun] {
        Ok(lookup::newest_first(executor.folder()?, "").flatten().next().map(|job| job.spec.backend))
    }
    /// Checks the options before anything is uploaded, and gives the job that has the key.
    fn prepare(key: Option<String>) -> Option<JobSpec> [Long, Rerun] {
        let folder = executor.new_job().and(executor.folder())?;
        match key {
            Some(key) if folder.keyed(&key)?.is_some() => Ok(Some(StoredJob::keyed(&folder, &key)?.spec)),
            _ => Ok(None),
        }
    }
    fn reserve() -> JobId [Long, Rerun] { executor.folder()?.reserve() }
    fn upload(id: JobId, chunks: Vec<FileChunk>) -> () [Long, Rerun] {
        let dir = executor.folder()?.job_dir(id);
        chunks.iter().try_for_each(|chunk| chunk.write(&dir))
    }
    /// Queues the job that has been uploaded, and holds it under `lease`.
    fn publish(id: JobId, contents: Contents, request: Request, lease: u64) -> JobSpec [Long, Complete] {
        let job = executor.submit(Work::Uploaded(id, contents), request)?;
        Ok(open_jobs::hold(lease, job).spec.clone())
    }
}

fn remote(agent: &AgentClient, spec: JobSpec) -> JobRef {
    JobRef::remote(agent, spec, agent.connection.lease())
}

impl ExecutorRef {
    pub fn open(&self, id: JobId) -> Result<JobRef> {
        Ok(match &self.agent {
            Some(agent) => remote(agent, self.open_spec(id)?),
            None => JobRef::Local(StoredJob::open(&self.executor.folder()?, id)?.into()),
        })
    }

    /// The job that `text` stands for, and the index if it stands for one item.
    pub fn find(&self, text: &str) -> Result<(JobRef, Option<u64>)> {
        let Some(agent) = &self.agent else {
            let (job, item) = lookup::find(&self.executor.folder()?, text)?;
            return Ok((JobRef::Local(job.into()), item));
        };
        self.find_spec(text.into()).map(|(spec, item)| (remote(agent, spec), item))
    }

    /// The jobs on the login node, newest first. Without an agent there are none.
    pub fn remote_jobs(self) -> impl Iterator<Item = Result<JobRef>> {
        let (mut before, mut size) = (Some(None), FIRST_PAGE);
        let pages = std::iter::from_fn(move || {
            let (agent, specs) = (self.agent.as_ref()?, self.list_specs(before.take()?, size));
            let (specs, next) = specs.unwrap_or_else(|error| (vec![Err(error.into())], None));
            (before, size) = (next.map(Some), (size * 4).min(LONGEST_PAGE));
            Some(specs.into_iter().map(|spec| Ok(remote(agent, spec?))).collect::<Vec<_>>())
        });
        pages.flatten()
    }

    /// For a login node, it writes the job's files here, uploads them, and has the agent queue it.
    pub fn submit(&self, work: Work, request: Request) -> Result<JobRef> {
        let Some(agent) = &self.agent else {
            return self.executor.submit(work, request).map(JobRef::Local);
        };
        if let Some(existing) = self.prepare(request.key.clone())? {
            work.compare_with(&request, &existing)?;
            return Ok(remote(agent, existing));
        }
        let dir = tempfile::TempDir::with_prefix("sendoff-");
        let dir = dir.doing("write in", &std::env::temp_dir())?;
        let contents = work.write(dir.path(), dir.path(), &self.executor.settings, &request)?;
        let (id, lease) = (self.reserve()?, agent.connection.lease());
        upload::read_tree(dir.path(), |chunks| self.upload(id, chunks))?;
        let spec = self.publish(id, contents, request, lease.number)?;
        Ok(JobRef::remote(agent, spec, lease))
    }
}
