//! The hub's port: workers' connections, and strangers' until they have proved to be workers.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, ErrorKind},
    net::{SocketAddr, TcpListener},
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use sendoff_runner::pool::{
    channel::{Channel, SCRATCH_BYTES, ServerConfig},
    secret::Secret,
    wire::{BEAT, Order, Report, SILENT_BEATS},
};
use sendoff_store::error;

use super::board::Board;
use crate::Result;

/// Beyond so many unproven connections, each new one pushes an old one out.
const MAX_STRANGERS: usize = 128;
/// A connection that has not proved itself after so many beats is dropped.
const STRANGER_BEATS: u32 = 3;
/// How many connections are taken in one turn, so that a flood leaves time for the workers.
const ACCEPTS_PER_TURN: usize = 16;
/// How often the clocks are looked at while nothing happens.
const TICK_MILLIS: u8 = 100;

const BELL: u64 = 0;
const LISTENER: u64 = 1;

struct Link {
    channel: Channel,
    /// `None` for a stranger.
    ticket: Option<u64>,
    has_spoken: bool,
    silent_beats: u32,
    awaits_room: bool,
}

pub(super) struct Port {
    pub address: SocketAddr,
    pub rejected: u64,
    listener: TcpListener,
    tls: Arc<ServerConfig>,
    epoll: Epoll,
    /// By token, which is also by age.
    links: BTreeMap<u64, Link>,
    last_token: u64,
    /// The workers' tokens, by ticket.
    tokens: HashMap<u64, u64>,
    scratch: Vec<u8>,
    beaten: Instant,
}

impl Port {
    pub fn open(address: SocketAddr, secret: &Secret, bell: impl AsFd) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            epoll.add(bell, EpollEvent::new(EpollFlags::EPOLLIN, BELL))?;
            epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
            Ok(Self {
                address: listener.local_addr()?,
                rejected: 0,
                listener,
                tls: secret.for_hub().map_err(io::Error::other)?,
                epoll,
                links: BTreeMap::new(),
                last_token: LISTENER,
                tokens: HashMap::new(),
                scratch: vec![0; SCRATCH_BYTES],
                beaten: Instant::now(),
            })
        };
        open().map_err(|cause| {
            let message =
                format!("the pool cannot listen on {address}: {cause}; set another `listen`");
            error::new(crate::ErrorKind::Io, message)
        })
    }

    /// Waits for something to happen, and tells the board what workers say. `true` if the bell rang.
    pub fn listen(&mut self, board: &mut Board) -> bool {
        let mut ready = [EpollEvent::empty(); 64];
        // A worker that was dropped while orders were sent has left something to do.
        let timeout = if board.orders.is_empty() { TICK_MILLIS } else { 0 };
        let count = self.epoll.wait(&mut ready, timeout).unwrap_or(0);
        let mut has_rung = false;
        for token in ready[..count].iter().map(EpollEvent::data) {
            match token {
                BELL => has_rung = true,
                LISTENER => self.accept(board),
                _ => match self.read(token, board) {
                    Ok(()) => self.flush(token, board),
                    Err(cause) => self.drop_link(token, &cause, board),
                },
            }
        }
        if self.beaten.elapsed() >= BEAT {
            self.beat(board);
        }
        has_rung
    }

    fn accept(&mut self, board: &mut Board) {
        for _ in 0..ACCEPTS_PER_TURN {
            let socket = match self.listener.accept() {
                Ok((socket, _)) => socket,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return,
                Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => continue,
                // Out of descriptors. The listener stays ready, so without a pause this would spin.
                Err(_) if self.evict_stranger(board) => continue,
                Err(_) => return std::thread::sleep(Duration::from_millis(1)),
            };
            if self.links.len() - self.tokens.len() >= MAX_STRANGERS {
                self.evict_stranger(board);
            }
            self.last_token += 1;
            let interest = EpollEvent::new(EpollFlags::EPOLLIN, self.last_token);
            if let Ok(channel) = Channel::accept(socket, self.tls.clone())
                && self.epoll.add(&channel, interest).is_ok()
            {
                let link = Link {
                    channel,
                    ticket: None,
                    has_spoken: false,
                    silent_beats: 0,
                    awaits_room: false,
                };
                self.links.insert(self.last_token, link);
            }
        }
    }

    /// Drops the oldest stranger. One that has begun a handshake is given twice the time.
    fn evict_stranger(&mut self, board: &mut Board) -> bool {
        let strangers = self.links.iter().filter(|(_, link)| link.ticket.is_none());
        let age = |token: u64, link: &Link| (self.last_token - token) >> u8::from(link.has_spoken);
        let oldest =
            strangers.max_by_key(|(token, link)| age(**token, link)).map(|(token, _)| *token);
        oldest.inspect(|token| self.drop_link(*token, &ErrorKind::TimedOut.into(), board)).is_some()
    }

    fn read(&mut self, token: u64, board: &mut Board) -> io::Result<()> {
        let Some(link) = self.links.get_mut(&token) else { return Ok(()) };
        link.channel.receive(&mut self.scratch)?;
        link.has_spoken = true;
        while let Some(report) = link.channel.pop()? {
            match (link.ticket, report) {
                (Some(ticket), report) => board.hear(ticket, report),
                (None, Report::Hello(hello)) => {
                    let ticket = hello.ticket;
                    if board.attach(*hello, Instant::now()) {
                        link.ticket = Some(ticket);
                        self.tokens.insert(ticket, token);
                    }
                    link.channel.push(&link.ticket.map_or(Order::Closed, |_| Order::Beat))?;
                }
                (None, _) => return Err(ErrorKind::InvalidData.into()),
            }
        }
        if link.ticket.is_some() {
            link.silent_beats = 0;
        }
        Ok(())
    }

    /// Sends the board's orders, each worker's in one write.
    pub fn send(&mut self, board: &mut Board) {
        let mut written = Vec::new();
        for (ticket, order) in std::mem::take(&mut board.orders) {
            let Some(&token) = self.tokens.get(&ticket) else { continue };
            match self.links.get_mut(&token).map(|link| link.channel.push(&order)) {
                Some(Err(cause)) => self.drop_link(token, &cause, board),
                _ => written.push(token),
            }
        }
        written.sort_unstable();
        written.dedup();
        written.into_iter().for_each(|token| self.flush(token, board));
    }

    fn flush(&mut self, token: u64, board: &mut Board) {
        let Some(link) = self.links.get_mut(&token) else { return };
        let mut flush = || -> io::Result<()> {
            link.channel.flush()?;
            if link.awaits_room != link.channel.is_backed_up() {
                link.awaits_room = !link.awaits_room;
                let mut flags = EpollFlags::EPOLLIN;
                flags.set(EpollFlags::EPOLLOUT, link.awaits_room);
                self.epoll.modify(&link.channel, &mut EpollEvent::new(flags, token))?;
            }
            Ok(())
        };
        if let Err(cause) = flush() {
            // What it said before it went may include a result, or that it was being stopped.
            let _ = self.read(token, board);
            self.drop_link(token, &cause, board);
        }
    }

    fn beat(&mut self, board: &mut Board) {
        self.beaten = Instant::now();
        let mut silent = Vec::new();
        for (token, link) in &mut self.links {
            link.silent_beats += 1;
            let allowed = link.ticket.map_or(STRANGER_BEATS, |_| SILENT_BEATS);
            silent.extend((link.silent_beats > allowed).then_some(*token));
            board.orders.extend(link.ticket.map(|ticket| (ticket, Order::Beat)));
        }
        let cause = io::Error::other("it stopped answering");
        silent.into_iter().for_each(|token| self.drop_link(token, &cause, board));
    }

    fn drop_link(&mut self, token: u64, cause: &io::Error, board: &mut Board) {
        let Some(link) = self.links.remove(&token) else { return };
        // Closing is not enough while a process that is being forked has the descriptor too.
        let _ = self.epoll.delete(&link.channel);
        match link.ticket {
            Some(ticket) => {
                self.tokens.remove(&ticket);
                board.detach(ticket, &cause.to_string());
            }
            None => self.rejected += 1,
        }
    }

    /// Tells the workers, if they can be told at once, and hangs up.
    pub fn close(self) {
        for mut link in self.links.into_values().filter(|link| link.ticket.is_some()) {
            let _ = link.channel.push(&Order::Closed).and_then(|()| link.channel.flush());
        }
    }
}
