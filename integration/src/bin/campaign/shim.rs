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
    ledger::{Ledger, Line},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Misdeed {
    Hang,
    Fail,
    /// It carries out the request, and reports a failure.
    Disown,
}

/// Longer than sendoff waits for any command.
const HANG: Duration = Duration::from_secs(50);
const PROGRAMS: [&str; 4] = ["sbatch", "scontrol", "squeue", "scancel"];

impl Misdeed {
    const ALL: [Self; 3] = [Self::Hang, Self::Fail, Self::Disown];

    /// Has the next call of one of the commands misbehave.
    pub fn arm(self, ledger: &Ledger, random: &mut fastrand::Rng) -> Result<()> {
        // A query has nothing to disown, and a token for the rare scancel might never be taken.
        let programs = if self == Self::Disown { &PROGRAMS[..2] } else { &PROGRAMS[..3] };
        let program = programs[random.usize(..programs.len())];
        Ok(fs::write(tokens(ledger, program).join(format!("{self:?}.{}", random.u64(..))), "")?)
    }

    fn take(ledger: &Ledger, program: &str) -> Option<Self> {
        fs::read_dir(tokens(ledger, program)).ok()?.flatten().find_map(|token| {
            let name = token.file_name().into_string().ok()?;
            fs::remove_file(token.path()).ok()?;
            Self::ALL.into_iter().find(|misdeed| name.starts_with(&format!("{misdeed:?}.")))
        })
    }
}

fn tokens(ledger: &Ledger, program: &str) -> PathBuf {
    ledger.dir.join("tokens").join(program)
}

/// Writes the commands, and gives the PATH that has them first.
pub fn install(ledger: &Ledger) -> Result<String> {
    let (dir, path, this) = (ledger.dir.join("shims"), env::var("PATH")?, env::current_exe()?);
    fs::create_dir_all(&dir)?;
    for program in PROGRAMS {
        fs::create_dir_all(tokens(ledger, program))?;
        let real = env::split_paths(&path).map(|dir| dir.join(program)).find(|real| real.exists());
        let real = real.with_context(|| format!("{program} is not on the PATH"))?;
        let words =
            [this.as_path(), "shim".as_ref(), &ledger.dir, &real].map(Path::to_string_lossy);
        let line = shlex::try_join(words.iter().map(AsRef::as_ref))?;
        fs::write(dir.join(program), format!("#!/bin/sh\nexec {line} \"$@\"\n"))?;
        fs::set_permissions(dir.join(program), fs::Permissions::from_mode(0o755))?;
    }
    Ok(format!("{}:{path}", dir.display()))
}

pub fn run(ledger: &Ledger, real: &Path, words: &[&str]) -> Result<ExitCode> {
    let program = real.file_name().unwrap_or_default().to_string_lossy();
    let mut command = Command::new(real);
    command.args(words);
    let Some(misdeed) = Misdeed::take(ledger, &program) else { return Err(command.exec().into()) };
    ledger.write(Line::Fault(Fault::Command(misdeed)));
    match misdeed {
        Misdeed::Hang => sleep(HANG),
        Misdeed::Fail => {}
        Misdeed::Disown => drop(command.output()?),
    }
    let words = match misdeed {
        Misdeed::Fail => "Unable to contact slurm controller (connect failure)",
        _ => "Socket timed out on send/recv operation",
    };
    eprintln!("{program}: error: {words}");
    Ok(ExitCode::FAILURE)
}
