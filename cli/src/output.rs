//! Answers go to standard output and everything else to standard error. Neither can cause a panic.

use std::{
    fmt::Display,
    io::{self, Write},
    os::fd::AsFd,
    sync::{LazyLock, Mutex},
};

use indicatif::MultiProgress;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;

use crate::{CliError, Exit, Result};

/// The bars on standard error, which make way for whatever is printed.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

fn cannot_write(cause: io::Error) -> CliError {
    match cause.kind() {
        io::ErrorKind::BrokenPipe => CliError::ClosedPipe,
        _ => CliError::new(Exit::FILE, format!("cannot write the output: {cause}")),
    }
}

/// Prints bytes as they are.
pub fn bytes(bytes: &[u8]) -> Result<()> {
    write(io::stdout(), bytes)
}

pub fn write(mut stream: impl Write, bytes: &[u8]) -> Result<()> {
    BARS.suspend(|| stream.write_all(bytes).and_then(|()| stream.flush())).map_err(cannot_write)
}

/// Ends a verb that follows something once its reader has gone, even if there is nothing to print.
pub fn check_reader() -> Result<()> {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
    let _ = poll(&mut watched, PollTimeout::ZERO);
    match watched[0].revents().is_some_and(|heard| heard.contains(PollFlags::POLLERR)) {
        true => Err(CliError::ClosedPipe),
        false => Ok(()),
    }
}

/// Prints a line. What a user or a job supplied must have been through [`one_line`] or [`printable`].
pub fn line(text: impl Display) -> Result<()> {
    bytes(format!("{text}\n").as_bytes())
}

/// Prints a value as one line of JSON.
pub fn json(value: &impl Serialize) -> Result<()> {
    line(to_json(value)?)
}

pub fn to_json(value: &impl Serialize) -> Result<String> {
    let text = serde_json::to_string(value)
        .map_err(|cause| CliError::new(Exit::FILE, format!("cannot show that as JSON: {cause}")))?;
    // JSON lets DEL and the C1 controls stand for themselves, and terminals obey them.
    Ok(escaped(&text, |character| format!("\\u{:04x}", u32::from(character))))
}

fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    let reorders =
        |character| matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() || reorders(character) {
            true => shown += &escape(character),
            false => shown.push(character),
        }
    }
    shown
}

/// Text that stays on its line and cannot drive a terminal.
pub fn one_line(text: &str) -> String {
    escaped(text, |character| character.escape_default().collect())
}

/// A message of several lines as one.
pub fn joined_lines(text: &str) -> String {
    one_line(&Vec::from_iter(text.lines()).join(" "))
}

/// Like [`one_line`], but newlines and tabs stay.
pub fn printable(text: &str) -> String {
    escaped(text, |character| match character {
        '\n' | '\t' => character.into(),
        _ => character.escape_default().collect(),
    })
}

/// Prints an error's message on standard error, and returns its exit code.
pub fn report(error: impl Into<CliError>) -> Exit {
    match error.into() {
        CliError::Message(exit, message) => {
            complain(&message);
            exit
        }
        CliError::ClosedPipe => Exit::SUCCESS,
        CliError::Silent(exit) => exit,
    }
}

/// Says what went wrong, even under SENDOFF_QUIET.
pub fn complain(message: &str) {
    let _ = write(io::stderr(), format!("sendoff: {}\n", printable(message)).as_bytes());
}

/// Has the SDK's notices and ours, `log::info!` and `log::warn!`, printed above the bars.
pub fn take_notices() {
    static NOTICES: Notices = Notices(Mutex::new(String::new()));
    if log::set_logger(&NOTICES).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

/// Holds the last notice, which is not repeated.
struct Notices(Mutex<String>);

impl log::Log for Notices {
    fn enabled(&self, about: &log::Metadata) -> bool {
        about.target().starts_with("sendoff")
            && std::env::var_os("SENDOFF_QUIET").is_none_or(|quiet| quiet.is_empty())
    }

    fn log(&self, record: &log::Record) {
        let message = record.args().to_string();
        if self.enabled(record.metadata())
            && let Ok(mut last) = self.0.lock()
            && *last != message
        {
            complain(&message);
            *last = message;
        }
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_character_survives() {
        let name = "é\x1b[2J\u{9b}\x7f\n\u{202e}";
        assert_eq!(one_line(name), r"é\u{1b}[2J\u{9b}\u{7f}\n\u{202e}");
        let json = to_json(&name).unwrap();
        assert_eq!(json, r#""é\u001b[2J\u009b\u007f\n\u202e""#);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), name);
    }
}
