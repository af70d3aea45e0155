//! The local queue as seen from inside a job.

use std::{env, ffi::OsString, str::FromStr, time::Duration};

use sendoff_store::{
    Cause, Result, error,
    process::{Process, host},
};

use super::{
    disk::Disk,
    dispatch::{self, PATIENCE, transact},
    queue::{Entry, Name, Queue, Stop},
    scheduler_id,
};
use crate::{Allocation, AllocationState, AllocationStatus, RankInfo, Requeue};

const QUEUE: &str = "SENDOFF_LOCAL_QUEUE";
const JOB: &str = "SENDOFF_LOCAL_JOB";
pub const SLOT: &str = "SENDOFF_LOCAL_SLOT";
const RESTARTS: &str = "SENDOFF_LOCAL_RESTARTS";
pub const RANK: &str = "SENDOFF_LOCAL_RANK";
const RANKS: &str = "SENDOFF_LOCAL_RANKS";
pub const TOKEN: &str = "SENDOFF_LOCAL_TOKEN";
pub const VARIABLES: [&str; 7] = [QUEUE, JOB, SLOT, RESTARTS, RANK, RANKS, TOKEN];

/// A job that is being stopped cannot wait long for the lock.
const HURRY: Duration = Duration::from_secs(5);

pub fn variables(disk: &Disk, entry: &Entry) -> [(&'static str, OsString); 8] {
    [
        (QUEUE, disk.0.clone().into()),
        (JOB, entry.name().to_string().into()),
        (SLOT, entry.first.to_string().into()),
        (RESTARTS, entry.restarts.to_string().into()),
        (RANK, "0".into()),
        (RANKS, entry.ranks.to_string().into()),
        (TOKEN, entry.token().into()),
        // So that the jobs that this one submits count the machine's CPUs alike.
        (super::request::CPUS_VARIABLE, entry.of.to_string().into()),
    ]
}

fn variable<T: FromStr>(name: &str) -> Result<T> {
    env::var(name).ok().and_then(|text| text.parse().ok()).ok_or_else(|| {
        error::invalid(format!(
            "{name} is missing or was changed; only the local queue can start this script, \
             and setup lines must leave that variable alone"
        ))
    })
}

/// One start of one slot.
struct Place {
    disk: Disk,
    token: String,
}

impl Place {
    fn here() -> Result<Self> {
        Ok(Self { disk: Disk(variable(QUEUE)?), token: variable(TOKEN)? })
    }

    /// `None` if the queue no longer has the job as running.
    fn change<T>(
        &self,
        patience: Duration,
        change: impl FnOnce(&mut Entry) -> T,
    ) -> Result<Option<T>> {
        transact(&self.disk, patience, |queue| {
            Ok(queue.running_as(&self.token).map(|at| change(&mut queue.entries[at])))
        })
    }
}

struct LocalAllocation {
    place: Place,
    rank_info: RankInfo,
}

/// The local job that this process is a rank of.
pub fn allocation() -> Result<Box<dyn Allocation>> {
    let job: String = variable(JOB)?;
    let name = Name::parse(&job)
        .ok_or_else(|| error::invalid(format!("{JOB} is {job:?}; leave it as it was set")))?;
    let (rank, ranks) = (variable(RANK)?, variable(RANKS)?);
    let rank_info = RankInfo {
        id: scheduler_id(name),
        restarts: variable(RESTARTS)?,
        slot: name.1.unwrap_or(0),
        rank,
        local_rank: rank,
        world_size: ranks,
        local_size: ranks,
        node_rank: 0,
        hosts: vec![host().to_owned()],
        address: "127.0.0.1".into(),
    };
    Ok(Box::new(LocalAllocation { place: Place::here()?, rank_info }))
}

impl Allocation for LocalAllocation {
    fn rank_info(&self) -> &RankInfo {
        &self.rank_info
    }

    fn ask(&self) -> Result<AllocationStatus> {
        let Place { disk, token } = &self.place;
        let own = |queue: &Queue| queue.running_as(token).map(|at| queue.entries[at].clone());
        let entry = match disk.read()?.map(|text| disk.parse(&text)).transpose()?.flatten() {
            Some(queue) => own(&queue),
            None => transact(disk, HURRY, |queue| Ok(own(queue)))?,
        };
        Ok(standing(entry.as_ref(), dispatch::monotonic_ms()))
    }

    fn requeue(&self, _: Requeue, hold: bool) -> Result<bool> {
        let requeued = self.place.change(HURRY, |entry| {
            let requeued = requeue(entry, hold);
            entry.run.iter().for_each(|run| dispatch::wake(&run.shepherd));
            requeued
        })?;
        Ok(requeued.unwrap_or(false))
    }

    fn holds_successor(&self) -> bool {
        self.place.change(HURRY, |entry| entry.held).is_ok_and(|held| held == Some(true))
    }

    fn leaves_memory_unwatched(&self) -> bool {
        true
    }
}

pub(super) fn standing(entry: Option<&Entry>, now_ms: u64) -> AllocationStatus {
    let Some((entry, run)) = entry.and_then(|entry| Some((entry, entry.run.as_ref()?))) else {
        return AllocationStatus {
            verdict: AllocationState::Ending(Cause::NodeFailure),
            limit: None,
            left: None,
        };
    };
    let verdict = match run.stop {
        None => AllocationState::Running,
        Some(Stop::Cancel) => AllocationState::Ending(Cause::Cancelled),
        Some(Stop::TimeLimit) => AllocationState::Ending(Cause::TimeLimit),
        Some(Stop::Requeue | Stop::OwnRequeue) => AllocationState::Requeueing(Cause::Requeued),
    };
    let limit = entry.limit_ms.map(Duration::from_millis);
    let used = Duration::from_millis(now_ms.saturating_sub(run.started_ms));
    AllocationStatus { verdict, limit, left: limit.map(|limit| limit.saturating_sub(used)) }
}

/// A cancelled job stays cancelled, yet hears `true`, so that it does not submit itself again.
pub(super) fn requeue(entry: &mut Entry, hold: bool) -> bool {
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
pub struct Guard(Place);

/// Inside a local job, lets the queue use the job's CPUs, so that a job it waits for can start.
pub fn lend_slot() -> Option<Guard> {
    let place = Place::here().ok()?;
    let lend = |entry: &mut Entry| {
        entry.run.iter_mut().for_each(|run| run.lenders.push(Process::current()))
    };
    // A cluster job that a local job submitted may have inherited the variables.
    if !place.disk.0.ends_with(super::host_folder()) {
        return None;
    }
    place
        .change(PATIENCE, lend)
        .inspect_err(|error| sendoff_store::warn!("this job keeps its CPUs: {error}"))
        .ok()??;
    Some(Guard(place))
}

impl Drop for Guard {
    fn drop(&mut self) {
        let me = Process::current();
        let _ = self.0.change(PATIENCE, |entry| {
            let lenders = &mut entry.run.as_mut()?.lenders;
            Some(lenders.swap_remove(lenders.iter().position(|lender| *lender == me)?))
        });
    }
}
