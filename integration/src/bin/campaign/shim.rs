//! Slurm's commands as sendoff finds them, in the submitter and in jobs: the real ones, except that a
//! call which takes a token misbehaves.

use std::{
    env, fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{
    faults::Fault,
    trace::{Line, Trace},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CommandFault {
    Hang,
    Fail,
    /// It carries out the request, and reports a failure.
    WorkAndFail,
}

/// Longer than sendoff waits for any command.
const HANG: Duration = Duration::from_secs(50);
const PROGRAMS: [&str; 4] = ["sbatch", "scontrol", "squeue", "scancel"];

impl CommandFault {
    const ALL: [Self; 3] = [Self::Hang, Self::Fail, Self::WorkAndFail];

    /// Has the next call of one of the commands misbehave.
    pub fn schedule(self, trace: &Trace, random: &mut fastrand::Rng) -> Result<()> {
        // A query has no effect to hide, and a token for the rare scancel might never be taken.
        let programs = if self == Self::WorkAndFail { &PROGRAMS[..2] } else { &PROGRAMS[..3] };
        let program = programs[random.usize(..programs.len())];
        Ok(fs::write(tokens(trace, program).join(format!("{self:?}.{}", random.u64(..))), "")?)
    }

    fn take(trace: &Trace, program: &str) -> Option<Self> {
        fs::read_dir(tokens(trace, program)).ok()?.flatten().find_map(|token| {
            let name = token.file_name().into_string().ok()?;
            fs::remove_file(token.path()).ok()?;
            Self::ALL.into_iter().find(|fault| name.starts_with(&format!("{fault:?}.")))
        })
    }
}

fn tokens(trace: &Trace, program: &str) -> PathBuf {
    trace.dir.join("tokens").join(program)
}

/// Writes the commands, and gives the PATH that has them first.
pub fn install(trace: &Trace) -> Result<String> {
    let (dir, path, this) = (trace.dir.join("shims"), env::var("PATH")?, env::current_exe()?);
    fs::create_dir_all(&dir)?;
    for program in PROGRAMS {
        fs::create_dir_all(tokens(trace, program))?;
        let real = env::split_paths(&path).map(|dir| dir.join(program)).find(|real| real.exists());
        let real = real.with_context(|| format!("{program} is not on the PATH"))?;
        let words = [this.as_path(), "shim".as_ref(), &trace.dir, &real].map(Path::to_string_lossy);
        let line = shlex::try_join(words.iter().map(AsRef::as_ref))?;
        fs::write(dir.join(program), format!("#!/bin/sh\nexec {line} \"$@\"\n"))?;
        fs::set_permissions(dir.join(program), fs::Permissions::from_mode(0o755))?;
    }
    Ok(format!("{}:{path}", dir.display()))
}

pub fn run(trace: &Trace, real: &Path, words: &[&str]) -> Result<ExitCode> {
    let program = real.file_name().unwrap_or_default().to_string_lossy();
    let mut command = Command::new(real);
    command.args(words);
    let Some(fault) = CommandFault::take(trace, &program) else {
        return Err(command.exec().into());
    };
    trace.write(Line::Fault(Fault::Command(fault)));
    match fault {
        CommandFault::Hang => sleep(HANG),
        CommandFault::Fail => {}
        CommandFault::WorkAndFail => drop(command.output()?),
    }
    let words = match fault {
        CommandFault::Fail => "Unable to contact slurm controller (connect failure)",
        _ => "Socket timed out on send/recv operation",
    };
    eprintln!("{program}: error: {words}");
    Ok(ExitCode::FAILURE)
}
