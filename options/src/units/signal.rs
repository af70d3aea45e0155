//! Signals by name.
#![warn(missing_docs)]

use std::{fmt, str::FromStr};

use nix::sys::signal::Signal as Raw;
use sendoff_store::{Error, Result, err};

/// A Unix signal. It parses from `USR1`, `SIGUSR1` or `10`, and prints as `USR1`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Signal(Raw);

macro_rules! signals {
    ($($name:ident = $raw:ident,)*) => {
        $(#[doc = concat!("`", stringify!($raw), "`.")] pub const $name: Self = Self(Raw::$raw);)*
    };
}

impl Signal {
    signals! {
        HUP = SIGHUP,
        INT = SIGINT,
        QUIT = SIGQUIT,
        ABRT = SIGABRT,
        KILL = SIGKILL,
        USR1 = SIGUSR1,
        USR2 = SIGUSR2,
        ALRM = SIGALRM,
        TERM = SIGTERM,
        CONT = SIGCONT,
        STOP = SIGSTOP,
        TSTP = SIGTSTP,
        URG = SIGURG,
        XCPU = SIGXCPU,
        WINCH = SIGWINCH,
    }

    /// The signal's number on this machine.
    pub const fn number(self) -> i32 {
        self.0 as i32
    }
}

fn unknown(text: impl fmt::Debug) -> Error {
    err!("{text:?} is not a signal; give a name such as TERM or USR1, or 1 to 31")
}

impl TryFrom<i32> for Signal {
    type Error = Error;

    fn try_from(number: i32) -> Result<Self> {
        Raw::try_from(number).map(Self).map_err(|_| unknown(number))
    }
}

impl FromStr for Signal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_uppercase();
        if let Ok(number) = name.parse::<i32>() {
            return number.try_into();
        }
        let name = name.strip_prefix("SIG").unwrap_or(&name);
        format!("SIG{name}").parse().map(Self).map_err(|_| unknown(text))
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.as_str().trim_start_matches("SIG"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_numbers_are_read() {
        for text in ["TERM", "SIGTERM", "sigterm", "15"] {
            assert_eq!(text.parse::<Signal>().unwrap(), Signal::TERM);
        }
        for text in ["", "0", "-9", "99", "SIG", "NOPE"] {
            assert!(text.parse::<Signal>().is_err(), "{text}");
        }
    }
}
