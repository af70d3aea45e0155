//! A task's process, as its parent sees it. Supervisors and a pool's workers both use this.

use std::{
    io::{ErrorKind::WouldBlock, Read},
    os::fd::{AsFd, OwnedFd},
    os::unix::net::UnixStream,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::Path,
    process::{Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags},
    sys::signal::Signal,
};
use sendoff_backend::tree;
use sendoff_job::{StoredJob, variables};
use sendoff_store::{Ending, Failure, FrameBuffer, IoContext, Result, files};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    FromTask,
    memory::oom_kills,
    share, snapshot,
    wire::{MAX_FRAME_BYTES, TaskSetup},
};

/// How long a process that has reported its ending may take to exit.
const TIME_TO_EXIT: Duration = Duration::from_secs(10);

/// The variables by which an MPI library joins its rank's server, which accepts one program only.
const MPI_CONNECTION: [&str; 9] = [
    "PMI_FD",
    "PMI_PORT",
    "PMI_ID",
    "PMI_JOBID",
    "PMI_RANK",
    "PMI_SIZE",
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "PMIX_SERVER_URI",
];

/// What a process is started for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Runs {
    TheRank,
    /// An MPI program among them starts as a world of its own.
    ManyItems,
}

pub struct TaskProcess {
    pub pid: u32,
    socket: UnixStream,
    is_socket_open: bool,
    incoming: FrameBuffer,
    outgoing: FrameBuffer,
    earlier_oom_kills: u64,
    /// The latest panic, which is the failure if the process then aborts.
    pub panic: Option<Failure>,
    reported: Option<(Ending, Instant)>,
    /// The parent sets this when it reaps the process.
    pub status: Option<ExitStatus>,
    /// True if the supervisor has killed it for its memory.
    pub(crate) is_over_memory: bool,
}

impl TaskProcess {
    /// Starts `argv`, which must lead to the job's program.
    pub fn start(
        job: &StoredJob,
        setup: &TaskSetup,
        runs: Runs,
        argv: &[String],
        env: &[(String, String)],
    ) -> Result<Self> {
        let program = Path::new(&argv[0]);
        let log = job.unit(setup.unit).log(setup.settings.error_stream(), setup.rank.rank);
        let (socket, theirs) = UnixStream::pair().doing("start", program)?;
        socket.set_nonblocking(true).doing("start", program)?;
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os().filter(|_| runs == Runs::ManyItems) {
            // PMIx adds its version to the last of these names.
            if MPI_CONNECTION.contains(&name.to_string_lossy().trim_end_matches(char::is_numeric)) {
                command.env_remove(name);
            }
        }
        command.args(&argv[1..]).envs(env.iter().chain(&job.spec.program.env).cloned());
        let added =
            |wanted: &str| env.iter().rfind(|(name, _)| name == wanted).map(|it| it.1.clone());
        let get = |name: &str| added(name).or_else(|| std::env::var(name).ok());
        command.envs(share::variables(setup, &|name| added(name).is_some()));
        command.envs(share::devices(setup, job.spec.backend, &get)?);
        snapshot::enter(&mut command, job, &setup.settings, get("PYTHONPATH").map(Into::into));
        command.env(variables::JOB_ID, job.spec.id.to_string());
        // In the batch process's group, it can tell a signal for that group from one for the process.
        if !(setup.is_batch_step && job.spec.shape.is_command()) {
            command.process_group(0);
        }
        let setup = serde_json::to_string(setup).doing("start", program)?;
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(files::append(&log)?);
        let mut process = Self {
            earlier_oom_kills: oom_kills(),
            pid: command.spawn().doing("start", program)?.id(),
            socket,
            is_socket_open: true,
            incoming: FrameBuffer::new(MAX_FRAME_BYTES),
            outgoing: FrameBuffer::new(MAX_FRAME_BYTES),
            panic: None,
            reported: None,
            status: None,
            is_over_memory: false,
        };
        process.send(&setup);
        Ok(process)
    }

    /// Never blocks. What the socket does not take now is sent by [`receive`](Self::receive).
    pub fn send(&mut self, message: &impl Serialize) {
        if self.outgoing.push(message).is_err() {
            self.kill();
        }
        self.flush();
    }

    fn flush(&mut self) {
        // A process that is gone is noticed by its exit.
        if self.outgoing.write_to(&self.socket).is_err() {
            self.outgoing = FrameBuffer::new(MAX_FRAME_BYTES);
        }
    }

    /// What to sleep on until `receive` has something to do.
    pub fn to_poll(&self) -> Option<PollFd<'_>> {
        let mut flags = PollFlags::POLLIN;
        flags.set(PollFlags::POLLOUT, !self.outgoing.is_empty());
        self.is_socket_open.then(|| PollFd::new(self.socket.as_fd(), flags))
    }

    /// Kills the process, and whatever it has started in its group.
    pub fn kill(&self) {
        if !tree::send_to_group(self.pid, Some(Signal::SIGKILL)) && self.status.is_none() {
            tree::send(self.pid, Signal::SIGKILL);
        }
    }

    /// The messages since the last call. Call it once more after `status` has been set.
    pub fn receive<P: DeserializeOwned>(&mut self) -> Vec<FromTask<P>> {
        self.flush();
        let read = (&self.socket).read_to_end(self.incoming.buffer());
        self.is_socket_open = read.is_err_and(|cause| cause.kind() == WouldBlock);
        let mut messages = Vec::new();
        while let Some(message) = self.incoming.pop().inspect_err(|_| self.kill()).ok().flatten() {
            match &message {
                FromTask::Panicked(failure) => self.panic = Some(failure.clone()),
                FromTask::Ended(ending) => self.reported = Some((ending.clone(), Instant::now())),
                _ => {}
            }
            messages.push(message);
        }
        let is_overdue = |(_, when): &(_, Instant)| when.elapsed() > TIME_TO_EXIT;
        if self.status.is_none() && self.reported.as_ref().is_some_and(is_overdue) {
            self.kill();
        }
        messages
    }

    /// How the process ended, by its own report if it gave one. It is `None` while it runs.
    pub fn ending(&self) -> Option<Ending> {
        let status = self.status?;
        // Behind a launcher, a signal shows as 128 plus its number.
        let has_aborted = tree::exit_code(status) == 128 + Signal::SIGABRT as i32;
        let failure = match (&self.reported, &self.panic, status.signal()) {
            (Some((Ending::Failed(failure), _)), ..) => failure.clone(),
            (Some((ending, _)), ..) => return Some(ending.clone()),
            (None, Some(panic), _) if has_aborted => panic.clone(),
            (None, _, Some(signal)) => Failure::Signal { signal },
            (None, _, None) => Failure::Exit { code: tree::exit_code(status) },
        };
        let was_killed =
            matches!(failure, Failure::Signal { signal: 9 } | Failure::Exit { code: 137 });
        let is_out_of_memory =
            was_killed && (self.is_over_memory || oom_kills() > self.earlier_oom_kills);
        Some(Ending::Failed(if is_out_of_memory { Failure::OutOfMemory } else { failure }))
    }
}
