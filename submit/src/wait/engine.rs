//! A wait for any number of jobs, as the thread or the future that waits sees it.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use sendoff_job::{State, Waiting};
use sendoff_store::{Result, lock};

use super::{
    awaited::{AwaitedJob, into_bytes},
    remaining::{ItemResult, WaitGoal},
    watcher::{self, WaitInbox},
};
use crate::{job_ref::JobRef, ssh::wire};

/// An agent gets this long for its first answer about a job, even if the timeout is shorter.
/// Otherwise a short timeout could never see that a job on a login node has finished.
const FIRST_ANSWER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Wait {
    /// These jobs have not been checked yet.
    new: VecDeque<AwaitedJob>,
    /// The job whose results are being given out.
    current: Option<AwaitedJob>,
    inbox: Arc<Mutex<WaitInbox>>,
    /// These guards, by key, keep the scheduler polled about each unfinished local job.
    waiting: HashMap<usize, Waiting>,
    /// When a job was last handed to a watcher.
    last_watched: Option<Instant>,
}

impl Wait {
    /// Adds one item, or with `None` a whole job, under a key of the caller's choice. Nothing is read yet.
    pub fn add(&mut self, key: usize, job: &JobRef, item: Option<u64>, goal: WaitGoal) {
        self.new.push_back(AwaitedJob::new(key, job, job.items(item), goal));
    }

    /// The next result, with its job's key. It reads local files, and never waits for a connection.
    ///
    /// The caller counts the results: after the last one, this is pending for ever.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<(usize, ItemResult)> {
        loop {
            if let Some(awaited) = &mut self.current
                && let Some(result) = awaited.next_result()
            {
                if awaited.is_done() {
                    self.waiting.remove(&awaited.key);
                }
                return Poll::Ready((awaited.key, result));
            }
            if let Some(awaited) = self.current.take().filter(|awaited| !awaited.is_done()) {
                if let JobRef::Local(job) = &awaited.job {
                    self.waiting.entry(awaited.key).or_insert_with(|| job.begin_waiting());
                }
                self.last_watched = Some(Instant::now());
                watcher::watch(awaited, &self.inbox);
            }
            // Only the first check is made here, since the watcher limits the CPU time of checks.
            if let Some(awaited) = self.new.pop_front() {
                self.current.insert(awaited).scan();
                continue;
            }
            let mut inbox = lock(&self.inbox);
            self.current = inbox.jobs.pop_front();
            if self.current.is_none() {
                inbox.waker = Some(context.waker().clone());
                return Poll::Pending;
            }
        }
    }

    /// Like `poll_next`, but it blocks this thread, and gives `None` once `timeout` has passed.
    pub fn next(&mut self, timeout: Duration) -> Option<(usize, ItemResult)> {
        // A result that is ready costs neither a waker nor reading the clock.
        if let Poll::Ready(next) = self.poll_next(&mut Context::from_waker(Waker::noop())) {
            return Some(next);
        }
        let (began, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
        loop {
            if let Poll::Ready(next) = self.poll_next(&mut Context::from_waker(&waker)) {
                return Some(next);
            }
            let inbox = lock(&self.inbox);
            // An answer that has come since the poll counts too. It has unparked this thread.
            let asked = self.last_watched.filter(|_| inbox.unanswered + inbox.jobs.len() > 0);
            drop(inbox);
            let for_answer = asked.and_then(|asked| FIRST_ANSWER.checked_sub(asked.elapsed()));
            let left = timeout.checked_sub(began.elapsed()).max(for_answer)?;
            thread::park_timeout(left.min(Duration::from_secs(3600)));
        }
    }

    /// The next job to finish, of a wait whose goals are all [`WaitGoal::State`].
    pub fn next_state(&mut self, timeout: Duration) -> Option<(usize, Result<State>)> {
        let (key, (_, state)) = self.next(timeout)?;
        Some((key, state.and_then(into_bytes).and_then(|bytes| wire::decode(&bytes))))
    }
}

/// Waits until one item, or with `None` the whole job, has finished.
pub(crate) fn for_state(job: &JobRef, item: Option<u64>, limit: Duration) -> Result<Option<State>> {
    let mut wait = Wait::default();
    wait.add(0, job, item, WaitGoal::State(item));
    match (wait.next_state(limit), job) {
        // Connecting can take longer than the limit, and a loop of short waits must still end.
        (None, JobRef::Remote(job)) => job.agent.connection.failure().map_or(Ok(None), Err),
        (next, _) => next.map(|(_, state)| state).transpose(),
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
