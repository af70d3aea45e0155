//! The handle of an array.

use std::{fmt, marker::PhantomData};

use sendoff_backend::Options;
use sendoff_job::{Counts, Event, Info, State};
use sendoff_store::{JobId, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    Completions, Job, ResultStream, Results,
    controls::controls,
    job_ref::JobRef,
    wait::{ResultWait, WaitGoal},
};

/// A task over many items, each with an `R` or a failure of its own.
///
/// Dropping it does nothing to the array. Its controls apply to the items that they suit.
/// A task can capture it, and then runs after all of its items.
///
/// ```
/// # sendoff::init();
/// # let folder = tempfile::tempdir()?;
/// # let executor = sendoff::Executor::inline(&folder)?;
/// use sendoff::{Options, State, task};
///
/// let array = executor.map(["1", "two", "3"].map(String::from), task!(|_, text: String| {
///     Ok(text.parse::<u32>()?)
/// }))?;
/// assert_eq!(array.wait()?, State::Failed);
/// assert_eq!(array.results().map(Result::ok).collect::<Vec<_>>(), [Some(1), None, Some(3)]);
/// assert_eq!(array.restart_failed(Options::new())?, 1);
/// # anyhow::Ok(())
/// ```
pub struct Array<R> {
    job: JobRef,
    result: PhantomData<fn() -> R>,
}

impl<R> Array<R> {
    pub(crate) fn new(job: JobRef) -> Self {
        Self { job, result: PhantomData }
    }

    pub(crate) fn target(&self) -> (&JobRef, Option<u64>) {
        (&self.job, None)
    }

    controls!("array");

    /// How many items there are.
    pub fn len(&self) -> usize {
        self.job.spec().len as usize
    }

    /// Whether there are no items. Such an array is complete.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The item at `index`, if there is one.
    pub fn get(&self, index: usize) -> Option<Job<R>> {
        (index < self.len()).then(|| Job::new(self.job.clone(), index as u64))
    }

    /// How many items are in each state.
    pub fn counts(&self) -> Result<Counts> {
        self.job.counts()
    }

    /// Each item's state, in order. It costs far less than asking each item.
    pub fn states(&self) -> Result<Vec<State>> {
        let runs = self.job.states()?.into_iter();
        Ok(runs.flat_map(|(items, state)| std::iter::repeat_n(state, items)).collect())
    }

    /// Each item's input as JSON, in order. For a command it is its [`input`](crate::Command::input),
    /// or else its words; for a closure of [`submit_all`](crate::Executor::submit_all) it is null.
    /// A map over results has the inputs of its parents.
    pub fn inputs(&self) -> impl Iterator<Item = Result<Value>> + use<R> {
        let (job, mut next) = (self.job.clone(), 0);
        let pages = std::iter::from_fn(move || {
            let page = (next < job.spec().len).then(|| job.inputs(next))?;
            let page = page.unwrap_or_else(|error| vec![Err(error.into())]);
            next += page.len() as u64;
            Some(page)
        });
        pages.flatten().map(|input| Ok(input?))
    }

    /// Restarts the items that have failed or were cancelled, with `options` on top of those that
    /// they had, and returns how many that is. They go on from their checkpoints. A pruned item stays so.
    pub fn restart_failed(&self, options: Options) -> Result<usize> {
        let failed = self.job.failed_items()?;
        let count = failed.len() as usize;
        self.job.restart(failed, options.into()).map(|()| count)
    }
}

impl<R: DeserializeOwned> Array<R> {
    /// Each item's result, in order. It waits for each as it is asked for, and keeps none.
    pub fn results(&self) -> Results<R> {
        self.job.warn_if_stale(None);
        Results(ResultWait::new(vec![(self.job.clone(), None)], WaitGoal::Results { rank: 0 }))
    }

    /// Each item's index and result, as the items finish.
    pub fn as_completed(&self) -> Completions<R> {
        self.job.warn_if_stale(None);
        Completions(ResultWait::new(vec![(self.job.clone(), None)], WaitGoal::ResultsInAnyOrder))
    }

    /// [`as_completed`](Self::as_completed) as a `Stream`, for any runtime.
    pub fn stream(&self) -> ResultStream<R> {
        self.as_completed().into_stream()
    }
}

impl<R> Clone for Array<R> {
    fn clone(&self) -> Self {
        Self::new(self.job.clone())
    }
}

impl<R> fmt::Debug for Array<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Array").field("id", &self.id()).field("len", &self.len()).finish()
    }
}

impl<R> From<&Array<R>> for JobId {
    fn from(array: &Array<R>) -> Self {
        array.id()
    }
}
