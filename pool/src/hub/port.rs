//! The hub's port: connections, which are unverified until they show the secret and a worker's id.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, ErrorKind},
    net::{SocketAddr, TcpListener},
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use sendoff_store::{Result, err};

use super::state::HubState;
use crate::wire::{
    Channel, FromWorker, HEARTBEAT, SCRATCH_BYTES, SILENT_HEARTBEATS, Secret, ServerConfig,
    ToWorker,
};

/// Beyond so many unverified connections, each new one pushes an old one out.
const MAX_UNVERIFIED: usize = 128;
/// A connection that is still unverified after so many heartbeats is dropped.
const UNVERIFIED_HEARTBEATS: u32 = 3;
/// How many connections are accepted in one turn, so that a flood leaves time for the workers.
const ACCEPTS_PER_TURN: usize = 16;
/// How often timeouts are checked while nothing happens.
const TICK_MILLIS: u8 = 100;

/// The first two epoll tokens. Each connection takes the next.
const WAKEUP: u64 = 0;
const LISTENER: u64 = 1;

struct Peer {
    channel: Channel,
    /// `None` while it is unverified.
    worker_id: Option<u64>,
    has_sent: bool,
    silent_heartbeats: u32,
    /// True while epoll also watches for room to write.
    awaits_room: bool,
}

pub(super) struct HubPort {
    pub address: SocketAddr,
    pub rejected: u64,
    listener: TcpListener,
    tls: Arc<ServerConfig>,
    epoll: Epoll,
    /// The connections by token, and so oldest first.
    peers: BTreeMap<u64, Peer>,
    last_token: u64,
    /// The workers' tokens, by worker id.
    tokens: HashMap<u64, u64>,
    scratch: Vec<u8>,
    last_heartbeat: Instant,
}

impl HubPort {
    pub fn open(address: SocketAddr, secret: &Secret, wakeup: impl AsFd) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            epoll.add(wakeup, EpollEvent::new(EpollFlags::EPOLLIN, WAKEUP))?;
            epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
            Ok(Self {
                address: listener.local_addr()?,
                rejected: 0,
                listener,
                tls: secret.for_hub().map_err(io::Error::other)?,
                epoll,
                peers: BTreeMap::new(),
                last_token: LISTENER,
                tokens: HashMap::new(),
                scratch: vec![0; SCRATCH_BYTES],
                last_heartbeat: Instant::now(),
            })
        };
        open().map_err(|cause| {
            err!(Io, "the pool cannot listen on {address}: {cause}; set another `listen`")
        })
    }

    /// Waits for something to happen, and handles the workers' messages. True if the inbox has input.
    pub fn listen(&mut self, state: &mut HubState) -> bool {
        let mut ready = [EpollEvent::empty(); 64];
        // A worker that was dropped during the last send may have left messages to others.
        let timeout = if state.outgoing.is_empty() { TICK_MILLIS } else { 0 };
        let count = self.epoll.wait(&mut ready, timeout).unwrap_or(0);
        let mut was_woken = false;
        for token in ready[..count].iter().map(EpollEvent::data) {
            match token {
                WAKEUP => was_woken = true,
                LISTENER => self.accept(state),
                _ => match self.read(token, state) {
                    Ok(()) => self.flush(token, state),
                    Err(cause) => self.drop_peer(token, &cause, state),
                },
            }
        }
        if self.last_heartbeat.elapsed() >= HEARTBEAT {
            self.heartbeat(state);
        }
        was_woken
    }

    fn accept(&mut self, state: &mut HubState) {
        for _ in 0..ACCEPTS_PER_TURN {
            let socket = match self.listener.accept() {
                Ok((socket, _)) => socket,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return,
                Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => continue,
                // Out of descriptors. The listener stays ready, so without a pause this would spin.
                Err(_) if self.evict_unverified(state) => continue,
                Err(_) => return std::thread::sleep(Duration::from_millis(1)),
            };
            if self.peers.len() - self.tokens.len() >= MAX_UNVERIFIED {
                self.evict_unverified(state);
            }
            self.last_token += 1;
            let interest = EpollEvent::new(EpollFlags::EPOLLIN, self.last_token);
            if let Ok(channel) = Channel::accept(socket, self.tls.clone())
                && self.epoll.add(&channel, interest).is_ok()
            {
                let peer = Peer {
                    channel,
                    worker_id: None,
                    has_sent: false,
                    silent_heartbeats: 0,
                    awaits_room: false,
                };
                self.peers.insert(self.last_token, peer);
            }
        }
    }

    /// Drops the oldest unverified connection. One that has begun a handshake is given twice the time.
    fn evict_unverified(&mut self, state: &mut HubState) -> bool {
        let unverified = self.peers.iter().filter(|(_, peer)| peer.worker_id.is_none());
        let age = |token: u64, peer: &Peer| (self.last_token - token) >> u8::from(peer.has_sent);
        let oldest =
            unverified.max_by_key(|(token, peer)| age(**token, peer)).map(|(token, _)| *token);
        oldest.inspect(|token| self.drop_peer(*token, &ErrorKind::TimedOut.into(), state)).is_some()
    }

    fn read(&mut self, token: u64, state: &mut HubState) -> io::Result<()> {
        let Some(peer) = self.peers.get_mut(&token) else { return Ok(()) };
        peer.channel.receive(&mut self.scratch)?;
        peer.has_sent = true;
        while let Some(report) = peer.channel.pop()? {
            match (peer.worker_id, report) {
                (Some(worker_id), report) => state.on_message(worker_id, report),
                (None, FromWorker::Hello(hello)) => {
                    let worker_id = hello.worker_id;
                    if state.attach(*hello, Instant::now()) {
                        peer.worker_id = Some(worker_id);
                        self.tokens.insert(worker_id, token);
                    }
                    let answer = peer.worker_id.map_or(ToWorker::Closed, |_| ToWorker::Heartbeat);
                    peer.channel.push(&answer)?;
                }
                (None, _) => return Err(ErrorKind::InvalidData.into()),
            }
        }
        if peer.worker_id.is_some() {
            peer.silent_heartbeats = 0;
        }
        Ok(())
    }

    /// Sends the outgoing messages, each worker's in one write.
    pub fn send(&mut self, state: &mut HubState) {
        let mut written = Vec::new();
        for (worker_id, order) in std::mem::take(&mut state.outgoing) {
            let Some(&token) = self.tokens.get(&worker_id) else { continue };
            match self.peers.get_mut(&token).map(|peer| peer.channel.push(&order)) {
                Some(Err(cause)) => self.drop_peer(token, &cause, state),
                _ => written.push(token),
            }
        }
        written.sort_unstable();
        written.dedup();
        written.into_iter().for_each(|token| self.flush(token, state));
    }

    fn flush(&mut self, token: u64, state: &mut HubState) {
        let Some(peer) = self.peers.get_mut(&token) else { return };
        let mut flush = || -> io::Result<()> {
            peer.channel.flush()?;
            if peer.awaits_room != peer.channel.is_backed_up() {
                peer.awaits_room = !peer.awaits_room;
                let mut flags = EpollFlags::EPOLLIN;
                flags.set(EpollFlags::EPOLLOUT, peer.awaits_room);
                self.epoll.modify(&peer.channel, &mut EpollEvent::new(flags, token))?;
            }
            Ok(())
        };
        if let Err(cause) = flush() {
            // Its unread messages may include a result, or that it was being stopped.
            let _ = self.read(token, state);
            self.drop_peer(token, &cause, state);
        }
    }

    fn heartbeat(&mut self, state: &mut HubState) {
        self.last_heartbeat = Instant::now();
        let mut silent = Vec::new();
        for (token, peer) in &mut self.peers {
            peer.silent_heartbeats += 1;
            let allowed = peer.worker_id.map_or(UNVERIFIED_HEARTBEATS, |_| SILENT_HEARTBEATS);
            silent.extend((peer.silent_heartbeats > allowed).then_some(*token));
            state.outgoing.extend(peer.worker_id.map(|worker_id| (worker_id, ToWorker::Heartbeat)));
        }
        let cause = io::Error::other("it stopped answering");
        silent.into_iter().for_each(|token| self.drop_peer(token, &cause, state));
    }

    fn drop_peer(&mut self, token: u64, cause: &io::Error, state: &mut HubState) {
        let Some(peer) = self.peers.remove(&token) else { return };
        // Closing is not enough while a process that is being forked has the descriptor too.
        let _ = self.epoll.delete(&peer.channel);
        match peer.worker_id {
            Some(worker_id) => {
                self.tokens.remove(&worker_id);
                state.detach(worker_id, &cause.to_string());
            }
            None => self.rejected += 1,
        }
    }

    /// Tells the workers that the pool is closed, where that does not block, and hangs up.
    pub fn close(self) {
        for mut peer in self.peers.into_values().filter(|peer| peer.worker_id.is_some()) {
            let _ = peer.channel.push(&ToWorker::Closed).and_then(|()| peer.channel.flush());
        }
    }
}
