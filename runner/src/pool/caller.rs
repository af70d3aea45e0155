//! A process that runs calls, as its worker sees it.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    process::{Child, Command, Stdio},
    time::Instant,
};

use nix::{
    poll::{PollFd, PollFlags},
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};
use sendoff_backend::Program;
use sendoff_store::{Cause, Failure};

use super::{
    ROLE,
    calling::{Brief, SIGNAL_LAG, Word},
    frames::{Frames, read_some},
    wire::{Blob, CallOutcome, CallSpec, FromWorker, ToWorker},
};
use crate::supervisor::memory::OomCounter;

pub(super) const GPUS_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

pub(super) struct Caller {
    /// A process cannot change its devices once it has used one.
    pub gpus: Vec<String>,
    /// The length of the worker's log when the batch began.
    pub log_start: u64,
    process: Child,
    socket: UnixStream,
    incoming: Frames,
    outgoing: Frames,
    maps: HashSet<u64>,
    /// The calls of its batch that have not ended. The first is running.
    calls: VecDeque<u64>,
    cancelled: HashSet<u64>,
    panic: Option<Failure>,
    oom_kills: OomCounter,
    killed: Option<Instant>,
    is_reaped: bool,
}

impl Caller {
    pub fn start(program: &Program, brief: &Brief, gpus: Vec<String>) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let mut outgoing = Frames::default();
        outgoing.push(&serde_json::to_string(brief)?)?;
        let argv = program.argv(&[ROLE]);
        let mut command = Command::new(&argv[0]);
        command.args(&argv[1..]).env(GPUS_VARIABLE, gpus.join(","));
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).process_group(0);
        Ok(Self {
            gpus,
            log_start: 0,
            oom_kills: OomCounter::now(),
            process: command.spawn()?,
            socket,
            incoming: Frames::default(),
            outgoing,
            maps: HashSet::new(),
            calls: VecDeque::new(),
            cancelled: HashSet::new(),
            panic: None,
            killed: None,
            is_reaped: false,
        })
    }

    pub fn is_busy(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn is_dying(&self) -> bool {
        self.killed.is_some()
    }

    pub fn is_gone(&self) -> bool {
        self.is_reaped && !self.is_busy()
    }

    pub fn run(&mut self, calls: Vec<CallSpec>, maps: &HashMap<u64, Blob>) {
        for map in calls.iter().filter_map(|call| call.map) {
            if self.maps.insert(map)
                && let Some(task) = maps.get(&map)
            {
                self.order(&ToWorker::Define(map, task.clone()));
            }
        }
        self.calls.extend(calls.iter().map(|call| call.id));
        self.cancelled.clear();
        self.order(&ToWorker::Run { gpus: 0, calls });
    }

    pub fn forget(&mut self, map: u64) {
        if self.maps.remove(&map) {
            self.order(&ToWorker::Forget(map));
        }
    }

    pub fn cancel(&mut self, call: u64) {
        self.cancelled.extend(self.calls.contains(&call).then_some(call));
    }

    fn order(&mut self, order: &ToWorker) {
        if self.outgoing.push(order).is_err() {
            self.kill();
        }
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id() as i32)
    }

    pub fn tell_to_stop(&self) {
        if !self.is_reaped {
            let _ = kill(self.pid(), Signal::SIGTERM);
        }
    }

    /// Kills the process, and what its calls have started.
    pub fn kill(&mut self) {
        if self.killed.is_none() {
            self.killed = Some(Instant::now());
            let _ = killpg(self.pid(), Signal::SIGKILL);
        }
    }

    /// Sends what it can. A process that is gone is noticed by its exit.
    pub fn flush(&mut self) {
        if self.outgoing.write_to(&self.socket).is_err() {
            self.outgoing = Frames::default();
        }
    }

    pub fn to_poll(&self) -> Option<PollFd<'_>> {
        let mut flags = PollFlags::POLLIN;
        flags.set(PollFlags::POLLOUT, !self.outgoing.is_empty());
        (!self.is_dying()).then(|| PollFd::new(self.socket.as_fd(), flags))
    }

    /// Reads once, and says whether there was anything.
    pub fn listen(&mut self, scratch: &mut [u8], reports: &mut Vec<FromWorker>) -> bool {
        self.try_listen(scratch, reports).inspect_err(|_| self.kill()).unwrap_or(false)
    }

    fn try_listen(
        &mut self,
        scratch: &mut [u8],
        reports: &mut Vec<FromWorker>,
    ) -> io::Result<bool> {
        let bytes = read_some(&self.socket, scratch)?;
        self.incoming.buffer().extend(bytes);
        while let Some(word) = self.incoming.pop()? {
            match word {
                Word::Panicked(failure) => self.panic = Some(failure),
                Word::Returned(count) => self.hand_back(count, reports),
                Word::Ended(outcome, micros) => {
                    // It would go on telling every later call to stop.
                    if matches!(outcome, CallOutcome::Interrupted(Cause::Signal)) {
                        self.kill();
                    }
                    self.panic = None;
                    let call = self.calls.pop_front();
                    reports.extend(call.map(|call| FromWorker::Ended(call, outcome, micros)));
                }
            }
        }
        Ok(!bytes.is_empty())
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

    /// If the process has died, ends the call that it was running.
    pub fn reap(&mut self, scratch: &mut [u8], reports: &mut Vec<FromWorker>, is_stopping: bool) {
        let Ok(Some(status)) = self.process.try_wait() else { return };
        self.is_reaped = true;
        self.kill();
        while self.listen(scratch, reports) {}
        let Some(&call) = self.calls.front() else { return };
        let failed = |failure: Failure| CallOutcome::Failed(failure.into(), String::new());
        let signal = status.signal().and_then(|signal| Signal::try_from(signal).ok());
        let outcome = match (signal, &self.panic) {
            _ if self.cancelled.contains(&call) => failed(Failure::Cancelled),
            _ if is_stopping => CallOutcome::Interrupted(Cause::Signal),
            _ if self.killed.is_some_and(|when| when.elapsed() < SIGNAL_LAG) => return,
            (Some(Signal::SIGABRT), Some(panic)) => failed(panic.clone()),
            (Some(Signal::SIGKILL), _) if self.oom_kills.has_risen() => {
                failed(Failure::OutOfMemory)
            }
            _ => failed(match status.signal() {
                Some(signal) => Failure::Signal { signal },
                None => Failure::Exit { code: status.code().unwrap_or(-1) },
            }),
        };
        self.hand_back(self.calls.len() - 1, reports);
        self.calls.clear();
        reports.push(FromWorker::Ended(call, outcome, u64::MAX));
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.kill();
    }
}
