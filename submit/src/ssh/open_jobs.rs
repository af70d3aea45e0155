//! The jobs and the waits that the agent holds for its client, each under the number of a lease.
//!
//! A scheduler is polled about a job only while the job is held. So an unfinished job stays until
//! the client drops its handle, and a finished one may be closed sooner and opened again.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use sendoff_job::{StoredJob, Waiting};
use sendoff_store::{Folder, JobId, Result, lock};
use serde::{Deserialize, Serialize};

/// While more jobs than this are open, finished ones are closed.
const MAX_JOBS: usize = 1024;
/// Each job that is opened beyond that has this many others checked, in turn.
const CHECKS_PER_OPEN: usize = 4;

static JOBS: Mutex<OpenJobs> = Mutex::new(OpenJobs { jobs: BTreeMap::new(), next_to_check: 0 });
static WAITS: Mutex<BTreeMap<u64, Waiting>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobAddress {
    pub folder: PathBuf,
    pub id: JobId,
    pub lease: u64,
}

struct OpenJobs {
    jobs: BTreeMap<u64, Arc<StoredJob>>,
    next_to_check: u64,
}

impl OpenJobs {
    fn close_some_finished(&mut self) {
        for _ in 0..CHECKS_PER_OPEN {
            let next = self.jobs.range(self.next_to_check..).chain(&self.jobs).next();
            let Some((&lease, job)) = next.filter(|_| self.jobs.len() > MAX_JOBS) else { return };
            // A request that is using the job may be about to restart it.
            let (is_idle, all) = (Arc::strong_count(job) == 1, job.items(None));
            if is_idle && job.first_unfinished(&[all]).is_ok_and(|firsts| firsts == [job.spec.len])
            {
                self.jobs.remove(&lease);
            }
            self.next_to_check = lease + 1;
        }
    }
}

pub(crate) fn get(address: &JobAddress) -> Result<Arc<StoredJob>> {
    if let Some(job) = lock(&JOBS).jobs.get(&address.lease) {
        return Ok(job.clone());
    }
    let job = StoredJob::open(&Folder::new(&address.folder)?, address.id)?;
    Ok(hold(address.lease, job.into()))
}

/// Holds the job, unless one is held under this lease already, and returns the one that is held.
pub(crate) fn hold(lease: u64, job: Arc<StoredJob>) -> Arc<StoredJob> {
    let mut open = lock(&JOBS);
    let job = open.jobs.entry(lease).or_insert(job).clone();
    open.close_some_finished();
    job
}

pub(crate) fn begin_waiting(lease: u64, job: &Arc<StoredJob>) {
    lock(&WAITS).entry(lease).or_insert_with(|| job.begin_waiting());
}

pub(crate) fn release(lease: u64) {
    lock(&JOBS).jobs.remove(&lease);
    lock(&WAITS).remove(&lease);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Executor, Options};

    #[test]
    fn finished_jobs_are_closed_and_an_unfinished_one_stays() -> Result<()> {
        crate::init();
        let dir = tempfile::tempdir().unwrap();
        let finished = Executor::inline(&dir)?.command(["true"])?;
        let held = Executor::local(&dir)?.with(Options::new().hold(true)).command(["true"])?;
        let open = |id, lease| get(&JobAddress { folder: dir.path().into(), id, lease });
        let unfinished = Arc::downgrade(&open(held.id(), 0)?);
        (1..5000).try_for_each(|lease| open(finished.id(), lease).map(drop))?;
        let (count, is_held) = (lock(&JOBS).jobs.len(), unfinished.strong_count() > 0);
        held.cancel().and_then(|()| held.wait())?;
        assert!(count <= MAX_JOBS + CHECKS_PER_OPEN && is_held, "{count} jobs are open");
        release(0);
        assert_eq!(unfinished.strong_count(), 0);
        Ok(())
    }
}
