//! Sleeping until a child ends, the queue changes or time is up.

use std::{
    io::Read,
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sendoff_store::{Result, error::Doing};
use signal_hook::{consts::SIGCHLD, flag, low_level::pipe};

use super::dispatch::WAKE;

pub struct Bell {
    rings: UnixStream,
    woken: Arc<AtomicBool>,
}

impl Bell {
    pub fn install() -> Result<Self> {
        let install = || -> std::io::Result<Self> {
            let (rings, ringer) = UnixStream::pair()?;
            rings.set_nonblocking(true)?;
            let woken = Arc::default();
            flag::register(WAKE as i32, Arc::clone(&woken))?;
            pipe::register(WAKE as i32, ringer.try_clone()?)?;
            pipe::register(SIGCHLD, ringer)?;
            Ok(Self { rings, woken })
        };
        install().doing("handle signals in", Path::new("a local job"))
    }

    /// May return early. Says whether the queue should be read.
    pub fn wait(&self, most: Duration) -> bool {
        let timeout = PollTimeout::try_from(most.saturating_add(Duration::from_millis(1)))
            .unwrap_or(PollTimeout::MAX);
        let _ = poll(&mut [PollFd::new(self.rings.as_fd(), PollFlags::POLLIN)], timeout);
        let _ = (&self.rings).read(&mut [0; 256]);
        self.woken.swap(false, Ordering::SeqCst)
    }
}
