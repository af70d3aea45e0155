//! Exit codes, and the errors that lead to them.

use std::{fmt::Display, process::ExitCode};

use sendoff::{ErrorKind, Failure, State};

pub const HELP: &str = "Exit codes: 0 success, 1 a job failed or was cancelled, 2 wrong usage or no such job, \
                        3 --timeout passed, 4 the scheduler is unreachable, 5 the request was refused, \
                        6 a file could not be read or written.";

/// How the program ends. Scripts rely on these numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Exit(u8);

impl Exit {
    /// Exits without waiting for other threads.
    pub fn end_the_program(self) -> ! {
        std::process::exit(self.0.into())
    }
    pub const SUCCESS: Self = Self(0);
    pub const FAILED: Self = Self(1);
    pub const USAGE: Self = Self(2);
    pub const TIMEOUT: Self = Self(3);
    pub const UNREACHABLE: Self = Self(4);
    pub const REFUSED: Self = Self(5);
    pub const FILE: Self = Self(6);

    /// The code that a shell reports for a death by this signal.
    pub fn signalled(signal: i32) -> Self {
        Self::of_code(signal.saturating_add(128))
    }

    /// A program's own code.
    pub fn own(code: i32) -> Self {
        if code == 0 { Self::SUCCESS } else { Self::of_code(code) }
    }

    fn of_code(code: i32) -> Self {
        u8::try_from(code).ok().filter(|code| *code != 0).map_or(Self::FAILED, Self)
    }

    /// The code after a wait that left a job in this state.
    pub fn of_state(state: State) -> Self {
        match state {
            State::Completed | State::Pruned => Self::SUCCESS,
            _ if state.is_finished() => Self::FAILED,
            _ => Self::TIMEOUT,
        }
    }

    /// The command's own code, if it had one.
    pub fn of_failure(failure: &Failure) -> Self {
        match failure {
            Failure::Exit { code, .. } => Self::of_code(*code),
            Failure::Signal { signal, .. } => Self::signalled(*signal),
            _ => Self::FAILED,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        exit.0.into()
    }
}

pub type Result<T = Exit, E = CliError> = std::result::Result<T, E>;

/// Why a verb stopped short.
#[derive(Debug, PartialEq, Eq)]
pub enum CliError {
    Message(Exit, String),
    /// The reader has all that it wants, as `head` has after ten lines.
    ClosedPipe,
    /// The message has been printed already.
    Silent(Exit),
}

impl CliError {
    pub fn new(exit: Exit, message: impl Display) -> Self {
        Self::Message(exit, message.to_string())
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(Exit::USAGE, message)
    }
}

impl Display for CliError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Message(_, message) => f.write_str(message),
            Self::ClosedPipe | Self::Silent(_) => f.write_str("the command has stopped"),
        }
    }
}

impl std::error::Error for CliError {}

impl From<sendoff::Error> for CliError {
    fn from(error: sendoff::Error) -> Self {
        let exit = match error.kind() {
            ErrorKind::Invalid | ErrorKind::NotFound => Exit::USAGE,
            ErrorKind::Unreachable => Exit::UNREACHABLE,
            ErrorKind::Refused => Exit::REFUSED,
            ErrorKind::Io | ErrorKind::Data => Exit::FILE,
            _ => Exit::FAILED,
        };
        Self::new(exit, error)
    }
}
