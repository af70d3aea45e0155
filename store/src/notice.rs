//! Things that a user should hear of though nothing has failed.

use std::{io::Write, sync::Mutex};

pub use log::Level;

/// Logs a line. In a program without a logger it goes to standard error, unless SENDOFF_QUIET is set.
pub fn say(level: Level, message: String) {
    static LAST: Mutex<String> = Mutex::new(String::new());
    if log::max_level() != log::LevelFilter::Off {
        log::log!(target: "sendoff", level, "{message}");
    } else if let Ok(mut last) = LAST.lock()
        && *last != message
        && std::env::var_os("SENDOFF_QUIET").is_none_or(|quiet| quiet.is_empty())
    {
        let _ = writeln!(std::io::stderr(), "sendoff: {}", printable(&message));
        *last = message;
    }
}

/// Warns that a result may not be the one that was meant. A logger that shows only errors, as
/// env_logger does by default, gets it as an error.
pub fn alert(message: String) {
    let is_heard = log::log_enabled!(target: "sendoff", Level::Warn);
    say(if is_heard { Level::Warn } else { Level::Error }, message);
}

/// Text whose control characters, other than newlines and tabs, cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        match character.is_control() && !matches!(character, '\n' | '\t') {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

#[macro_export]
macro_rules! info {
    ($($message:tt)+) => { $crate::notice::say($crate::notice::Level::Info, format!($($message)+)) };
}

#[macro_export]
macro_rules! warn {
    ($($message:tt)+) => { $crate::notice::say($crate::notice::Level::Warn, format!($($message)+)) };
}

/// A line for the log of a job or of one of its helper processes, with the time.
pub fn log_line(message: impl std::fmt::Display) -> String {
    format!("sendoff: {:.3} {message}\n", jiff::Timestamp::now())
}

/// Writes such a line to standard error. Unlike `eprintln!`, it does not panic on a full disk.
pub fn log(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(log_line(message).as_bytes());
}

pub fn log_error(error: &crate::Error) {
    log(error);
}
