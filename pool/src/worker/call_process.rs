//! A task process that runs calls, as its worker sees it.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    time::Instant,
};

use sendoff_runner::{FromTask, Shared, TaskProcess, child::SIGNAL_LAG, wire::TaskSetup};
use sendoff_store::{Cause, Ending, Failure, Result};

use super::calls::{CALLS_ROLE, CallReport, PoolSetup};
use crate::{
    Blob,
    wire::{CallOutcome, CallSpec, FromWorker, ToWorker},
};

pub(super) const GPUS_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

pub(super) struct CallProcess {
    pub process: TaskProcess,
    pub slot: u32,
    /// A process cannot change its counts of threads or its devices once it has used them.
    pub cpus: u32,
    pub gpus: Vec<String>,
    /// The length of the worker's log when the batch began.
    pub log_start: u64,
    maps: HashSet<u64>,
    /// The calls of its batch that have not ended. The first is running.
    calls: VecDeque<u64>,
    cancelled: HashSet<u64>,
    killed: Option<Instant>,
}

impl CallProcess {
    pub fn start(
        Shared { job, setup, .. }: &Shared,
        pool: &PoolSetup,
        (slot, cpus): (u32, u32),
        gpus: Vec<String>,
    ) -> Result<Self> {
        let setup = &TaskSetup { slot, cpus, ..setup.clone() };
        let (argv, env) =
            (job.spec.program.argv(&[CALLS_ROLE.0]), [(GPUS_VARIABLE.into(), gpus.join(","))]);
        let mut process =
            TaskProcess::start(job, setup, sendoff_runner::Runs::ManyItems, &argv, &env)?;
        process.send(pool);
        let (log_start, maps, calls, cancelled, killed) = Default::default();
        Ok(Self { process, slot, cpus, gpus, log_start, maps, calls, cancelled, killed })
    }

    pub fn is_busy(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn is_dying(&self) -> bool {
        self.killed.is_some()
    }

    pub fn run(&mut self, calls: Vec<CallSpec>, maps: &HashMap<u64, Blob>) {
        for map in calls.iter().filter_map(|call| call.map) {
            if self.maps.insert(map)
                && let Some(task) = maps.get(&map)
            {
                self.process.send(&ToWorker::Define(map, task.clone()));
            }
        }
        self.calls.extend(calls.iter().map(|call| call.id));
        self.cancelled.clear();
        self.process.send(&ToWorker::Run((0, 0), calls));
    }

    pub fn forget(&mut self, map: u64) {
        if self.maps.remove(&map) {
            self.process.send(&ToWorker::Forget(map));
        }
    }

    pub fn cancel(&mut self, call: u64) {
        self.cancelled.extend(self.calls.contains(&call).then_some(call));
    }

    pub fn kill(&mut self) {
        if self.killed.is_none() {
            self.killed = Some(Instant::now());
            self.process.kill();
        }
    }

    /// Adds what the process has reported to `reports`, as the hub needs it.
    pub fn receive(&mut self, reports: &mut Vec<FromWorker>) {
        for message in self.process.receive() {
            match message {
                FromTask::Panicked(failure) => self.process.panic = Some(failure),
                FromTask::Pool(CallReport::Returned(count)) => self.hand_back(count, reports),
                FromTask::Pool(CallReport::Ended(outcome, micros)) => {
                    // It would go on telling every later call to stop.
                    if matches!(outcome, CallOutcome::Interrupted(Cause::Signal)) {
                        self.kill();
                    }
                    // A panic in one call does not explain an abort in the next.
                    self.process.panic = None;
                    let call = self.calls.pop_front();
                    reports.extend(call.map(|call| FromWorker::Ended(call, outcome, micros)));
                }
                _ => {}
            }
        }
        // A process that has closed its socket is exiting, or of no more use.
        if self.process.to_poll().is_none() {
            self.kill();
        }
    }

    fn hand_back(&mut self, count: usize, reports: &mut Vec<FromWorker>) {
        let kept = self.calls.len().saturating_sub(count);
        reports.extend(self.calls.drain(kept..).next().map(FromWorker::Returned));
    }

    /// Kills a cancelled call once that can hurt no other: the rest of a batch is soon handed back.
    pub fn enforce_cancels(&mut self) {
        if self.calls.len() == 1 && self.cancelled.contains(&self.calls[0]) {
            self.kill();
        }
    }

    /// Ends the call that the process was running when it died.
    pub fn on_exit(&mut self, reports: &mut Vec<FromWorker>, is_stopping: bool) {
        self.kill();
        self.receive(reports);
        let Some(&call) = self.calls.front() else { return };
        let failed = |failure: Failure| CallOutcome::Failed(failure.into(), Default::default());
        let outcome = match self.process.ending() {
            _ if self.cancelled.contains(&call) => failed(Failure::Cancelled),
            // The signal that killed it may still be on its way to the worker.
            _ if !is_stopping && self.killed.is_some_and(|when| when.elapsed() < SIGNAL_LAG) => {
                return;
            }
            Some(Ending::Failed(failure)) if !is_stopping => failed(failure),
            _ => CallOutcome::Interrupted(Cause::Signal),
        };
        self.hand_back(self.calls.len() - 1, reports);
        self.calls.clear();
        reports.push(FromWorker::Ended(call, outcome, u64::MAX));
    }
}

impl Drop for CallProcess {
    fn drop(&mut self) {
        self.kill();
    }
}
