//! A pool's worker: the task of an ordinary job, which dials the hub and has its calls run.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, ErrorKind, Seek, SeekFrom},
    net::ToSocketAddrs,
    os::fd::AsFd,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context as _, bail};
use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::signal::Signal,
};
use sendoff_backend::tree;
use sendoff_runner::{Context, context};
use sendoff_store::{Cause, Failure, files, notice::log, tail};
use serde::{Deserialize, Serialize};

use super::call_process::{CallProcess, GPUS_VARIABLE};
use crate::{
    needs::Resources,
    wire::{
        Blob, CallOutcome, CallSpec, Channel, FromWorker, HEARTBEAT, Hello, SCRATCH_BYTES,
        SILENT_HEARTBEATS, Secret, ToWorker,
    },
};

/// How often clocks, signals and processes are looked at; and how often while one is dying.
const TICK_MILLIS: u8 = 100;
const QUICK_TICK_MILLIS: u8 = 2;
/// A hub that is crowded may drop a connection, or be slow to take it.
const DIALS: u32 = 6;
const DIAL_PATIENCE: Duration = Duration::from_secs(15);
/// What calls get to end or to save once the job is being stopped.
const TIME_TO_STOP: Duration = Duration::from_secs(3);
/// A stop this near to the time limit is the limit's.
const NEAR_THE_LIMIT: Duration = Duration::from_secs(2);

/// What a worker's job is given. It is stored in the job folder, so it holds no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerConfig {
    pub worker_id: u64,
    pub hub: (String, u16),
    pub dir: sendoff_store::PoolDir,
    pub share: Resources,
    pub max_idle: Duration,
}

/// Works until it is dismissed, the hub is gone or the job is stopped.
pub fn run(context: &Context, config: WorkerConfig) -> anyhow::Result<()> {
    let (now, shared) = (Instant::now(), context::shared(context));
    let gpus = devices(std::env::var(GPUS_VARIABLE).ok().as_deref(), config.share.gpus);
    let time_left = context.time_left();
    let hello = Hello {
        worker_id: config.worker_id,
        job: context.job_id(),
        node: context.hosts().first().cloned().unwrap_or_default(),
        log: shared.job.unit(0).log(shared.setup.settings.error_stream(), 0),
        whole: Resources { gpus: gpus.len() as u32, ..config.share },
        time_left,
    };
    let mut scratch = vec![0; SCRATCH_BYTES];
    let mut worker = PoolWorker {
        context,
        hub: attach(context, &config, &hello, &mut scratch)?,
        gpus,
        open_log: files::append(&hello.log)?,
        log: hello.log,
        lead: time_left.map(|left| shared.setup.settings.lead(left)).unwrap_or_default(),
        config,
        children: Vec::new(),
        maps: HashMap::new(),
        scratch,
        reports: Vec::new(),
        ticked: now,
        worked: Instant::now(),
        beaten: now,
        silent_beats: 0,
        is_draining: false,
        stop: None,
    };
    loop {
        match worker.turn() {
            Ok(None) => {}
            Ok(Some(Leave::Dismissed)) if worker.stop.is_none() => return Ok(()),
            Err(cause) if !context.interrupted() => {
                log(format_args!("the worker leaves, since its hub is gone: {cause}"));
                return Ok(());
            }
            _ => return Err(context.stop()),
        }
    }
}

/// The devices that the scheduler gave. Where it names none, they are counted from 0.
fn devices(visible: Option<&str>, asked: u32) -> Vec<String> {
    let Some(visible) = visible else { return (0..asked).map(|gpu| gpu.to_string()).collect() };
    let is_device = |name: &&str| !["", "-1", "NoDevFiles"].contains(name);
    let names = visible.split(',').map(str::trim).filter(is_device);
    names.take(asked as usize).map(From::from).collect()
}

fn attach(
    context: &Context,
    config: &WorkerConfig,
    hello: &Hello,
    scratch: &mut [u8],
) -> anyhow::Result<Channel> {
    // NFS may hide a new file until its folder has been listed.
    let _ = files::list(config.dir.path());
    let secret =
        Secret::read(&config.dir.secret()).context("the pool seems to have been closed")?;
    let (host, port) = &config.hub;
    let mut greet = |address| -> io::Result<Channel> {
        let mut hub = Channel::dial(address, &secret, DIAL_PATIENCE)?;
        hub.push(&FromWorker::Hello(hello.clone().into()))?;
        hub.flush()?;
        // The hub answers at once, unless it has dropped this connection among strangers'.
        let _ = poll(&mut [PollFd::new(hub.as_fd(), PollFlags::POLLIN)], 15_000_u16);
        hub.receive(scratch).map(|()| hub)
    };
    let mut last = io::Error::from(ErrorKind::HostUnreachable);
    for dial in 0..DIALS {
        let addresses = (host.as_str(), *port).to_socket_addrs();
        for address in addresses.map_err(|cause| last = cause).into_iter().flatten() {
            match greet(address) {
                Ok(hub) => return Ok(hub),
                Err(cause) if cause.kind() == ErrorKind::InvalidData => bail!(
                    "what listens at {host}:{port} does not share this worker's secret: {cause}"
                ),
                Err(cause) => last = cause,
            }
        }
        if last.kind() == ErrorKind::ConnectionRefused || context.interrupted() {
            break;
        }
        std::thread::sleep(Duration::from_millis(100 << dial));
    }
    bail!(
        "cannot reach the pool's hub at {host}:{port}: {last}; if the pool is still open, set its \
         `listen` and `advertise` to an address that the nodes can reach"
    )
}

enum Leave {
    Dismissed,
    Stopped,
}

struct PoolWorker<'a> {
    context: &'a Context,
    config: WorkerConfig,
    hub: Channel,
    gpus: Vec<String>,
    log: PathBuf,
    /// Only this host writes it, and opening it for each batch would be a call to a file server.
    open_log: File,
    /// How long before its time limit it drains.
    lead: Duration,
    children: Vec<CallProcess>,
    maps: HashMap<u64, Blob>,
    scratch: Vec<u8>,
    reports: Vec<FromWorker>,
    ticked: Instant,
    worked: Instant,
    beaten: Instant,
    silent_beats: u32,
    is_draining: bool,
    stop: Option<(Cause, Instant)>,
}

impl PoolWorker<'_> {
    fn turn(&mut self) -> io::Result<Option<Leave>> {
        self.notice_stop()?;
        while let Some(order) = self.hub.pop()? {
            match order {
                ToWorker::Define(map, task) => drop(self.maps.insert(map, task)),
                ToWorker::Forget(map) => {
                    self.maps.remove(&map);
                    self.children.iter_mut().for_each(|child| child.forget(map));
                }
                ToWorker::Run((cpus, gpus), calls) => {
                    self.start_batch(cpus, gpus as usize, calls)?
                }
                ToWorker::Cancel(call) => {
                    self.children.iter_mut().for_each(|child| child.cancel(call))
                }
                ToWorker::Heartbeat => {}
                ToWorker::Dismiss => return Ok(Some(Leave::Dismissed)),
                ToWorker::Closed => return Ok(Some(Leave::Stopped)),
            }
        }
        self.children.iter_mut().for_each(CallProcess::enforce_cancels);
        let is_any_dying = self.children.iter().any(CallProcess::is_dying);
        let tick = if is_any_dying { QUICK_TICK_MILLIS } else { TICK_MILLIS };
        if self.ticked.elapsed().as_millis() >= tick.into() {
            self.tick()?;
        }
        self.hub.flush()?;
        if self.stop.is_some_and(|(_, since)| since.elapsed() > TIME_TO_STOP) {
            return Ok(Some(Leave::Stopped));
        }
        self.listen(tick).map(|()| None)
    }

    fn listen(&mut self, timeout_millis: u8) -> io::Result<()> {
        let mut flags = PollFlags::POLLIN;
        flags.set(PollFlags::POLLOUT, self.hub.is_backed_up());
        let children = self.children.iter().enumerate();
        let (places, mut polled): (Vec<usize>, Vec<PollFd>) =
            children.filter_map(|(at, child)| Some((at, child.process.to_poll()?))).unzip();
        polled.push(PollFd::new(self.hub.as_fd(), flags));
        let _ = poll(&mut polled, timeout_millis);
        let mut ready: Vec<bool> = polled.iter().map(|fd| fd.any().unwrap_or(true)).collect();
        if ready.pop() == Some(true) {
            self.hub.receive(&mut self.scratch)?;
            self.silent_beats = 0;
        }
        for (at, _) in places.into_iter().zip(ready).filter(|(_, is_ready)| *is_ready) {
            self.children[at].receive(&mut self.reports);
            self.relay(self.children[at].log_start)?;
        }
        Ok(())
    }

    /// Passes on what one process has said.
    fn relay(&mut self, log_start: u64) -> io::Result<()> {
        if self.reports.is_empty() {
            return Ok(());
        }
        self.worked = Instant::now();
        self.notice_stop()?;
        for mut report in self.reports.drain(..) {
            match (&mut report, self.stop) {
                (FromWorker::Ended(_, CallOutcome::Failed(_, detail), _), _) => {
                    detail.lines =
                        tail::last_lines(&self.log, log_start..u64::MAX).unwrap_or_default();
                }
                (FromWorker::Ended(_, CallOutcome::Interrupted(cause), _), Some((known, _))) => {
                    *cause = known
                }
                _ => {}
            }
            self.hub.push(&report)?;
        }
        Ok(())
    }

    fn notice_stop(&mut self) -> io::Result<()> {
        if self.stop.is_some() || !self.context.interrupted() {
            return Ok(());
        }
        let is_late = self.context.time_left().is_some_and(|left| left < NEAR_THE_LIMIT);
        let cause = if is_late { Cause::TimeLimit } else { Cause::Signal };
        self.stop = Some((cause, Instant::now()));
        let living = self.children.iter().filter(|child| child.process.status.is_none());
        living.for_each(|child| tree::send(child.process.pid, Signal::SIGTERM));
        self.hub.push(&FromWorker::Stopping(cause))
    }

    fn tick(&mut self) -> io::Result<()> {
        self.ticked = Instant::now();
        while let Some((pid, status)) = tree::reap(false) {
            let ended = self.children.iter_mut().filter(|child| child.process.pid == pid);
            ended.for_each(|child| child.process.status = Some(status));
        }
        for at in 0..self.children.len() {
            if self.children[at].process.status.is_some() {
                self.children[at].on_exit(&mut self.reports, self.stop.is_some());
                self.relay(self.children[at].log_start)?;
            }
        }
        self.children.retain(|child| child.process.status.is_none() || child.is_busy());
        if self.children.iter().any(CallProcess::is_busy) {
            self.worked = self.ticked;
        }
        let is_late = self.context.time_left().is_some_and(|left| left <= self.lead);
        if !self.is_draining && (is_late || self.worked.elapsed() >= self.config.max_idle) {
            self.is_draining = true;
            let why = if is_late { "its time limit is near" } else { "it was idle for max_idle" };
            self.hub.push(&FromWorker::Draining(why.into()))?;
        }
        if self.beaten.elapsed() >= HEARTBEAT {
            (self.beaten, self.silent_beats) = (self.ticked, self.silent_beats + 1);
            self.hub.push(&FromWorker::Heartbeat)?;
        }
        match self.silent_beats > SILENT_HEARTBEATS {
            true => Err(io::Error::new(ErrorKind::TimedOut, "it has stopped answering")),
            false => Ok(()),
        }
    }

    fn start_batch(&mut self, cpus: u32, gpus: usize, calls: Vec<CallSpec>) -> io::Result<()> {
        let Some(first) = calls.first().map(|call| call.id) else { return Ok(()) };
        if self.stop.is_some() {
            return self.hub.push(&FromWorker::Returned(first));
        }
        match self.idle_process(cpus, gpus) {
            Ok(at) => {
                self.children[at].log_start = self.open_log.seek(SeekFrom::End(0)).unwrap_or(0);
                self.children[at].run(calls, &self.maps);
                Ok(())
            }
            Err(cause) => {
                let failure = Failure::Launch { message: format!("its process: {cause}") };
                let rest = calls.get(1).map(|next| FromWorker::Returned(next.id));
                rest.map_or(Ok(()), |rest| self.hub.push(&rest))?;
                let outcome = CallOutcome::Failed(failure.into(), Default::default());
                self.hub.push(&FromWorker::Ended(first, outcome, u64::MAX))
            }
        }
    }

    /// A warm process with so many CPUs and GPUs, or else a new one. No two have the same GPU.
    fn idle_process(&mut self, cpus: u32, count: usize) -> io::Result<usize> {
        let fits = |child: &CallProcess| {
            !child.is_busy() && !child.is_dying() && (child.cpus, child.gpus.len()) == (cpus, count)
        };
        if let Some(at) = self.children.iter().position(fits) {
            return Ok(at);
        }
        let holders = |gpu| self.children.iter().filter(move |child| child.gpus.contains(gpu));
        let mut free: Vec<&String> =
            self.gpus.iter().filter(|gpu| !holders(*gpu).any(CallProcess::is_busy)).collect();
        free.sort_by_key(|gpu| holders(*gpu).count());
        let gpus = free.get(..count).ok_or_else(|| io::Error::other("its GPUs are in use"))?;
        let gpus: Vec<String> = gpus.iter().map(|gpu| gpu.to_string()).collect();
        let overlaps = |child: &&mut CallProcess| child.gpus.iter().any(|gpu| gpus.contains(gpu));
        self.children.iter_mut().filter(overlaps).for_each(CallProcess::kill);

        let pool = (self.config.dir.clone(), self.context.time_left());
        let is_free = |slot: &u32| self.children.iter().all(|child| child.slot != *slot);
        let slot = (0..).find(is_free).unwrap_or_default();
        let started = CallProcess::start(context::shared(self.context), &pool, (slot, cpus), gpus);
        self.children.push(started.map_err(io::Error::other)?);
        Ok(self.children.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_worker_has_the_devices_that_it_was_given() {
        let table: [(_, _, &[&str]); 6] = [
            (Some("2,3"), 2, &["2", "3"]),
            (Some("GPU-a, GPU-b,GPU-c"), 2, &["GPU-a", "GPU-b"]),
            (Some("1"), 2, &["1"]),
            (Some("NoDevFiles"), 1, &[]),
            (Some("0,1"), 0, &[]),
            (None, 2, &["0", "1"]),
        ];
        for (visible, asked, expected) in table {
            assert_eq!(super::devices(visible, asked), expected, "{visible:?}");
        }
    }
}
