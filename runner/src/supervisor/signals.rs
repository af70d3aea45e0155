//! Signals as flags and a wake-up. Nothing is ignored, since children would inherit that.

use std::{
    io::{self, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sendoff_backend::{Allocation, tree};
use signal_hook::{consts::*, flag, low_level::pipe};

/// What a user may send a job, and this process can catch and pass on.
const USER_SIGNALS: [i32; 11] = [
    SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGCONT, SIGTSTP, SIGURG, SIGXCPU, SIGWINCH,
];

/// Lets this process live through signals that are meant for the task.
pub(crate) fn outlive_user_signals() -> io::Result<()> {
    let unread = Arc::new(AtomicBool::new(false));
    [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU]
        .into_iter()
        .try_for_each(|signal| flag::register(signal, unread.clone()).map(drop))
}

pub(super) struct Signals {
    /// The stop signal that has come, or 0.
    stop: Arc<AtomicUsize>,
    /// The signals that the scheduler does not give the task itself, and whether each has come.
    to_pass_on: Vec<(i32, Arc<AtomicBool>)>,
    wake: UnixStream,
    waker: UnixStream,
}

impl Signals {
    pub fn install() -> io::Result<Self> {
        let (wake, waker) = UnixStream::pair()?;
        wake.set_nonblocking(true)?;
        outlive_user_signals()?;
        pipe::register(SIGCHLD, waker.try_clone()?)?;
        let signals = Self { stop: Arc::default(), to_pass_on: Vec::new(), wake, waker };
        signals.stop_on(SIGTERM).map(|()| signals)
    }

    fn stop_on(&self, signal: i32) -> io::Result<()> {
        flag::register_usize(signal, self.stop.clone(), signal as usize)?;
        pipe::register(signal, self.waker.try_clone()?).map(drop)
    }

    /// Adds what is particular to the job's scheduler.
    pub fn suit(&mut self, allocation: &dyn Allocation) -> io::Result<()> {
        allocation.more_stop_signals().iter().try_for_each(|&signal| self.stop_on(signal))?;
        for signal in USER_SIGNALS.into_iter().filter(|_| allocation.signals_only_the_supervisor())
        {
            let has_come = Arc::new(AtomicBool::new(false));
            flag::register(signal, has_come.clone())?;
            self.to_pass_on.push((signal, has_come));
        }
        Ok(())
    }

    /// The stop signal that has come since the last call.
    pub fn take_stop(&self) -> Option<i32> {
        Some(self.stop.swap(0, SeqCst) as i32).filter(|&signal| signal != 0)
    }

    /// Gives the task's processes the signals that have come for them.
    pub fn pass_on(&self) {
        for (signal, has_come) in &self.to_pass_on {
            if has_come.swap(false, SeqCst) {
                tree::signal_all(*signal);
            }
        }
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
