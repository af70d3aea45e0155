//! The places between writes at which a test has a process killed. Without the cargo feature
//! `failpoints`, which only tests turn on, nothing of this is compiled in.

use std::{
    fs::File,
    io::{self, Write},
};

/// `N:FILE`. All processes count their steps in FILE, and the one that comes to step N is killed.
#[cfg(feature = "failpoints")]
pub const KILL_AT: &str = "SENDOFF_KILL_AT";

/// Comes before each change to the folder.
#[inline]
pub(crate) fn step() {
    #[cfg(feature = "failpoints")]
    if let Some((fatal, counter)) = std::env::var(KILL_AT).unwrap_or_default().split_once(':')
        && let Ok(mut counter) = File::options().append(true).open(counter)
        && let Ok(count) =
            counter.write_all(b".").and_then(|()| io::Seek::stream_position(&mut counter))
        && fatal.parse() == Ok(count)
    {
        let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
    }
}

/// A write, with a step before it and one that tears it.
pub(crate) fn write_all(mut file: &File, bytes: &[u8]) -> io::Result<()> {
    #[cfg(feature = "failpoints")]
    if std::env::var_os(KILL_AT).is_some() && !bytes.is_empty() {
        let (first, second) = bytes.split_at(bytes.len() / 2);
        return [first, second].into_iter().try_for_each(|half| {
            step();
            file.write_all(half)
        });
    }
    file.write_all(bytes)
}
