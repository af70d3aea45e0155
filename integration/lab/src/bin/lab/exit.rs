//! Messages and exit codes.

use std::{
    fmt,
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    process::{ExitCode, ExitStatus},
};

use anyhow::Result;
use sendoff_lab::signals::{self, Interrupted};

/// A failure that has been explained already, and whose exit code becomes this program's.
#[derive(Debug)]
pub struct Failed(pub u8);

impl Failed {
    pub fn check(status: ExitStatus) -> Result<(), Self> {
        match status.code().or(status.signal().map(|signal| 128 + signal)) {
            Some(0) => Ok(()),
            code => Err(Self(code.unwrap_or(1) as u8)),
        }
    }
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit code {}", self.0)
    }
}

impl std::error::Error for Failed {}

/// Prints a line to standard error. Unlike `eprintln!`, it goes on when the reader has gone.
pub fn say(line: impl fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Reports how a command ended. `error_code` is for an error that has no code of its own.
pub fn code(command: &str, error_code: u8, result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A Ctrl-C also ends the child of the moment, whose failure is then no news.
    if let Err(Interrupted { signal }) = signals::check() {
        return (128 + signal).into();
    }
    if let Some(Failed(code)) = error.downcast_ref() {
        return (*code).into();
    }
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        let _ = usage.print();
        return (usage.exit_code() as u8).into();
    }
    say(format_args!("{command}: {error:#}"));
    error_code.into()
}
