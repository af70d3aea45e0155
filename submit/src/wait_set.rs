//! Waiting for many jobs at once.

use std::{collections::BTreeMap, fmt, time::Duration};

use sendoff_job::State;
use sendoff_store::Result;

use crate::{
    Handle,
    wait::{Wait, WaitGoal},
};

/// Jobs, items and arrays that are waited for together, of any result types and any executors.
///
/// As an iterator, it gives each one with its final state as it finishes, and ends when it is empty.
/// More can be inserted between any two steps. An error, such as a login node that cannot be reached,
/// takes the place of the state. Dropping the set does nothing to the jobs.
///
/// ```
/// # sendoff::init();
/// # let folder = tempfile::tempdir()?;
/// # let executor = sendoff::Executor::local(&folder)?;
/// use sendoff::{Options, State, WaitSet, task};
///
/// let held = executor.with(Options::new().hold(true)).submit(task!(|_| Ok(7)))?;
/// let array = executor.map_commands([["true"], ["false"]])?;
/// let mut set = WaitSet::new();
/// set.insert(&held);
/// set.insert(&array);
///
/// let (first, state) = set.next().unwrap();
/// assert_eq!((first.id(), state?), (array.id(), State::Failed));
/// assert!(set.next_timeout(std::time::Duration::from_millis(10)).is_none());
///
/// held.release()?;
/// for (job, state) in set {
///     assert_eq!((job.id(), state?), (held.id(), State::Completed));
/// }
/// # anyhow::Ok(())
/// ```
#[derive(Default)]
pub struct WaitSet {
    wait: Wait,
    /// The handles by their keys in `wait`, which grow in the order of insertion.
    handles: BTreeMap<usize, Handle>,
}

impl WaitSet {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a job, an array or a [`Handle`], by reference. One that is added twice is given twice.
    pub fn insert(&mut self, job: impl Into<Handle>) {
        let handle = job.into();
        let key = self.handles.last_key_value().map_or(0, |(last, _)| last + 1);
        let (job, item) = handle.target();
        self.wait.add(key, job, item, WaitGoal::State(item));
        self.handles.insert(key, handle);
    }

    /// The jobs that have not been given out yet, in the order in which they were added.
    pub fn pending(&self) -> impl ExactSizeIterator<Item = &Handle> {
        self.handles.values()
    }

    /// Like [`next`](Self::next), but it also returns `None` once `timeout` has passed.
    pub fn next_timeout(&mut self, timeout: Duration) -> Option<(Handle, Result<State>)> {
        if self.handles.is_empty() {
            return None;
        }
        let (key, state) = self.wait.next_state(timeout)?;
        Some((self.handles.remove(&key)?, state))
    }
}

impl Iterator for WaitSet {
    type Item = (Handle, Result<State>);

    fn next(&mut self) -> Option<Self::Item> {
        self.next_timeout(Duration::MAX)
    }
}

impl fmt::Debug for WaitSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.pending()).finish()
    }
}
