//! A pool without its types: it takes [`Request`]s and gives [`Event`]s, and both serialise.
//!
//! One thread owns the port and the [`Board`], which decides everything and does no I/O. Another
//! talks to the scheduler, so that one that hangs delays no call.

mod board;
mod jobs;
mod matching;
mod port;
mod staffing;
mod supply;
mod worker;

use std::{
    collections::BTreeSet,
    fs,
    net::SocketAddr,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use board::Board;
use jobs::{Chore, Jobs, News};
use nix::sys::eventfd::{EfdFlags, EventFd};
use port::Port;
use sendoff_backend::{BackendKind, Settings, local};
use sendoff_runner::pool::{secret::Secret, wire::Blob};
use sendoff_store::{Folder, error::Doing, id, lock, process};
use serde::{Deserialize, Serialize};

use super::{
    Needs, PoolEvent, PoolStatus,
    needs::{Life, Share},
};
use crate::{Failure, Result};

pub(super) use matching::cover;

/// All that a hub is started with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub folder: PathBuf,
    pub backend: BackendKind,
    pub listen: SocketAddr,
    /// `None` for the name of the hub's machine.
    pub advertise: Option<String>,
    pub(super) offers: Vec<Offer>,
}

/// A profile, checked and with its defaults filled in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Offer {
    pub name: String,
    pub share: Share,
    pub labels: BTreeSet<String>,
    pub life: Life,
    /// Those of a worker's job.
    pub settings: Settings,
    pub max_workers: u32,
    pub max_idle: Duration,
    pub provision_timeout: Option<Duration>,
    pub max_tries: u32,
    /// How often a call runs again after it fails, is out of time, or has its worker stopped.
    pub retries: u32,
    pub max_timeouts: u32,
    pub max_interruptions: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// A map's task, before its first call.
    Define(u64, Blob),
    /// The map gets no more calls.
    Release(u64),
    /// Answered by one `Finished`. `bytes` is an input of `map`, or else a whole task.
    Submit {
        call: u64,
        map: Option<u64>,
        bytes: Blob,
        needs: Needs,
    },
    Cancel(Vec<u64>),
    /// Answered by one `Status`.
    Status,
    /// Answered by `Closed`.
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    /// A call's encoded result, or its failure and the error's message.
    Finished(u64, Result<Blob, Box<(Failure, String)>>),
    Status(Box<PoolStatus>),
    Happened(Box<PoolEvent>),
    /// The last event, which also answers every request that is still open.
    Closed(Result<(), String>),
}

enum Letter {
    Request(Request),
    News(News),
}

/// How other threads reach the hub's.
struct Mailbox {
    letters: Mutex<Vec<Letter>>,
    bell: EventFd,
}

impl Mailbox {
    fn post(&self, letter: Letter) {
        let mut letters = lock(&self.letters);
        letters.push(letter);
        let is_first = letters.len() == 1;
        drop(letters);
        if is_first {
            let _ = self.bell.write(1);
        }
    }

    fn collect(&self) -> Vec<Letter> {
        let _ = self.bell.read();
        std::mem::take(&mut lock(&self.letters))
    }
}

/// A running hub. Dropping it closes the pool, without waiting for that.
pub(crate) struct Hub(Arc<Mailbox>);

impl Hub {
    /// `tell` gets the events in order, on the hub's thread, which serves nobody while it blocks.
    pub fn start(plan: Plan, mut tell: impl FnMut(Vec<Event>) + Send + 'static) -> Result<Self> {
        let folder = Folder::new(&plan.folder)?;
        let home = Home(folder.root().join(format!("pools/{}", id::generate())));
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let what = Path::new("the pool");
        let mailbox =
            Arc::new(Mailbox { letters: Mutex::default(), bell: bell.doing("start", what)? });
        let mut port = Port::open(plan.listen, &Secret::create(&home.secret())?, &mailbox.bell)?;

        let host = plan.advertise.unwrap_or_else(|| process::host().to_owned());
        let jobs = Jobs {
            folder,
            backend: plan.backend,
            offers: plan.offers.clone(),
            hub: (host, port.address.port()),
            secret: home.secret(),
            calls_dir: home.0.join("calls"),
            mailbox: mailbox.clone(),
        };
        let (chores, to_do) = mpsc::channel();
        let named = |name: &str| thread::Builder::new().name(name.into());
        let jobs = named("sendoff-workers").spawn(move || jobs.run(to_do)).doing("start", what)?;

        let (hub, mut board) = (Self(mailbox.clone()), Board::new(plan.offers));
        let run = move || {
            // A pool inside a local job waits for other local jobs.
            let _lent = (plan.backend == BackendKind::Local).then(local::lend_slot);
            let serving = || serve(&mut board, &mut port, &mailbox, &chores, &mut tell);
            let served = catch_unwind(AssertUnwindSafe(serving));
            // The jobs are cancelled first, so that a worker that leaves is recorded as cancelled.
            drop(chores);
            let closed = served.and(jobs.join());
            port.close();
            drop(home);
            tell(vec![Event::Closed(
                closed.unwrap_or_else(|_| Err("the pool's hub panicked".into())),
            )]);
        };
        named("sendoff-hub").spawn(run).doing("start", what)?;
        Ok(hub)
    }

    /// Never blocks. A request after `Close` is dropped.
    pub fn send(&self, request: Request) {
        self.0.post(Letter::Request(request));
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.send(Request::Close);
    }
}

/// Returns when the pool is to close.
fn serve(
    board: &mut Board,
    port: &mut Port,
    mailbox: &Mailbox,
    chores: &mpsc::Sender<Chore>,
    tell: &mut impl FnMut(Vec<Event>),
) {
    let mut is_open = true;
    while is_open {
        let has_mail = port.listen(board);
        let (now, mut askers) = (Instant::now(), 0);
        for letter in if has_mail { mailbox.collect() } else { Vec::new() } {
            match letter {
                Letter::News(news) => board.hear_news(news, now),
                Letter::Request(Request::Define(map, task)) => board.define(map, task),
                Letter::Request(Request::Release(map)) => board.release(map),
                Letter::Request(Request::Submit { call, map, bytes, needs }) => {
                    board.submit(call, map, bytes, needs, now);
                }
                Letter::Request(Request::Cancel(calls)) => board.cancel(calls),
                Letter::Request(Request::Status) => askers += 1,
                Letter::Request(Request::Close) => is_open = false,
            }
        }
        if is_open {
            board.dispatch(now);
            board.staff(now);
        }
        port.send(board);
        board.chores.drain(..).for_each(|chore| drop(chores.send(chore)));
        for _ in 0..askers {
            board.events.push(Event::Status(board.status(port.address, port.rejected).into()));
        }
        if !board.events.is_empty() {
            tell(std::mem::take(&mut board.events));
        }
    }
}

/// The pool's own folder. The secret goes with the pool, and files that calls have made stay.
struct Home(PathBuf);

impl Home {
    fn secret(&self) -> PathBuf {
        self.0.join("secret")
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.secret()).and_then(|()| fs::remove_dir(&self.0));
    }
}
