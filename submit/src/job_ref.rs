//! How a handle reaches its job: in this process, or through the agent on a login node.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use sendoff_backend::{Control, Settings};
use sendoff_job::{Batch, Counts, Event, Info, JobSpec, Paths, State, StoredJob};
use sendoff_store::{Fingerprint, JobId, Result, Selection, SentError, Stream, notice};
use serde_bytes::ByteBuf;
use serde_json::Value;

use crate::ssh::{
    connection::Lease,
    forward::{AgentClient, Forwarded, Route, forward},
    open_jobs::{self, JobAddress},
};

#[derive(Clone)]
pub(crate) enum JobRef {
    Local(Arc<StoredJob>),
    Remote(Arc<RemoteJob>),
}

/// A job in a folder that only the agent sees.
pub(crate) struct RemoteJob {
    pub agent: AgentClient,
    pub address: JobAddress,
    spec: JobSpec,
    _lease: Lease,
}

impl Forwarded for JobRef {
    type Local = Arc<StoredJob>;
    type Address = JobAddress;

    fn route(&self) -> Route<'_, Arc<StoredJob>, JobAddress> {
        match self {
            Self::Local(job) => Route::Local(job),
            Self::Remote(job) => Route::Remote(&job.agent, &job.address),
        }
    }

    fn open(address: JobAddress) -> Result<Arc<StoredJob>> {
        open_jobs::get(&address)
    }
}

forward! {
    OPERATIONS: JobRef as job =>
    fn state(item: Option<u64>) -> State [Scheduler, Rerun] { job.state(item) }
    fn info(item: Option<u64>) -> Info [Scheduler, Rerun] { job.info(item) }
    fn events(item: Option<u64>) -> Vec<Event> [Scheduler, Rerun] { job.events(item) }
    fn counts() -> Counts [Scheduler, Rerun] { job.counts() }
    fn states() -> Vec<(usize, State)> [Scheduler, Rerun] { job.states() }
    fn scheduler_id(item: u64) -> Option<String> [Files, Rerun] {
        job.origin(item).and_then(|(job, item)| job.scheduler_id(item))
    }
    fn paths(item: u64) -> Paths [Files, Rerun] { job.origin(item).and_then(|(job, item)| job.paths(item)) }
    fn ranks(item: u64) -> u32 [Files, Rerun] { job.origin(item).and_then(|(job, item)| job.storage.ranks(item)) }
    fn failed_items() -> Selection [Scheduler, Rerun] { job.failed_items() }
    fn items_to_restart(item: Option<u64>) -> Selection [Files, Rerun] { job.items_to_restart(item) }
    fn inputs(first: u64) -> Vec<Result<Value, SentError>> [Files, Rerun] { job.inputs(first..job.spec.len) }
    fn identity(item: Option<u64>) -> Fingerprint [Files, Rerun] { job.identity(item) }
    fn is_stale(item: Option<u64>) -> bool [Files, Rerun] { job.is_stale(item) }
    fn read_log(item: u64, stream: Stream, rank: u32, offset: u64) -> ByteBuf [Files, Rerun] {
        job.origin(item).and_then(|(job, item)| job.read_log(item, stream, rank, offset))
    }
    fn log_length(item: u64, stream: Stream, rank: u32) -> u64 [Files, Rerun] {
        job.origin(item).and_then(|(job, item)| job.log_length(item, stream, rank))
    }
    fn read_metrics(item: u64, offset: u64) -> ByteBuf [Files, Rerun] {
        job.origin(item).and_then(|(job, item)| job.read_metrics(item, offset))
    }
    fn prune(item: Option<u64>) -> () [Cancel, Complete] { job.prune(item) }
    fn queue_dependents_again() -> (Vec<(JobId, Batch)>, u64) [Long, Refuse] { job.restart_dependents() }
    /// The words that debug an item on the machine that has the folder.
    fn debugging_words(item: u64, wrapper: Vec<String>) -> Vec<String> [Long, Rerun] {
        crate::debugging::words(job, item, wrapper)
    }
    fn control(item: Option<u64>, control: Control) -> () [
        if matches!(control, Control::Cancel) { Cancel } else { Scheduler },
        if matches!(control, Control::Requeue { .. } | Control::Signal(_)) { Refuse } else { Complete }
    ] {
        job.control(item, control)
    }
    fn queue_again(items: Selection, changes: Box<Settings>) -> Vec<(JobId, Batch)> [Long, Refuse] {
        job.restart(items, changes)
    }
}

impl JobRef {
    /// The agent holds the job, once it has opened it, for as long as `lease` lives.
    pub fn remote(agent: &AgentClient, spec: JobSpec, lease: Lease) -> Self {
        let address = JobAddress { folder: agent.folder.clone(), id: spec.id, lease: lease.number };
        Self::Remote(Arc::new(RemoteJob { agent: agent.clone(), address, spec, _lease: lease }))
    }

    pub fn spec(&self) -> &JobSpec {
        match self {
            Self::Local(job) => &job.spec,
            Self::Remote(job) => &job.spec,
        }
    }

    pub fn is_array(&self) -> bool {
        self.spec().shape.is_array()
    }

    pub fn id(&self, item: Option<u64>) -> JobId {
        let id = self.spec().id;
        item.filter(|_| self.is_array()).map_or(id, |index| id.item(index))
    }

    /// The index of one item, or with `None` the indices of all.
    pub fn items(&self, item: Option<u64>) -> Range<u64> {
        item.map_or(0..self.spec().len, |index| index..index + 1)
    }

    /// Restarts the items, and runs them now if the job is an inline one.
    pub fn restart(&self, items: Selection, changes: Settings) -> Result<()> {
        self.run_if_inline(self.queue_again(items, Box::new(changes))?)
    }

    pub fn restart_dependents(&self) -> Result<usize> {
        let (batches, count) = self.queue_dependents_again()?;
        self.run_if_inline(batches).map(|()| count as usize)
    }

    fn run_if_inline(&self, batches: Vec<(JobId, Batch)>) -> Result<()> {
        let Self::Local(own) = self else { return Ok(()) };
        batches.iter().try_for_each(|(id, batch)| {
            let job = if *id == own.spec.id {
                own.clone()
            } else {
                StoredJob::open(&own.folder, *id)?.into()
            };
            sendoff_runner::inline::run(&job, batch)
        })
    }

    /// Tells whoever is about to use a result that it may not fit its parents' any more.
    pub fn warn_if_stale(&self, item: Option<u64>) {
        if self.spec().has_parents() && self.is_stale(item).unwrap_or(false) {
            let id = self.id(item);
            notice::alert(format!(
                "job {id} is stale, since a job before it has run again; restart it after its parents, or submit it again"
            ));
        }
    }

    /// All that rank 0 of an item has printed to one stream so far.
    pub fn whole_log(&self, item: u64, stream: Stream) -> Result<String> {
        let mut bytes = Vec::new();
        while let more @ [_, ..] = &self.read_log(item, stream, 0, bytes.len() as u64)?[..] {
            bytes.extend(more);
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

forward! {
    REFRESH_OPERATIONS: AgentClient as () =>
    /// A job that cannot be opened is left out, and says why when it is next read.
    fn refresh(jobs: Vec<(JobAddress, Option<u64>)>) -> () [Scheduler, Rerun] {
        let open = |(address, item)| Some((open_jobs::get(&address).ok()?, item));
        StoredJob::refresh(&jobs.into_iter().filter_map(open).collect::<Vec<_>>())
    }
}

/// Asks each scheduler once about all of these jobs and items, wherever they are.
pub(crate) fn refresh<'a>(jobs: impl Iterator<Item = (&'a JobRef, Option<u64>)>) -> Result<()> {
    let (mut local, mut by_login) = (Vec::new(), BTreeMap::new());
    for (job, item) in jobs {
        match job {
            JobRef::Local(job) => local.push((job.clone(), item)),
            JobRef::Remote(job) => {
                let group = by_login.entry(&job.agent.connection.login);
                group.or_insert((&job.agent, Vec::new())).1.push((job.address.clone(), item));
            }
        }
    }
    let remote = by_login.into_values().map(|(agent, jobs)| agent.refresh(jobs));
    remote.fold(StoredJob::refresh(&local), Result::and)
}
