//! A task's process, as its supervisor sees it.

use std::{
    io::{ErrorKind::WouldBlock, Read},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::Path,
    process::{Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use rustix::{
    io::retry_on_intr,
    process::{WaitOptions, wait},
};
use sendoff_job::StoredJob;
use sendoff_store::{Failure, Result, error::Doing, files, journal::Ending, unit::Stream};

use super::memory::OomCounter;
use crate::{
    child::wire::{self, Brief, Note, Order},
    role,
};

/// How long a process that has said its last word may take to exit.
const LINGER: Duration = Duration::from_secs(10);

/// The next child that has ended. With `block`, `None` means that there is no child.
pub(crate) fn reap(block: bool) -> Option<(Pid, ExitStatus)> {
    // Not nix's `waitpid`, which reaps a child that a real-time signal killed and does not say which.
    let options = if block { WaitOptions::empty() } else { WaitOptions::NOHANG };
    let (pid, status) = retry_on_intr(|| wait(options)).ok()??;
    Some((Pid::from_raw(pid.as_raw_nonzero().get()), ExitStatus::from_raw(status.as_raw())))
}

pub(super) struct TaskProcess {
    pub pid: Pid,
    socket: UnixStream,
    is_socket_open: bool,
    unread: Vec<u8>,
    oom_kills: OomCounter,
    panic: Option<Failure>,
    said: Option<(Ending, Instant)>,
    pub status: Option<ExitStatus>,
    /// The supervisor has killed it for its memory.
    pub is_over_memory: bool,
}

impl TaskProcess {
    pub fn start(job: &StoredJob, brief: &Brief, handed: &[(String, String)]) -> Result<Self> {
        // A command's launcher goes around the command itself.
        let launcher =
            brief.settings.launcher.iter().flatten().filter(|_| !job.spec.shape.is_command());
        let argv: Vec<String> =
            launcher.cloned().chain(job.spec.program.argv(&[role::TASK])).collect();
        let program = Path::new(&argv[0]);
        let stream =
            if brief.settings.merge_stderr == Some(true) { Stream::Stdout } else { Stream::Stderr };
        let stderr = files::append(&job.unit(brief.unit).log(stream, brief.rank.rank))?;
        let (socket, theirs) = UnixStream::pair().doing("start", program)?;
        let oom_kills = OomCounter::now();

        let mut command = Command::new(program);
        command.envs(handed.iter().cloned());
        command.args(&argv[1..]).envs(job.spec.program.env.iter().cloned());
        command.env(sendoff_job::variables::JOB_ID, job.spec.id.to_string());
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(stderr).process_group(0);
        let pid = Pid::from_raw(command.spawn().doing("start", program)?.id() as i32);
        drop(command);
        socket.set_write_timeout(Some(LINGER)).doing("start", program)?;
        wire::send(&socket, brief);
        socket.set_nonblocking(true).doing("start", program)?;
        Ok(Self {
            pid,
            socket,
            is_socket_open: true,
            unread: Vec::new(),
            oom_kills,
            panic: None,
            said: None,
            status: None,
            is_over_memory: false,
        })
    }

    pub fn order(&self, order: Order) {
        wire::send(&self.socket, &order);
    }

    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.is_socket_open.then(|| self.socket.as_fd())
    }

    pub fn kill(&self) {
        let _ = killpg(self.pid, Signal::SIGKILL);
    }

    /// What the process has said since the last call. Call it after `status` has been set.
    pub fn notes(&mut self) -> Vec<Note> {
        let read = (&self.socket).read_to_end(&mut self.unread);
        self.is_socket_open = read.is_err_and(|cause| cause.kind() == WouldBlock);
        let whole = self.unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        let lines: Vec<u8> = self.unread.drain(..whole).collect();
        let notes: Vec<Note> =
            lines.split(|byte| *byte == b'\n').flat_map(serde_json::from_slice).collect();
        for note in &notes {
            match note {
                Note::Panicked(failure) => self.panic = Some(failure.clone()),
                Note::Ended(ending) => self.said = Some((ending.clone(), Instant::now())),
                _ => {}
            }
        }
        if self.status.is_none()
            && self.said.as_ref().is_some_and(|(_, when)| when.elapsed() > LINGER)
        {
            self.kill();
        }
        notes
    }

    /// How the process ended, by its own word if it gave one. `None` while it runs.
    pub fn ending(&self) -> Option<Ending> {
        let status = self.status?;
        // Behind a launcher, a signal shows as 128 plus its number.
        let has_aborted =
            status.signal() == Some(Signal::SIGABRT as i32) || status.code() == Some(134);
        let failure = match (&self.said, &self.panic, status.signal()) {
            (Some((Ending::Failed(failure), _)), ..) => failure.clone(),
            (Some((ending, _)), ..) => return Some(ending.clone()),
            (None, Some(panic), _) if has_aborted => panic.clone(),
            (None, _, Some(signal)) => Failure::Signal { signal },
            (None, _, None) => Failure::Exit { code: status.code().unwrap_or(-1) },
        };
        let was_killed =
            matches!(failure, Failure::Signal { signal: 9 } | Failure::Exit { code: 137 });
        Some(Ending::Failed(if was_killed && (self.is_over_memory || self.oom_kills.has_risen()) {
            Failure::OutOfMemory
        } else {
            failure
        }))
    }
}
