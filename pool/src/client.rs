//! The client of a hub. It sends requests, and ends the waits that the hub's events answer.

use std::{
    cell::Cell,
    collections::{HashMap, VecDeque},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, mpsc},
    task::Waker,
    time::Duration,
};

use sendoff_store::{Error, ErrorKind, Failure, Result, bail, err, error, lock};

use crate::{Blob, HubEvent, HubRequest, PoolEvent, PoolEventKind, PoolStatus};

const KEPT_EVENTS: usize = 10_000;

thread_local! {
    /// Whether this thread delivers a hub's events, and so must not wait for one.
    static IS_EVENT_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// A value that is set once, for which threads and futures can wait.
pub struct Promise<T> {
    value: OnceLock<T>,
    waiters: Mutex<Waiters>,
    is_set: Condvar,
}

#[derive(Default)]
struct Waiters {
    wakers: Vec<Waker>,
    /// Notifying is a system call even if nobody waits, and most results are not waited for.
    has_thread: bool,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), waiters: Mutex::default(), is_set: Condvar::new() }
    }
}

impl<T> Promise<T> {
    fn set(&self, value: T) {
        let _ = self.value.set(value);
        let waiters = std::mem::take(&mut *lock(&self.waiters));
        if waiters.has_thread {
            self.is_set.notify_all();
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
            let waited = self.is_set.wait_timeout_while(waiters, timeout, |_| self.get().is_none());
            drop(waited.unwrap_or_else(PoisonError::into_inner));
        }
        self.get()
    }

    pub fn wait(&self) -> &T {
        self.value.wait()
    }

    pub fn poll(&self, waker: &Waker) -> Option<&T> {
        let wakers = &mut lock(&self.waiters).wakers;
        if self.get().is_none() && !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        self.get()
    }
}

pub type CallPromise = Arc<Promise<Result<Blob>>>;

#[derive(Default)]
struct ClientState {
    calls: HashMap<u64, CallPromise>,
    status_requests: VecDeque<mpsc::Sender<PoolStatus>>,
    events: VecDeque<PoolEvent>,
    is_closing: bool,
}

#[derive(Default)]
struct EventSink {
    open: Mutex<ClientState>,
    closed: Promise<Result<()>>,
}

impl EventSink {
    /// The last event must be `Closed`, also if the hub is lost, since that ends every wait.
    fn accept(&self, events: Vec<HubEvent>) {
        let (mut answers, mut end) = (Vec::with_capacity(events.len()), None);
        let mut warnings = Vec::new();
        let mut open = lock(&self.open);
        for event in events {
            match event {
                HubEvent::Finished(call, outcome) => {
                    let outcome = outcome.map_err(|sent| (*sent).into());
                    answers.extend(open.calls.remove(&call).map(|answer| (answer, outcome)));
                }
                HubEvent::Status(status) => {
                    drop(open.status_requests.pop_front().map(|to| to.send(*status)))
                }
                HubEvent::Happened(event) => {
                    warnings.extend(warning(&event));
                    if open.events.len() == KEPT_EVENTS {
                        open.events.pop_front();
                    }
                    open.events.push_back(*event);
                }
                HubEvent::Closed(closing) => {
                    open.is_closing = true;
                    open.status_requests.clear();
                    let fail = |(call, promise)| (promise, Err(unfinished_error(call, &closing)));
                    answers.extend(open.calls.drain().map(fail));
                    end = Some(closing);
                }
            }
        }
        // A waker or a logger is the user's code, and may call the pool or drop it.
        drop(open);
        IS_EVENT_THREAD.set(true);
        warnings.iter().for_each(|warning| sendoff_store::warn!("{warning}"));
        answers.into_iter().for_each(|(answer, outcome)| answer.set(outcome));
        if let Some(closing) = end {
            self.closed.set(closing.map_err(|why| error::new(ErrorKind::Unreachable, why)));
        }
    }
}

fn warning(event: &PoolEvent) -> Option<String> {
    use PoolEventKind::{Expire, Fail, Lose, Refuse};
    let (profile, why) = (&event.profile, event.reason.as_ref()?);
    match event.event {
        Refuse | Expire | Fail => Some(format!("the pool got no {profile:?} worker: {why}")),
        Lose => Some(format!("the pool lost its {profile:?} worker, job {}: {why}", event.job?)),
        _ => None,
    }
}

fn unfinished_error(call: u64, closing: &Result<(), String>) -> Error {
    let (failure, why) = match closing {
        Ok(()) => (Failure::Cancelled, "its pool was closed or dropped"),
        Err(why) => (Failure::Lost { message: why.clone() }, why.as_str()),
    };
    error::failed(failure, None, format!("call {call} has no result: {why}"))
}

fn closed() -> Error {
    err!("the pool is closed; make a new one")
}

pub struct HubClient {
    send: Box<dyn Fn(HubRequest) + Send + Sync>,
    sink: Arc<EventSink>,
    last_number: AtomicU64,
}

impl HubClient {
    /// `start` starts a hub that gives its events to the argument, and returns how to send to it.
    pub fn connect<S: Fn(HubRequest) + Send + Sync + 'static>(
        start: impl FnOnce(Box<dyn Fn(Vec<HubEvent>) + Send>) -> Result<S>,
    ) -> Result<Self> {
        let sink = Arc::new(EventSink::default());
        let shared = sink.clone();
        let send = Box::new(start(Box::new(move |events| shared.accept(events)))?);
        Ok(Self { send, sink, last_number: AtomicU64::new(0) })
    }

    pub fn send(&self, request: HubRequest) {
        (self.send)(request);
    }

    /// A number for a call or a map. The hub serves the lowest first.
    pub fn number(&self) -> u64 {
        self.last_number.fetch_add(1, Relaxed) + 1
    }

    /// Registers a call that is about to be sent, and returns the promise of its outcome.
    pub fn expect(&self, call: u64) -> Result<CallPromise> {
        let (answer, mut open) = (CallPromise::default(), lock(&self.sink.open));
        if open.is_closing {
            return Err(closed());
        }
        open.calls.insert(call, answer.clone());
        Ok(answer)
    }

    pub fn status(&self) -> Result<PoolStatus> {
        if IS_EVENT_THREAD.get() {
            bail!("a pool's status cannot be read from a waker or a logger");
        }
        let (sender, answer) = mpsc::channel();
        match &mut *lock(&self.sink.open) {
            ClientState { is_closing: true, .. } => return Err(closed()),
            open => open.status_requests.push_back(sender),
        }
        self.send(HubRequest::Status);
        answer.recv().map_err(|_| closed())
    }

    pub fn events(&self) -> Vec<PoolEvent> {
        lock(&self.sink.open).events.iter().cloned().collect()
    }

    pub fn close(&self) -> Result<()> {
        if !std::mem::replace(&mut lock(&self.sink.open).is_closing, true) {
            self.send(HubRequest::Close);
        }
        if IS_EVENT_THREAD.get() { Ok(()) } else { self.sink.closed.wait().clone() }
    }
}
