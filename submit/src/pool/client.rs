//! The caller's end of a hub: it sends requests, and ends the waits that the hub's events answer.

use std::{
    cell::Cell,
    collections::{HashMap, VecDeque},
    sync::{
        Arc, Condvar, Mutex, OnceLock, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    task::Waker,
    time::Duration,
};

use sendoff_runner::pool::wire::Blob;
use sendoff_store::{error, lock};

use super::{
    PoolEvent, PoolEventKind, PoolStatus,
    hub::{Event, Request},
};
use crate::{Error, Failure, Result};

const KEPT_EVENTS: usize = 10_000;

thread_local! {
    /// Whether this thread brings a hub's events, and so must not wait for one.
    static IS_HEARING: Cell<bool> = const { Cell::new(false) };
}

/// A value that comes once, and those who wait for it.
pub(super) struct Promise<T> {
    value: OnceLock<T>,
    waiters: Mutex<Waiters>,
    kept: Condvar,
}

#[derive(Default)]
struct Waiters {
    wakers: Vec<Waker>,
    /// Notifying is a system call even if nobody waits, and most results are not waited for.
    has_thread: bool,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), waiters: Mutex::default(), kept: Condvar::new() }
    }
}

impl<T> Promise<T> {
    fn keep(&self, value: T) {
        let _ = self.value.set(value);
        let waiters = std::mem::take(&mut *lock(&self.waiters));
        if waiters.has_thread {
            self.kept.notify_all();
        }
        waiters.wakers.into_iter().for_each(Waker::wake);
    }

    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    pub fn wait_timeout(&self, timeout: Duration) -> Option<&T> {
        if self.get().is_none() {
            let mut waiters = lock(&self.waiters);
            waiters.has_thread = true;
            let waited = self.kept.wait_timeout_while(waiters, timeout, |_| self.get().is_none());
            drop(waited.unwrap_or_else(PoisonError::into_inner));
        }
        self.get()
    }

    pub fn wait(&self) -> &T {
        loop {
            if let Some(value) = self.wait_timeout(Duration::MAX) {
                return value;
            }
        }
    }

    pub fn poll(&self, waker: &Waker) -> Option<&T> {
        let wakers = &mut lock(&self.waiters).wakers;
        if self.get().is_none() && !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        self.get()
    }
}

pub(super) type Answer = Arc<Promise<Result<Blob>>>;

#[derive(Default)]
struct Open {
    calls: HashMap<u64, Answer>,
    askers: VecDeque<mpsc::Sender<PoolStatus>>,
    events: VecDeque<PoolEvent>,
    is_closing: bool,
}

/// What hears a hub's events.
#[derive(Default)]
pub(crate) struct Listener {
    open: Mutex<Open>,
    closed: Promise<Result<()>>,
}

impl Listener {
    /// The last event must be `Closed`, also if the hub is lost: it ends every wait.
    pub fn hear(&self, events: Vec<Event>) {
        let (mut answers, mut end) = (Vec::with_capacity(events.len()), None);
        let mut notices = Vec::new();
        let mut open = lock(&self.open);
        for event in events {
            match event {
                Event::Finished(call, outcome) => {
                    let outcome = outcome.map_err(|fault| error::failed(fault.0, fault.1));
                    answers.extend(open.calls.remove(&call).map(|answer| (answer, outcome)));
                }
                Event::Status(status) => drop(open.askers.pop_front().map(|to| to.send(*status))),
                Event::Happened(event) => {
                    notices.extend(notice(&event));
                    if open.events.len() == KEPT_EVENTS {
                        open.events.pop_front();
                    }
                    open.events.push_back(*event);
                }
                Event::Closed(closing) => {
                    open.is_closing = true;
                    open.askers.clear();
                    let unfinished = open.calls.drain();
                    answers.extend(unfinished.map(|(call, to)| (to, Err(cut_off(call, &closing)))));
                    end = Some(closing);
                }
            }
        }
        // A waker or a logger is the user's code, and may call the pool or drop it.
        drop(open);
        IS_HEARING.set(true);
        notices.iter().for_each(|notice| sendoff_store::warn!("{notice}"));
        answers.into_iter().for_each(|(answer, outcome)| answer.keep(outcome));
        if let Some(closing) = end {
            self.closed.keep(closing.map_err(|why| error::new(crate::ErrorKind::Unreachable, why)));
        }
    }
}

fn notice(event: &PoolEvent) -> Option<String> {
    use PoolEventKind::{Expire, Fail, Lose, Refuse};
    let (profile, why) = (&event.profile, event.reason.as_ref()?);
    match event.event {
        Refuse | Expire | Fail => Some(format!("the pool got no {profile:?} worker: {why}")),
        Lose => Some(format!("the pool lost its {profile:?} worker, job {}: {why}", event.job?)),
        _ => None,
    }
}

fn cut_off(call: u64, closing: &Result<(), String>) -> Error {
    match closing {
        Ok(()) => error::failed(
            Failure::Cancelled,
            format!("call {call} has no result: its pool was closed or dropped"),
        ),
        Err(why) => error::failed(
            Failure::Lost { message: why.clone() },
            format!("call {call} has no result: {why}"),
        ),
    }
}

fn closed() -> Error {
    error::invalid("the pool is closed; make a new one")
}

pub(super) struct Client {
    send: Box<dyn Fn(Request) + Send + Sync>,
    listener: Arc<Listener>,
    last_number: AtomicU64,
}

impl Client {
    pub fn new(send: impl Fn(Request) + Send + Sync + 'static, listener: Arc<Listener>) -> Self {
        Self { send: Box::new(send), listener, last_number: AtomicU64::new(0) }
    }

    pub fn send(&self, request: Request) {
        (self.send)(request);
    }

    /// A number for a call or a map. The hub serves the lowest first.
    pub fn number(&self) -> u64 {
        self.last_number.fetch_add(1, Relaxed) + 1
    }

    /// Where the outcome of a call that is about to be sent will be.
    pub fn expect(&self, call: u64) -> Result<Answer> {
        let (answer, mut open) = (Answer::default(), lock(&self.listener.open));
        if open.is_closing {
            return Err(closed());
        }
        open.calls.insert(call, answer.clone());
        Ok(answer)
    }

    pub fn status(&self) -> Result<PoolStatus> {
        if IS_HEARING.get() {
            return Err(error::invalid("a pool's status cannot be read from a waker or a logger"));
        }
        let (asker, answer) = mpsc::channel();
        match &mut *lock(&self.listener.open) {
            Open { is_closing: true, .. } => return Err(closed()),
            open => open.askers.push_back(asker),
        }
        self.send(Request::Status);
        answer.recv().map_err(|_| closed())
    }

    pub fn events(&self) -> Vec<PoolEvent> {
        lock(&self.listener.open).events.iter().cloned().collect()
    }

    pub fn close(&self) -> Result<()> {
        if !std::mem::replace(&mut lock(&self.listener.open).is_closing, true) {
            self.send(Request::Close);
        }
        if IS_HEARING.get() { Ok(()) } else { self.listener.closed.wait().clone() }
    }
}
