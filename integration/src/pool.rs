//! What the tests of pools share.

use std::{net::Ipv4Addr, path::Path};

use sendoff::{
    Call, Executor, JobId, Needs, Pool, PoolConfig, PoolEvent, PoolEventKind, Result,
    WorkerProfile, task,
};

use crate::{until, until_some};

/// A pool whose hub is on loopback, where the throwaway cluster's nodes are.
pub fn open(
    executor: &Executor,
    profiles: impl IntoIterator<Item = WorkerProfile>,
) -> Result<Pool> {
    let config = profiles.into_iter().fold(PoolConfig::new(), PoolConfig::profile);
    // That cluster's hosts have a network of their own, and the others share this machine's loopback.
    let has_own_network = ["gridengine", "pbs"].contains(&executor.name());
    let address = if has_own_network { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST };
    Pool::new(executor, config.listen((address, 0)))
}

/// A profile of which there is never more than one worker.
pub fn single(cpus: u32) -> WorkerProfile {
    WorkerProfile::new("single").cpus(cpus).max_workers(1)
}

/// A call that runs until `gate` exists, and returns its worker's job and its attempt.
pub fn gated(pool: &Pool, gate: &Path, needs: Needs) -> Result<Call<(JobId, u32)>> {
    let call = task!([gate = gate.to_owned()], |ctx| {
        until("the gate opens", || gate.exists());
        Ok((ctx.job_id(), ctx.attempt()))
    });
    pool.submit(call, needs)
}

/// The job of the worker that a call with these needs goes to.
pub fn worker_for(pool: &Pool, needs: Needs) -> Result<JobId> {
    pool.submit(task!(|ctx| Ok(ctx.job_id())), needs)?.result()
}

pub fn events(pool: &Pool, kind: PoolEventKind) -> Vec<PoolEvent> {
    pool.events().into_iter().filter(|event| event.event == kind).collect()
}

#[track_caller]
pub fn await_event(pool: &Pool, kind: PoolEventKind) -> PoolEvent {
    until_some(&format!("the event {kind}"), || events(pool, kind).into_iter().next())
}

#[track_caller]
pub fn await_calls(pool: &Pool, running: u64, waiting: u64) {
    until(&format!("{running} calls run and {waiting} wait"), || {
        let status = pool.status().unwrap();
        (status.running, status.waiting) == (running, waiting)
    });
}

/// The job that the first profile has asked for.
#[track_caller]
pub fn await_request(pool: &Pool) -> JobId {
    until_some("a worker is queued", || pool.status().unwrap().profiles[0].request)
}
