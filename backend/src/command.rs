//! Running a scheduler's command with a deadline.

use std::{
    env,
    fs::File,
    io::{self, Read, Seek, Write},
    os::fd::{AsFd, OwnedFd},
    os::unix::process::CommandExt,
    path::{self, Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::Once,
    thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{Signal, killpg},
        wait::{Id, WaitPidFlag, waitid},
    },
    unistd::{AccessFlags, Pid, access},
};
use sendoff_store::{Error, ErrorKind, IoContext, Result, err, error, info};

/// How often a command that says nothing may be given up.
const ASK_EVERY: Duration = Duration::from_millis(250);
/// After this long without an answer the user is told, once in a process.
const SLOW: Duration = Duration::from_secs(10);
static SLOW_NOTICE: Once = Once::new();

/// How a command ended, and what it printed.
#[derive(Debug)]
pub(crate) struct CommandOutput {
    /// `None` if it was given up.
    pub status: Option<ExitStatus>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// The error for a submission that succeeded and named no job.
    pub fn lacks_job_id(&self, program: &str) -> Error {
        let words = self.words();
        err!(Unreachable, "{program} gave no job id, so the job may or may not be queued: {words}")
    }
    pub fn succeeded(&self) -> bool {
        self.code() == Some(0)
    }

    /// `None` if a signal ended it.
    pub fn code(&self) -> Option<i32> {
        self.status?.code()
    }

    /// What it said, on one line.
    pub fn words(&self) -> String {
        let text = if self.stderr.trim().is_empty() { &self.stdout } else { &self.stderr };
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        match self.status {
            Some(status) if lines.is_empty() => status.to_string(),
            _ => lines.join("; "),
        }
    }
}

#[allow(clippy::disallowed_methods, reason = "PATH is not in the folder")]
pub(crate) fn is_runnable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

/// Finds a program on this process's PATH.
pub(crate) fn find(name: &str) -> Option<PathBuf> {
    let folders = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let mut candidates = env::split_paths(&folders).map(|folder| folder.join(name));
    path::absolute(candidates.find(|path| is_runnable(path))?).ok()
}

/// A command for one of `scheduler`'s programs, found on our PATH whatever environment it is given.
pub(crate) fn program(scheduler: &str, name: &str) -> Result<Command> {
    let path = find(name).ok_or_else(|| {
        err!(
            Unreachable,
            "{scheduler} is not installed here: {name} is not on PATH; \
             use a login node, load {scheduler}'s module, or choose the local executor"
        )
    })?;
    let mut command = Command::new(path);
    command.stdin(Stdio::null());
    Ok(command)
}

/// `text` as a command's standard input. Unlike a pipe, a file cannot fill up.
pub(crate) fn input(text: &str) -> Result<File> {
    let file = tempfile::tempfile().and_then(|mut file| {
        file.write_all(text.as_bytes())?;
        file.rewind().map(|()| file)
    });
    file.doing("write a temporary file in", &env::temp_dir())
}

/// Runs `command` to its end. An error means that it did not start, or was killed at the deadline.
pub(crate) fn run(command: &mut Command, deadline: Duration) -> Result<CommandOutput> {
    run_until(command, deadline, &|_| false)
}

/// Like [`run`], but kills the command once `enough`, which is shown its stderr, says so.
pub(crate) fn run_until(
    command: &mut Command,
    deadline: Duration,
    enough: &dyn Fn(&str) -> bool,
) -> Result<CommandOutput> {
    let name =
        Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let unreachable = |cause: io::Error| {
        let limit = crate::Span(deadline);
        let message = match cause.kind() {
            io::ErrorKind::TimedOut => {
                format!(
                    "{name} gave no answer in {limit}; check that the scheduler is up, \
                     or set SENDOFF_EXECUTOR=local to run new jobs here"
                )
            }
            _ => format!("cannot run {name}: {cause}"),
        };
        error::new(ErrorKind::Unreachable, message)
    };
    // In its own group, a signal to ours spares it, and we can kill what a wrapper script started.
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let mut child = command.spawn().map_err(unreachable)?;
    let pid = Pid::from_raw(child.id().cast_signed());

    let mut texts = [Vec::new(), Vec::new()];
    let began = Instant::now();
    let enough = |errors: &str| {
        if began.elapsed() > SLOW {
            SLOW_NOTICE.call_once(|| {
                info!(
                    "{name} has not answered for {}; the scheduler may be busy, or out of reach",
                    crate::Span(SLOW)
                )
            });
        }
        enough(errors)
    };
    let ended = collect(&mut child, pid, deadline, &enough, &mut texts);
    let status = if matches!(ended, Ok(true)) {
        Some(child.wait().map_err(unreachable)?)
    } else {
        let _ = killpg(pid, Signal::SIGKILL);
        // A process that is stuck on a dead file server does not die at once.
        let _ = thread::Builder::new().spawn(move || child.wait());
        None
    };
    ended.map_err(unreachable)?;
    let [stdout, stderr] = texts.map(|text| String::from_utf8_lossy(&text).into_owned());
    Ok(CommandOutput { status, stdout, stderr })
}

/// Reads both streams until the child exits (`true`) or has said `enough`. It does not reap the child.
fn collect(
    child: &mut Child,
    pid: Pid,
    deadline: Duration,
    enough: &dyn Fn(&str) -> bool,
    texts: &mut [Vec<u8>; 2],
) -> io::Result<bool> {
    // A daemon that the child leaves behind keeps the streams open, so its exit gets a pipe too.
    let (exit, alive) = io::pipe()?;
    thread::Builder::new().spawn(move || {
        let without_reaping = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
        while waitid(Id::Pid(pid), without_reaping) == Err(Errno::EINTR) {}
        drop(alive);
    })?;
    let stdout = child.stdout.take().map(|pipe| (0, OwnedFd::from(pipe).into()));
    let stderr = child.stderr.take().map(|pipe| (1, OwnedFd::from(pipe).into()));
    let exit = Some((2, OwnedFd::from(exit).into()));
    let mut pipes: Vec<(usize, File)> = [stdout, stderr, exit].into_iter().flatten().collect();

    let (start, mut exited, mut buffer) = (Instant::now(), false, vec![0; 1 << 16]);
    loop {
        let left = deadline.saturating_sub(start.elapsed());
        let wait =
            if exited { Duration::ZERO } else { left.min(ASK_EVERY) + Duration::from_millis(1) };
        let mut polled: Vec<_> =
            pipes.iter().map(|(_, pipe)| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)).collect();
        match poll(&mut polled, PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX)) {
            Ok(0) if exited => return Ok(true),
            Ok(_) | Err(Errno::EINTR) => {}
            Err(cause) => return Err(cause.into()),
        }
        let ready: Vec<usize> =
            (0..polled.len()).filter(|&at| polled[at].any() != Some(false)).collect();
        for at in ready.into_iter().rev() {
            let (stream, pipe) = &mut pipes[at];
            match (pipe.read(&mut buffer)?, texts.get_mut(*stream)) {
                (count @ 1.., Some(text)) => text.extend_from_slice(&buffer[..count]),
                (_, text) => {
                    exited |= text.is_none();
                    pipes.remove(at);
                }
            }
        }
        if !exited && enough(&String::from_utf8_lossy(&texts[1])) {
            return Ok(false);
        }
        if left.is_zero() {
            return if exited { Ok(true) } else { Err(io::ErrorKind::TimedOut.into()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(20);

    fn shell(line: &str) -> Command {
        let mut command = program("a shell", "sh").unwrap();
        command.args(["-c", line]);
        command
    }

    #[test]
    fn full_pipes_do_not_block() {
        let line = "head -c 300000 /dev/zero >&2; head -c 200000 /dev/zero; exit 3";
        let output = run(&mut shell(line), LONG).unwrap();
        assert_eq!(
            (output.code(), output.stdout.len(), output.stderr.len()),
            (Some(3), 200_000, 300_000)
        );
    }

    #[test]
    fn nothing_outlasts_its_welcome() {
        let start = Instant::now();
        let late = run(&mut shell("sleep 30"), Duration::from_millis(50)).unwrap_err();
        assert_eq!(late.kind(), ErrorKind::Unreachable);
        let full =
            run_until(&mut shell("echo full >&2; sleep 30"), LONG, &|text| text.contains("full"));
        assert_eq!(full.unwrap().status, None);
        assert_eq!(run(&mut shell("sleep 5 & echo done"), LONG).unwrap().stdout, "done\n");
        assert!(start.elapsed() < Duration::from_secs(5));
    }

    #[test]
    fn a_missing_program_is_named() {
        let missing = program("Slurm", "no-such-sbatch").unwrap_err();
        assert_eq!(missing.kind(), ErrorKind::Unreachable);
        assert!(missing.to_string().contains("no-such-sbatch is not on PATH"));
    }
}
