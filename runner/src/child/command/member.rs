//! What each of a command's processes is, as far as a stop is concerned.

#![allow(clippy::disallowed_methods, reason = "it reads only /proc")]

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use nix::sys::signal::Signal;
use sendoff_backend::tree;
use sendoff_job::variables;
use sendoff_store::{JobId, Stat, files::name_of};

const SHELLS: &str = "sh bash dash ash zsh ksh mksh csh tcsh fish busybox";
/// These catch a stop only to end what they have started, or to hand it to a whole group.
const WRAPPERS: &str = "uv uvx conda mamba micromamba pixi poetry pdm hatch pipenv timeout \
    torchrun torch.distributed.run torch.distributed.launch accelerate deepspeed starter starter-suid";
const MPI_LAUNCHERS: &str = "mpirun mpiexec orterun prterun prte mpiexec.hydra";
/// PyTorch gives this name to a DataLoader's workers.
const LOADER: &str = "pt_data_worker";

/// This word is among srun's if each of its tasks has a parent of ours.
pub(super) const STEP_MARKER: &str = "sendoff-step";
/// Tells those parents to stop their tasks. Slurm sends it to every process, and others ignore it.
pub(super) const STEP_STOP: Signal = Signal::SIGWINCH;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Program,
    Shell,
    Wrapper,
    /// It passes a user's signals on to its ranks, and answers SIGTERM by killing them.
    Mpi,
    /// It stands for a step, whose processes are not below this one.
    Srun,
    /// The same, where each of the step's tasks has a parent of ours.
    ShieldedSrun,
    /// Its handlers are its trainer's, or end it.
    Loader,
}

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub stat: Stat,
    pub kind: Kind,
}

impl Member {
    pub fn of(stat: Stat) -> Self {
        let read = |file: &str| fs::read(format!("/proc/{}/{file}", stat.pid)).unwrap_or_default();
        let program = fs::read_link(format!("/proc/{}/exe", stat.pid)).unwrap_or_default();
        let (name, line) = (read("comm"), read("cmdline"));
        let (name, line) = (String::from_utf8_lossy(&name), String::from_utf8_lossy(&line));
        Self { stat, kind: kind(name.trim_end(), &name_of(&program), &line) }
    }

    pub fn catches(&self, signal: Signal) -> bool {
        self.stat.caught & Stat::bit(signal as i32) != 0
    }

    pub fn ignores(&self, signal: Signal) -> bool {
        self.stat.ignored & Stat::bit(signal as i32) != 0
    }

    pub fn blocks(&self, signal: Signal) -> bool {
        self.stat.blocked & Stat::bit(signal as i32) != 0
    }

    /// Whether a shell's user has written a trap for the signal. For an EXIT trap, bash catches all.
    pub fn surely_traps(&self, signal: Signal) -> bool {
        self.catches(signal) && !self.catches(Signal::SIGVTALRM)
    }

    /// A shell starts a command with `&` so that it ignores the keyboard's signals.
    pub fn is_in_background(&self) -> bool {
        self.ignores(Signal::SIGQUIT)
    }
}

/// `name` is the process's, `program` its file's, and `line` its arguments with zero bytes between.
fn kind(name: &str, program: &str, line: &str) -> Kind {
    // Python runs a wrapper as a script or as a module.
    let script = line.split('\0').skip(1).find(|word| !word.starts_with('-'));
    let script =
        script.filter(|_| program.starts_with("python")).map(|path| name_of(Path::new(path)));
    let program = script.as_deref().unwrap_or(program);
    let is_in = |list: &str| list.split(' ').any(|known| known == program);
    match program {
        _ if name == LOADER => Kind::Loader,
        "srun" if line.split('\0').any(|word| word == STEP_MARKER) => Kind::ShieldedSrun,
        "srun" => Kind::Srun,
        _ if is_in(SHELLS) => Kind::Shell,
        _ if is_in(WRAPPERS) => Kind::Wrapper,
        _ if is_in(MPI_LAUNCHERS) => Kind::Mpi,
        _ => Kind::Program,
    }
}

/// The processes of Slurm's steps on this node that this attempt of the job has started.
pub(crate) fn tasks_of_own_steps(job: JobId, attempt: u32) -> Vec<Stat> {
    let entries =
        [format!("{}={job}", variables::JOB_ID), format!("{}={attempt}", variables::ATTEMPT)];
    let is_wanted = |process: &Stat| {
        let environment = fs::read(format!("/proc/{}/environ", process.pid)).unwrap_or_default();
        let own = || environment.split(|byte| *byte == 0);
        own().any(|entry| entry.starts_with(b"SLURM_STEP_NODELIST="))
            && entries.iter().all(|wanted| own().any(|entry| entry == wanted.as_bytes()))
    };
    tree::everyone().into_iter().filter(is_wanted).collect()
}

/// A number that grows while the process computes or writes.
pub(super) fn work_done(process: &Stat) -> u64 {
    let counts = fs::read_to_string(format!("/proc/{}/io", process.pid)).unwrap_or_default();
    let written = counts.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse().ok());
    process.ticks.wrapping_add(written.unwrap_or(0))
}

pub(super) fn waits_for_a_child(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/wchan")).is_ok_and(|place| place == b"do_wait")
}

/// Whether a shell is collecting what a child prints, as for `$(...)`.
pub(super) fn reads_a_pipe(pid: u32) -> bool {
    let is_read_end = |entry: fs::DirEntry| {
        let is_own = entry.file_name().to_str().and_then(|fd| fd.parse().ok()) > Some(2);
        is_own
            && entry.metadata().is_ok_and(|link| link.permissions().mode() & 0o600 == 0o400)
            && fs::read_link(entry.path()).is_ok_and(|it| it.to_string_lossy().starts_with("pipe:"))
    };
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().any(is_read_end)
}

/// Whether a signal has been sent to the process, and waits because it is blocked.
pub(super) fn has_pending(pid: u32, signal: Signal) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let mask = |line: &str| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok();
    let pending = String::from_utf8_lossy(&status).lines().find_map(mask);
    pending.is_some_and(|mask| mask & Stat::bit(signal as i32) != 0)
}

#[cfg(test)]
mod tests {
    use super::{Kind::*, *};

    #[test]
    fn a_process_is_known_by_what_it_runs() {
        for (name, program, line, expected) in [
            ("job.sh", "bash", "/bin/bash ./job.sh", Shell),
            ("pt_elastic", "python3.12", "python /env/bin/torchrun train.py", Wrapper),
            ("python", "python3.12", "python -u -m torch.distributed.run train.py", Wrapper),
            ("python", "python3.12", "python -u train.py conda", Program),
            ("pt_data_worker", "python3.12", "python train.py", Loader),
            ("mpirun", "orterun", "mpirun ./a.out", Mpi),
            ("cat", "cat", "cat uv", Program),
        ] {
            assert_eq!(kind(name, program, &line.replace(' ', "\0")), expected, "{line}");
        }
    }
}
