//! How every task's process begins: it connects to its parent, and learns what it is part of.

use std::{
    fs::File,
    io::{self, BufReader, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    sync::{Arc, Mutex},
};

use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use sendoff_job::StoredJob;
use sendoff_store::{Folder, IoContext, Result, Stream, err, files, frames, lock};
use serde::{Serialize, de::DeserializeOwned};
use signal_hook::consts::SIGTERM;

use super::{own_thread, panics};
use crate::{
    FromTask, Shared,
    wire::{MAX_FRAME_BYTES, TaskSetup},
};

/// Sends messages to the parent, each at once, so that a crash loses none.
#[derive(Clone)]
pub struct Reporter(Arc<Mutex<UnixStream>>);

impl Reporter {
    /// A parent that is gone is noticed otherwise, so a failed write needs no handling.
    pub fn send<P: Serialize>(&self, message: &FromTask<P>) {
        let _ = frames::write(&*lock(&self.0), MAX_FRAME_BYTES, message);
    }
}

/// Waits for the parent's next message.
pub fn receive<T: DeserializeOwned>(from: &mut BufReader<UnixStream>) -> io::Result<T> {
    frames::read(from, MAX_FRAME_BYTES)
}

pub fn start() -> Result<(Arc<Shared>, BufReader<UnixStream>, Reporter)> {
    let connect = || -> io::Result<(_, _, TaskSetup)> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        dup2_stdin(File::options().read(true).open("/dev/null")?)?;
        let mut from = BufReader::with_capacity(64 << 10, socket.try_clone()?);
        let setup = serde_json::from_str(&receive::<String>(&mut from)?)?;
        Ok((from, Reporter(Arc::new(socket.into())), setup))
    };
    let (from, reporter, setup) = connect().map_err(|cause| {
        err!(
            "the task cannot hear its supervisor ({cause}); a launcher must pass on standard input"
        )
    })?;
    let job = Arc::new(StoredJob::open(&Folder::new(&setup.folder)?, setup.job)?);
    sendoff_store::files::never_make(job.dir());
    let log = job.unit(setup.unit).log(Stream::Stdout, setup.rank.rank);
    print_to(&files::append(&log)?, None).doing("print to", &log)?;
    let (for_shared, for_panics) = (reporter.clone(), reporter.clone());
    let shared = Shared::new(job, setup, move |message| for_shared.send(message));
    own_thread::note_first_thread();
    panics::watch(move |panic| for_panics.send::<()>(&FromTask::Panicked(panic.clone())));
    for flag in [&shared.stopping, &shared.attention] {
        let registered = signal_hook::flag::register(SIGTERM, flag.clone());
        registered.doing("set up", Path::new("the task's process"))?;
    }
    Ok((shared, from, reporter))
}

/// Standard output starts as /dev/null, which keeps libtest's banner out of the log.
pub(super) fn print_to(stdout: &File, stderr: Option<&File>) -> io::Result<()> {
    io::stdout().flush()?;
    dup2_stdout(stdout)?;
    Ok(stderr.map_or(Ok(()), dup2_stderr)?)
}
