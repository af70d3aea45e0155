//! Sleeping until a signal comes, a child ends, a socket is ready or time is up.

use std::{
    io::{Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sendoff_store::{IoContext, Result};
use signal_hook::{consts::SIGCHLD, flag, low_level::pipe};

/// Signals are caught and never ignored, since children would inherit that.
pub struct Wakeup {
    receiver: UnixStream,
    sender: UnixStream,
}

impl Wakeup {
    pub fn install() -> Result<Self> {
        let pair = UnixStream::pair().and_then(|pair| pair.0.set_nonblocking(true).map(|()| pair));
        let pair = pair.and_then(|pair| pair.1.set_nonblocking(true).map(|()| pair));
        let (receiver, sender) = pair.doing("handle signals in", Path::new("this process"))?;
        let wakeup = Self { receiver, sender };
        wakeup.on(SIGCHLD).map(|_| wakeup)
    }

    /// Has `signal` end a sleep, and gives the flag that it sets.
    pub fn on(&self, signal: i32) -> Result<Arc<AtomicBool>> {
        let has_come = Arc::default();
        flag::register(signal, Arc::clone(&has_come))
            .and_then(|_| pipe::register(signal, self.sender.try_clone()?))
            .doing("handle signals in", Path::new("this process"))?;
        Ok(has_come)
    }

    /// Ends a sleep from another thread.
    pub fn wake(&self) {
        let _ = (&self.sender).write(&[0]);
    }

    /// It may return early.
    pub fn sleep<'a>(&'a self, mut sockets: Vec<PollFd<'a>>, timeout: Duration) {
        sockets.push(PollFd::new(self.receiver.as_fd(), PollFlags::POLLIN));
        let millis = PollTimeout::try_from(timeout.as_micros().div_ceil(1000));
        let _ = poll(&mut sockets, millis.unwrap_or(PollTimeout::MAX));
        while (&self.receiver).read(&mut [0; 64]).is_ok_and(|read| read > 0) {}
    }
}
