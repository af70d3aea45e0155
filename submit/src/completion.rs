//! The iterators and the stream that give results as they become ready.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use sendoff_store::Result;
use serde::de::DeserializeOwned;

use crate::{
    Job,
    wait::{ResultWait, WaitGoal},
};

/// Each job's position in `jobs` and its result, as the jobs finish.
///
/// The jobs may be from different executors. It takes handles or references to them.
///
/// ```
/// # sendoff::init();
/// # let folder = tempfile::tempdir()?;
/// # let executor = sendoff::Executor::inline(&folder)?;
/// let jobs = [2, 3].map(|n: u32| executor.submit(sendoff::task!([n], |_| Ok(n * n))).unwrap());
/// for (position, result) in sendoff::as_completed(&jobs) {
///     assert_eq!(result?, [4, 9][position]);
/// }
/// # anyhow::Ok(())
/// ```
pub fn as_completed<R: DeserializeOwned>(
    jobs: impl IntoIterator<Item: AsRef<Job<R>>>,
) -> Completions<R> {
    let jobs = jobs.into_iter().map(|job| {
        let (job, item) = job.as_ref().target();
        (job.clone(), item)
    });
    Completions(ResultWait::new(jobs.collect(), WaitGoal::Results { rank: 0 }))
}

/// An array's results in order, from [`Array::results`](crate::Array::results).
#[must_use = "an iterator does nothing until it is consumed"]
pub struct Results<R>(pub(crate) ResultWait<R>);

/// Results in the order in which they became ready, each with its index.
#[must_use = "an iterator does nothing until it is consumed"]
pub struct Completions<R>(pub(crate) ResultWait<R>);

/// [`Completions`] as a [`Stream`](futures_core::Stream).
#[must_use = "a stream does nothing until it is polled"]
pub struct ResultStream<R>(ResultWait<R>);

impl<R> Completions<R> {
    /// The same results, for async code.
    pub fn into_stream(self) -> ResultStream<R> {
        ResultStream(self.0)
    }
}

impl<R: DeserializeOwned> Iterator for Results<R> {
    type Item = Result<R>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|(_, result)| result)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.left, Some(self.0.left))
    }
}

impl<R: DeserializeOwned> Iterator for Completions<R> {
    type Item = (usize, Result<R>);

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.left, Some(self.0.left))
    }
}

impl<R: DeserializeOwned> ExactSizeIterator for Results<R> {}
impl<R: DeserializeOwned> ExactSizeIterator for Completions<R> {}

impl<R: DeserializeOwned> futures_core::Stream for ResultStream<R> {
    type Item = (usize, Result<R>);

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next(context)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.left, Some(self.0.left))
    }
}

macro_rules! debug_with_what_is_left {
    ($($name:ident),*) => {$(
        impl<R> fmt::Debug for $name<R> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("left", &self.0.left).finish()
            }
        }
    )*};
}

debug_with_what_is_left!(Results, Completions, ResultStream);
