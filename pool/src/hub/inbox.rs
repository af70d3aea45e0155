//! How other threads reach the hub's thread.

use std::{io, sync::Mutex};

use nix::sys::eventfd::{EfdFlags, EventFd};
use sendoff_store::{JobId, lock};

use crate::HubRequest;

pub(super) enum HubInput {
    Request(HubRequest),
    /// What has become of the job of the worker with this id.
    Job(u64, JobUpdate),
}

pub(super) enum JobUpdate {
    Queued(JobId),
    /// The job ended before its worker attached. Without a job, the scheduler refused it.
    Failed(Option<JobId>, String),
}

pub(super) struct HubInbox {
    inputs: Mutex<Vec<HubInput>>,
    /// Readable while inputs are waiting.
    pub wakeup: EventFd,
}

impl HubInbox {
    pub fn new() -> io::Result<Self> {
        let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { inputs: Mutex::default(), wakeup })
    }

    pub fn push(&self, input: HubInput) {
        let mut inputs = lock(&self.inputs);
        inputs.push(input);
        let is_first = inputs.len() == 1;
        drop(inputs);
        if is_first {
            let _ = self.wakeup.write(1);
        }
    }

    pub fn take(&self) -> Vec<HubInput> {
        let _ = self.wakeup.read();
        std::mem::take(&mut lock(&self.inputs))
    }
}
