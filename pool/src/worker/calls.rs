//! The `main` of a task's process whose parent is a pool's worker.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    io::{self, Write},
    path::Path,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use nix::sys::{prctl, signal::Signal};
use sendoff_runner::{
    Body, Context, Delivery, FromTask, Reporter, Role, Shared, address, child, context,
    wire::MAX_VALUE_BYTES,
};
use sendoff_store::{Cause, Ending, Failure, Label, PoolDir, Result, err, error, lock};
use serde::{Deserialize, Serialize};

use crate::{
    Blob,
    wire::{CallOutcome, CallSpec, FailureDetail, ToWorker},
};

pub const CALLS_ROLE: Role = ("calls", main);

/// Calls that have waited this long behind others go back to the hub, which may have a free CPU.
const HAND_BACK_AFTER: Duration = Duration::from_millis(20);

/// A map's task stays encoded too, in case a call needs a thread of its own, unless it is larger than this.
const MAX_BYTES_KEPT: usize = 16 << 20;

/// The worker's second message: the pool's folder, and the time that the job has left.
pub(super) type PoolSetup = (PoolDir, Option<Duration>);

#[derive(Serialize, Deserialize)]
pub(super) enum CallReport {
    /// The running call has ended, after so many microseconds.
    Ended(CallOutcome, u64),
    /// So many calls at the end of the batch will not start.
    Returned(usize),
}

/// The calls of the current batch that have not started. Two threads take from it.
struct WaitingCalls {
    reporter: Reporter,
    calls: VecDeque<CallSpec>,
    since: Instant,
}

impl WaitingCalls {
    fn hand_back(&mut self) {
        if let count @ 1.. = std::mem::take(&mut self.calls).len() {
            self.reporter.send(&FromTask::Pool(CallReport::Returned(count)));
        }
    }
}

fn main(_: &[String]) -> Result<i32> {
    let fail = |cause| error::io("set up", Path::new("a call's process"), cause);
    prctl::set_pdeathsig(Signal::SIGKILL).map_err(|cause| fail(cause.into()))?;
    let (shared, mut from, reporter) = child::start()?;
    let (pool, time_left): PoolSetup = child::receive(&mut from).map_err(fail)?;
    shared.set_time_left(time_left);
    let waiting = WaitingCalls { reporter, calls: VecDeque::new(), since: Instant::now() };
    let waiting = Arc::new(Mutex::new(waiting));
    let (watched, timer) = (waiting.clone(), thread::Builder::new().name("sendoff-batches".into()));
    let timer = timer.spawn(move || hand_back_slow_batches(&watched)).map_err(fail)?;

    let label = Label { type_name: "value".into(), ..shared.job.spec.input.clone() };
    let (pool, (tasks, bodies)) = (Arc::new(pool), Default::default());
    let mut runner = CallRunner { shared, pool, label, tasks, bodies };
    while let Ok(message) = child::receive(&mut from) {
        match message {
            ToWorker::Define(map, task) => drop(runner.tasks.insert(map, task)),
            ToWorker::Forget(map) => drop((runner.tasks.remove(&map), runner.bodies.remove(&map))),
            ToWorker::Run(_, calls) => runner.run_batch(calls.into(), &waiting, timer.thread()),
            _ => {}
        }
    }
    Ok(0)
}

fn hand_back_slow_batches(waiting: &Mutex<WaitingCalls>) {
    loop {
        let mut waiting = lock(waiting);
        let left = HAND_BACK_AFTER.checked_sub(waiting.since.elapsed());
        if left.is_none() {
            waiting.hand_back();
        }
        drop(waiting);
        left.map_or_else(thread::park, thread::sleep);
    }
}

struct CallRunner {
    shared: Arc<Shared>,
    pool: Arc<PoolDir>,
    label: Label,
    /// Maps as they came, and those whose captures have been decoded.
    tasks: HashMap<u64, Blob>,
    bodies: HashMap<u64, Body>,
}

impl CallRunner {
    fn run_batch(
        &mut self,
        mut calls: VecDeque<CallSpec>,
        waiting: &Mutex<WaitingCalls>,
        timer: &thread::Thread,
    ) {
        let mut next = calls.pop_front();
        if !calls.is_empty() {
            let mut waiting = lock(waiting);
            (waiting.calls, waiting.since) = (calls, Instant::now());
            timer.unpark();
        }
        while let Some(call) = next {
            let began = Instant::now();
            let outcome = self.run(&call, began);
            let _ = io::stdout().flush();
            let mut waiting = lock(waiting);
            if matches!(outcome, CallOutcome::Interrupted(_)) {
                waiting.hand_back();
            }
            let micros = began.elapsed().as_micros() as u64;
            waiting.reporter.send(&FromTask::Pool(CallReport::Ended(outcome, micros)));
            next = waiting.calls.pop_front();
        }
    }

    fn run(&mut self, call: &CallSpec, began: Instant) -> CallOutcome {
        let (context, mut value) =
            (context::of_call(&self.shared, &self.pool, call.id, call.attempt), Vec::new());
        if context.interrupted() {
            return CallOutcome::Interrupted(Cause::Signal);
        }
        let ran = child::catch(|| self.enter(call, &context, Delivery::Buffer(&mut value)));
        let mut ending = ran.unwrap_or_else(|ending| ending);
        let task = call.map.map_or(Some((&call.bytes[..], &[][..])), |map| {
            Some((&self.tasks.get(&map)?[..], &call.bytes[..]))
        });
        if let Some((mut task, input)) = task.filter(|_| child::needs_own_thread(&ending)) {
            let (label, to) = (&self.label, Delivery::Buffer(&mut value));
            let run =
                || Ok(child::run_body(&mut address::load(label, &mut task)?, &context, input, to));
            ending = child::on_own_thread(|| child::catch(run).unwrap_or_else(|ending| ending));
        }
        child::await_late_signal(&context, &ending, began);
        let typed = context::take_typed_error(&context).map(Box::new);
        let failure = match ending {
            Ending::Completed if value.len() <= MAX_VALUE_BYTES => {
                return CallOutcome::Value(value.into());
            }
            Ending::Completed => {
                let why =
                    format!("its result is over the pool's limit of {} MiB", MAX_VALUE_BYTES >> 20);
                Failure::Task { chain: vec![why + "; return a file's path instead"] }
            }
            _ if context.interrupted() => return CallOutcome::Interrupted(Cause::Signal),
            Ending::Interrupted(cause) => return CallOutcome::Interrupted(cause),
            Ending::Failed(failure) => failure,
        };
        CallOutcome::Failed(failure.into(), FailureDetail { lines: String::new(), typed })
    }

    fn enter(&mut self, call: &CallSpec, context: &Context, delivery: Delivery) -> Result<Ending> {
        let load = |mut task: &[u8]| address::load(&self.label, &mut task);
        let Some(map) = call.map else {
            return Ok(child::run_body(&mut load(&call.bytes)?, context, &[], delivery));
        };
        let body = match self.bodies.entry(map) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let missing = || err!("the map's task did not reach the worker");
                let task = self.tasks.get(&map).ok_or_else(missing)?;
                let body = load(task)?;
                if task.len() > MAX_BYTES_KEPT {
                    self.tasks.remove(&map);
                }
                new.insert(body)
            }
        };
        Ok(child::run_body(body, context, &call.bytes, delivery))
    }
}
