//! The local queue as seen from inside a job.

use std::time::Duration;

use sendoff_store::{Cause, LocalQueueDir, Process, Result, err, process::host};

use super::{
    disk::Disk,
    dispatch::{self, PATIENCE, transact},
    job_monitor::KILL_WAIT,
    queue::{LocalId, Queue, QueueEntry, Stop},
    variables::{self, JOB, QUEUE, RANK, RANKS, RESTARTS, TOKEN},
};
use crate::{Allocation, AllocationState, AllocationStatus, RankInfo};

/// A job that is being stopped cannot wait long for the lock.
const HURRY: Duration = Duration::from_secs(5);

/// One start of one slot.
struct OwnJob {
    disk: Disk,
    token: String,
}

impl OwnJob {
    fn here() -> Result<Self> {
        Ok(Self {
            disk: Disk(LocalQueueDir(variables::get(QUEUE)?)),
            token: variables::get(TOKEN)?,
        })
    }

    /// `None` if the queue no longer has the job as running.
    fn change<T>(
        &self,
        patience: Duration,
        change: impl FnOnce(&mut QueueEntry) -> T,
    ) -> Result<Option<T>> {
        transact(&self.disk, patience, |queue| {
            Ok(queue.running_as(&self.token).map(|at| change(&mut queue.entries[at])))
        })
    }
}

struct LocalAllocation {
    job: OwnJob,
    rank_info: RankInfo,
}

/// The local job that this process is a rank of.
pub fn allocation() -> Result<Box<dyn Allocation>> {
    let job: String = variables::get(JOB)?;
    let name =
        LocalId::parse(&job).ok_or_else(|| err!("{JOB} is {job:?}; leave it as it was set"))?;
    let (rank, ranks) = (variables::get(RANK)?, variables::get(RANKS)?);
    let rank_info = RankInfo {
        restarts: variables::get(RESTARTS)?,
        slot: name.1.unwrap_or(0),
        rank,
        local_rank: rank,
        world_size: ranks,
        local_size: ranks,
        ..RankInfo::alone(name.scheduler_id(), host().to_owned())
    };
    Ok(Box::new(LocalAllocation { job: OwnJob::here()?, rank_info }))
}

impl Allocation for LocalAllocation {
    fn rank_info(&self) -> &RankInfo {
        &self.rank_info
    }

    fn ask(&self) -> Result<AllocationStatus> {
        let OwnJob { disk, token } = &self.job;
        let own = |queue: &Queue| queue.running_as(token).map(|at| queue.entries[at].clone());
        let entry = match disk.read()?.map(|text| disk.parse(&text)).transpose()?.flatten() {
            Some(queue) => own(&queue),
            None => transact(disk, HURRY, |queue| Ok(own(queue)))?,
        };
        Ok(status_of(entry.as_ref(), dispatch::monotonic_ms()))
    }

    fn requeue(&self, hold: bool) -> Result<bool> {
        let requeued = self.job.change(HURRY, |entry| {
            let requeued = requeue(entry, hold);
            entry.run.iter().for_each(|run| dispatch::wake(&run.monitor));
            requeued
        })?;
        Ok(requeued.unwrap_or(false))
    }

    fn holds_successor(&self) -> bool {
        self.job.change(HURRY, |entry| entry.held).is_ok_and(|held| held == Some(true))
    }

    fn kill_wait(&self) -> Duration {
        KILL_WAIT
    }

    fn leaves_memory_unwatched(&self) -> bool {
        true
    }
}

pub(super) fn status_of(entry: Option<&QueueEntry>, now_ms: u64) -> AllocationStatus {
    let Some((entry, run)) = entry.and_then(|entry| Some((entry, entry.run.as_ref()?))) else {
        let state = AllocationState::Ending(Cause::NodeFailure);
        return AllocationStatus { state, limit: None, left: None };
    };
    let state = match run.stop {
        None => AllocationState::Running,
        Some(Stop::Cancel) => AllocationState::Ending(Cause::Cancelled),
        Some(Stop::TimeLimit) => AllocationState::Ending(Cause::TimeLimit),
        Some(Stop::Requeue | Stop::OwnRequeue) => AllocationState::Requeueing(Cause::Requeued),
    };
    let limit = entry.limit_ms.map(Duration::from_millis);
    let used = Duration::from_millis(now_ms.saturating_sub(run.started_ms));
    AllocationStatus { state, limit, left: limit.map(|limit| limit.saturating_sub(used)) }
}

/// A cancelled job stays cancelled, yet hears `true`, so that it does not submit itself again.
pub(super) fn requeue(entry: &mut QueueEntry, hold: bool) -> bool {
    let Some(run) = &mut entry.run else { return false };
    if entry.no_requeue {
        return run.stop == Some(Stop::Cancel);
    }
    run.stop_for(Stop::OwnRequeue);
    entry.held |= hold;
    true
}

/// Takes the job's CPUs back when it is dropped, at once, even if others are using them.
#[must_use = "the CPUs are lent only until the guard is dropped"]
pub struct LentCpus(OwnJob);

/// Inside a local job, lets the queue use the job's CPUs, so that a job it waits for can start.
pub fn lend_slot() -> Option<LentCpus> {
    let job = OwnJob::here().ok()?;
    let lend = |entry: &mut QueueEntry| {
        entry.run.iter_mut().for_each(|run| run.lenders.push(Process::current()))
    };
    // A cluster job that a local job submitted may have inherited the variables.
    if !job.disk.0.is_of_this_host() {
        return None;
    }
    let warn = |error: &_| sendoff_store::warn!("this job keeps its CPUs: {error}");
    job.change(PATIENCE, lend).inspect_err(warn).ok()?.map(|()| LentCpus(job))
}

impl Drop for LentCpus {
    fn drop(&mut self) {
        let me = Process::current();
        let _ = self.0.change(PATIENCE, |entry| {
            let lenders = &mut entry.run.as_mut()?.lenders;
            Some(lenders.swap_remove(lenders.iter().position(|lender| *lender == me)?))
        });
    }
}
