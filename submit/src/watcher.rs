//! The thread that looks at the folder for everyone who waits, and wakes threads and futures alike.
//!
//! It polls, since a network file system tells nobody of another host's writes.

use std::{
    pin::{Pin, pin},
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use sendoff_job::Background;
use sendoff_store::lock;

const SHORTEST_PAUSE: Duration = Duration::from_micros(300);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// More than it takes to look at one job on a local disk.
const CHEAP_LOOK: Duration = Duration::from_micros(100);
const LONGEST_BATCH: Duration = Duration::from_millis(50);
/// While nothing happens, the pause grows to this many times the cost of one look at everything.
const MOST_PAUSES_PER_LOOK: f64 = 300.0;

#[derive(Default)]
struct Bell {
    has_rung: bool,
    waker: Option<Waker>,
}

struct Probe {
    is_ready: Box<dyn FnMut() -> bool + Send>,
    bell: Weak<Mutex<Bell>>,
}

static NEW_PROBES: Mutex<Vec<Probe>> = Mutex::new(Vec::new());
static WATCHER: Background = Background::new("sendoff-watcher", watch);

/// A future that is ready once its probe has said so. Dropping it ends the probing.
pub(crate) struct Watch(Arc<Mutex<Bell>>);

impl Watch {
    pub fn new(is_ready: impl FnMut() -> bool + Send + 'static) -> Self {
        let bell = Arc::default();
        sendoff_job::on_change(nudge);
        lock(&NEW_PROBES).push(Probe { is_ready: Box::new(is_ready), bell: Arc::downgrade(&bell) });
        WATCHER.wake();
        Self(bell)
    }
}

impl Future for Watch {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let mut bell = lock(&self.0);
        if bell.has_rung {
            return Poll::Ready(());
        }
        bell.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

fn pause(quiet: Duration, cost: Duration) -> Duration {
    let pauses_per_look = (4.0 + 50.0 * quiet.as_secs_f64()).min(MOST_PAUSES_PER_LOOK);
    (quiet / 16)
        .clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
        .max(cost.mul_f64(pauses_per_look).min(Duration::from_secs(60)))
}

/// New watches cut a pause short, but not this. While results stream in, it makes them come in batches.
fn rest(cost: Duration) -> Duration {
    let for_batches = (cost.saturating_sub(CHEAP_LOOK) * 50).min(LONGEST_BATCH);
    for_batches.max(cost.min(LONGEST_PAUSE) * 2)
}

fn watch() {
    let (mut probes, mut stirred) = (Vec::new(), Instant::now());
    let mut last_cost = Duration::ZERO;
    loop {
        let (began, known) = (Instant::now(), probes.len());
        probes.append(&mut lock(&NEW_PROBES));
        if probes.len() > known {
            stirred = began;
        }
        probes.retain_mut(|probe| {
            let Some(bell) = probe.bell.upgrade() else { return false };
            if !(probe.is_ready)() {
                return true;
            }
            let waker =
                std::mem::replace(&mut *lock(&bell), Bell { has_rung: true, waker: None }).waker;
            waker.into_iter().for_each(Waker::wake);
            stirred = began;
            false
        });
        // One look that the machine held up is no reason for a pause hundreds of times as long.
        let cost = began.elapsed();
        let cost = cost.min(std::mem::replace(&mut last_cost, cost));
        thread::sleep(rest(cost));
        match probes.is_empty() {
            true => thread::park(),
            false => thread::park_timeout(pause(stirred.elapsed(), cost)),
        }
    }
}

/// Has the watcher look now, because something has changed.
pub(crate) fn nudge() {
    WATCHER.wake();
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    loop {
        if let Some(output) = block_for(future.as_mut(), Duration::MAX) {
            return output;
        }
    }
}

/// Runs a future in this thread, for `timeout` at the most.
pub(crate) fn block_for<F: Future>(
    mut future: Pin<&mut F>,
    timeout: Duration,
) -> Option<F::Output> {
    let (began, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        thread::park_timeout(timeout.checked_sub(began.elapsed())?.min(Duration::from_secs(3600)));
    }
}
