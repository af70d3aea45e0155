//! Signals as flags and a wake-up. Nothing is ignored, since children would inherit that.

use std::{
    io::{self, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use signal_hook::{consts::*, flag, low_level::pipe};

/// What schedulers stop a job with.
pub(crate) const STOP_SIGNALS: [i32; 1] = [SIGTERM];

/// Lets this process live through signals that are meant for the task.
pub(crate) fn outlive_user_signals() -> io::Result<()> {
    let unread = Arc::new(AtomicBool::new(false));
    [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU]
        .into_iter()
        .try_for_each(|signal| flag::register(signal, unread.clone()).map(drop))
}

pub(super) struct Signals {
    stop: Arc<AtomicBool>,
    wake: UnixStream,
}

impl Signals {
    pub fn install() -> io::Result<Self> {
        let (stop, (wake, waker)) = (Arc::new(AtomicBool::new(false)), UnixStream::pair()?);
        wake.set_nonblocking(true)?;
        outlive_user_signals()?;
        pipe::register(SIGCHLD, waker.try_clone()?)?;
        for signal in STOP_SIGNALS {
            flag::register(signal, stop.clone())?;
            pipe::register(signal, waker.try_clone()?)?;
        }
        Ok(Self { stop, wake })
    }

    /// Whether a stop signal has come since the last call.
    pub fn take_stop(&self) -> bool {
        self.stop.swap(false, SeqCst)
    }

    /// Sleeps until a signal comes, a child ends, a socket has something, or for `timeout`.
    pub fn sleep(&self, sockets: Vec<BorrowedFd>, timeout: Duration) {
        let sockets = sockets.into_iter().chain([self.wake.as_fd()]);
        let mut polled: Vec<PollFd> =
            sockets.map(|socket| PollFd::new(socket, PollFlags::POLLIN)).collect();
        let _ = poll(&mut polled, PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX));
        while (&self.wake).read(&mut [0; 64]).is_ok_and(|read| read > 0) {}
    }
}
