//! The hub takes [`HubRequest`]s, has workers run the calls, and gives [`HubEvent`]s.
//!
//! One thread owns the port and the [`HubState`], which decides everything and does no I/O. Another
//! talks to the scheduler, so that one that hangs delays no call.

mod attached;
mod inbox;
mod jobs;
mod lifecycle;
mod matching;
mod port;
mod state;
mod supply;
#[cfg(test)]
mod tests;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
    thread,
    time::Instant,
};

use inbox::{HubInbox, HubInput};
use jobs::{JobAction, WorkerJobs};
use port::HubPort;
use sendoff_backend::{BackendKind, local};
use sendoff_store::{Folder, IoContext, PoolDir, Result, process};
use state::HubState;

use crate::{HubConfig, HubEvent, HubRequest, wire::Secret};

/// A running hub. Dropping it closes the pool, without waiting for that.
pub struct Hub(Arc<HubInbox>);

impl Hub {
    /// `emit` gets the events in order, on the hub's thread, which serves nobody while it blocks.
    pub fn start(
        config: HubConfig,
        emit: impl FnMut(Vec<HubEvent>) + Send + 'static,
    ) -> Result<Self> {
        let folder = Folder::new(&config.folder)?;
        let dir = PoolDir::generate(&folder);
        Self::start_in(folder, dir.clone(), config, emit).inspect_err(|_| dir.close())
    }

    fn start_in(
        folder: Folder,
        dir: PoolDir,
        config: HubConfig,
        mut emit: impl FnMut(Vec<HubEvent>) + Send + 'static,
    ) -> Result<Self> {
        let HubConfig { backend, listen, advertise, profiles, .. } = config;
        let what = "the pool".as_ref();
        let inbox = Arc::new(HubInbox::new().doing("start", what)?);
        let mut port = HubPort::open(listen, &Secret::create(&dir.secret())?, &inbox.wakeup)?;
        let (hub, mut state) = (Self(inbox.clone()), HubState::new(profiles.clone()));

        let address = (advertise.unwrap_or(process::host().to_owned()), port.address.port());
        let (own_dir, updates) = (dir.clone(), inbox.clone());
        let jobs = WorkerJobs { folder, backend, profiles, address, dir: own_dir, inbox: updates };
        let (actions, to_do) = mpsc::channel();
        let named = |name: &str| thread::Builder::new().name(name.into());
        let jobs = named("sendoff-workers").spawn(move || jobs.run(to_do)).doing("start", what)?;

        let run = move || {
            // A pool inside a local job waits for other local jobs, which may need its CPUs.
            let _lent = (backend == BackendKind::Local).then(local::lend_slot);
            let serving = || serve(&mut state, &mut port, &inbox, &actions, &mut emit);
            let served = catch_unwind(AssertUnwindSafe(serving));
            // The jobs are cancelled first, so that a worker that leaves is recorded as cancelled.
            drop(actions);
            let closed = served.and(jobs.join());
            port.close();
            dir.close();
            let closed = closed.unwrap_or_else(|_| Err("the pool's hub panicked".into()));
            emit(vec![HubEvent::Closed(closed)]);
        };
        named("sendoff-hub").spawn(run).doing("start", what).map(|_| hub)
    }

    /// Never blocks. A request after `Close` is dropped.
    pub fn send(&self, request: HubRequest) {
        self.0.push(HubInput::Request(request));
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.send(HubRequest::Close);
    }
}

/// Returns when the pool is to close.
fn serve(
    state: &mut HubState,
    port: &mut HubPort,
    inbox: &HubInbox,
    actions: &mpsc::Sender<JobAction>,
    emit: &mut impl FnMut(Vec<HubEvent>),
) {
    let mut is_open = true;
    while is_open {
        let has_input = port.listen(state);
        let (now, mut status_requests) = (Instant::now(), 0);
        for input in if has_input { inbox.take() } else { Vec::new() } {
            match input {
                HubInput::Job(worker_id, update) => state.on_job_update(worker_id, update, now),
                HubInput::Request(HubRequest::Define(map, task)) => state.define(map, task),
                HubInput::Request(HubRequest::Release(map)) => state.release(map),
                HubInput::Request(HubRequest::Submit { call, map, bytes, needs }) => {
                    state.submit(call, map, bytes, needs, now);
                }
                HubInput::Request(HubRequest::Cancel(calls)) => state.cancel(calls),
                HubInput::Request(HubRequest::Status) => status_requests += 1,
                HubInput::Request(HubRequest::Close) => is_open = false,
            }
        }
        if is_open {
            state.dispatch(now);
            state.provision(now);
        }
        port.send(state);
        state.job_actions.drain(..).for_each(|action| drop(actions.send(action)));
        for _ in 0..status_requests {
            state.events.push(HubEvent::Status(state.status(port.address, port.rejected).into()));
        }
        if !state.events.is_empty() {
            emit(std::mem::take(&mut state.events));
        }
    }
}
