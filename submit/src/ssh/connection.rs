//! One ssh process per login, shared by all requests, and replaced when it drops.

use std::{
    collections::{HashMap, VecDeque},
    io::{self, BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
    process::{Child, ChildStdin},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc,
    },
    thread::{self, sleep},
    time::{Duration, Instant},
};

use sendoff_store::{error, id, lock, notice::printable};
use serde::de::DeserializeOwned;

use super::{
    bootstrap::{self, Setback},
    poller::Poller,
    wire::{self, Reply, Request},
};
use crate::{Error, ErrorKind, Result};

/// A connection on which nothing has moved for so long is dead. The agent is heard every 10 s.
const SILENCE: Duration = Duration::from_secs(60);
/// For how long a connection that has worked is tried again before requests fail.
const PATIENCE: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How many lines of ssh's standard error an error quotes.
const QUOTED_LINES: usize = 10;
/// A longer one counts as several.
const LONGEST_LINE: u64 = 16 << 10;

pub(super) struct Connection {
    pub login: String,
    pub poller: Poller,
    session: Mutex<Option<Arc<Session>>>,
    /// Held while connecting. It has the last failure, so that those who waited share it.
    connecting: Mutex<Option<(Instant, Error)>>,
}

impl Connection {
    pub fn to(login: &str) -> Arc<Self> {
        static ALL: LazyLock<Mutex<HashMap<String, Arc<Connection>>>> =
            LazyLock::new(Default::default);
        let (poller, session, connecting) = Default::default();
        let new = || Arc::new(Self { login: login.to_owned(), poller, session, connecting });
        lock(&ALL).entry(login.to_owned()).or_insert_with(new).clone()
    }

    fn open_session(&self) -> Option<Arc<Session>> {
        lock(&self.session).clone().filter(|session| lock(&session.awaited).is_some())
    }

    pub fn is_open(&self) -> bool {
        self.open_session().is_some()
    }

    /// `folder` is where the agent is kept, if one has to be started.
    fn session(&self, folder: &Path) -> Result<Arc<Session>> {
        let began = Instant::now();
        let mut failure = lock(&self.connecting);
        if let Some(session) = self.open_session() {
            return Ok(session);
        }
        if let Some((_, error)) = failure.as_ref().filter(|(when, _)| *when > began) {
            return Err(error.clone());
        }
        let has_worked = lock(&self.session).is_some();
        if has_worked {
            sendoff_store::warn!("the connection to {} has dropped; connecting again", self.login);
        }
        loop {
            match Session::open(&self.login, folder) {
                Ok(session) => return Ok(lock(&self.session).insert(session).clone()),
                Err((_, true)) if has_worked && began.elapsed() < PATIENCE => {
                    sleep((began.elapsed() / 2).clamp(Duration::from_millis(250), LONGEST_PAUSE));
                }
                Err((error, _)) => return Err(failure.insert((Instant::now(), error)).1.clone()),
            }
        }
    }

    /// Sends a request that can safely be repeated, and does so if the connection drops.
    pub fn ask<T: DeserializeOwned>(&self, folder: &Path, request: &Request) -> Result<T> {
        let (body, mut drops, mut dropped) = (wire::encode(request)?, 0, Instant::now());
        loop {
            let session = self.session(folder)?;
            if let Ok(reply) = session.send(&body).recv() {
                return wire::decode(&wire::decode::<Reply>(&reply)??);
            }
            // A request that kills the agent each time must not be sent for ever.
            drops = if dropped.elapsed() < SILENCE { drops + 1 } else { 1 };
            dropped = Instant::now();
            if drops == 8 {
                let message =
                    format!("the connection to {} keeps dropping\n{}", self.login, session.said());
                return Err(error::new(ErrorKind::Unreachable, message.trim_end()));
            }
        }
    }

    /// Sends a request that must take effect once, however often the connection drops.
    pub fn order<T: DeserializeOwned>(&self, folder: &Path, request: Request) -> Result<T> {
        let (token, folder): (_, PathBuf) =
            (format!("{}{}", id::generate(), id::generate()), folder.into());
        let once =
            Request::Once { folder: folder.clone(), token: token.clone(), request: request.into() };
        let answer = self.ask(&folder, &once);
        if let Some(session) = self.open_session() {
            session.send(&wire::encode(&Request::Forget { folder, token })?);
        }
        answer
    }
}

/// A stream that notes when anything last went through it.
struct Watched<S>(S, Arc<Mutex<Instant>>);

impl<S: Read> Read for Watched<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|_| *lock(&self.1) = Instant::now())
    }
}

impl<S: Write> Write for Watched<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A short write fits into the pipe even when nothing drains it, so it proves nothing.
        let written = self.0.write(&bytes[..bytes.len().min(64 << 10)])?;
        if written >= 8 << 10 {
            *lock(&self.1) = Instant::now();
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

type Awaited = Arc<Mutex<Option<HashMap<u64, mpsc::Sender<Vec<u8>>>>>>;

/// One run of ssh, with its agent.
struct Session {
    to: Mutex<Watched<ChildStdin>>,
    /// `None` once it has closed, which wakes all who wait.
    awaited: Awaited,
    next_number: AtomicU64,
    said: Arc<Mutex<VecDeque<String>>>,
}

fn spawn(login: &str, work: impl FnOnce() + Send + 'static) -> Result<(), (Error, bool)> {
    let spawned = thread::Builder::new().name("sendoff-ssh".into()).spawn(work);
    spawned
        .map(drop)
        .map_err(|cause| (error::io("start a thread for", Path::new(login), cause), true))
}

impl Session {
    /// An error comes with whether trying again could help.
    fn open(login: &str, folder: &Path) -> Result<Arc<Self>, (Error, bool)> {
        let mut ssh = bootstrap::spawn_ssh(login).map_err(|error| (error, false))?;
        let (Some(to), Some(from), Some(errors)) =
            (ssh.stdin.take(), ssh.stdout.take(), ssh.stderr.take())
        else {
            return Err(bootstrap::explain(login, ""));
        };
        let moved = Arc::new(Mutex::new(Instant::now()));
        let (is_reading, has_stopped_reading) = mpsc::channel();
        let last_moved = moved.clone();
        spawn(login, move || end_when_dead(ssh, &has_stopped_reading, &last_moved))?;

        let session = Arc::new(Self {
            to: Mutex::new(Watched(to, moved.clone())),
            awaited: Arc::new(Mutex::new(Some(HashMap::new()))),
            next_number: AtomicU64::new(wire::HEARTBEAT + 1),
            said: Default::default(),
        });
        let (said, (is_listening, has_said_all)) = (session.said.clone(), mpsc::channel::<()>());
        spawn(login, move || {
            listen(errors, &said);
            drop(is_listening);
        })?;

        let mut from = BufReader::new(Watched(from, moved));
        let started = bootstrap::start_agent(login, folder, &mut *lock(&session.to), &mut from);
        match started {
            Ok(()) => {}
            Err(Setback::Final(error)) => return Err((error, false)),
            Err(Setback::Closed) => {
                // A ControlPersist master keeps the stream open, so its end is not waited for long.
                let _ = has_said_all.recv_timeout(Duration::from_secs(2));
                return Err(bootstrap::explain(login, &session.said()));
            }
        }
        let awaited = session.awaited.clone();
        spawn(login, move || {
            while let Ok((number, reply)) = wire::read_frame(&mut from) {
                let waiter = lock(&awaited).as_mut().and_then(|awaited| awaited.remove(&number));
                let _ = waiter.map(|waiter| waiter.send(reply));
            }
            *lock(&awaited) = None;
            drop(is_reading);
        })?;
        Ok(session)
    }

    /// The receiver fails if the session closes before the reply.
    fn send(&self, body: &[u8]) -> mpsc::Receiver<Vec<u8>> {
        let (number, (reply, replied)) = (self.next_number.fetch_add(1, SeqCst), mpsc::channel());
        let is_open =
            lock(&self.awaited).as_mut().map(|awaited| awaited.insert(number, reply)).is_some();
        if is_open && wire::write_frame(&mut *lock(&self.to), number, body).is_err() {
            *lock(&self.awaited) = None;
        }
        replied
    }

    fn said(&self) -> String {
        printable(&lock(&self.said).make_contiguous().join("\n"))
    }
}

/// Kills ssh once it has gone silent or is no longer read, and reaps it.
fn end_when_dead(mut ssh: Child, has_stopped_reading: &mpsc::Receiver<()>, moved: &Mutex<Instant>) {
    while has_stopped_reading.recv_timeout(SILENCE / 12) == Err(mpsc::RecvTimeoutError::Timeout) {
        if lock(moved).elapsed() > SILENCE {
            break;
        }
    }
    let _ = ssh.kill();
    let _ = ssh.wait();
}

/// Passes on the agent's notices, and keeps the end of all else for an error message.
fn listen(errors: impl Read, said: &Mutex<VecDeque<String>>) {
    let mut errors = BufReader::new(errors);
    let next = || errors.by_ref().take(LONGEST_LINE).split(b'\n').next()?.ok();
    for line in std::iter::from_fn(next) {
        let line = String::from_utf8_lossy(&line).trim_end().to_owned();
        match line.strip_prefix("sendoff: ") {
            Some(notice) => sendoff_store::info!("{notice}"),
            None => {
                let mut said = lock(said);
                said.push_back(line);
                if said.len() > QUOTED_LINES {
                    said.pop_front();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_without_an_end_is_not_kept_whole() {
        let (noise, said) = (io::repeat(b'x').take(8 << 20), Mutex::default());
        let peak = sendoff_testing::peak_bytes(|| listen(noise.chain(&b"\nlast\n"[..]), &said));
        assert!(peak < 1 << 20, "{peak}");
        assert_eq!(lock(&said).back().unwrap(), "last");
    }
}
