//! Results as they become ready: one engine behind iterators, streams and futures.

use std::{
    collections::VecDeque,
    fmt,
    marker::PhantomData,
    ops::Range,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker, ready},
};

use sendoff_job::{Encoded, Waiting};
use sendoff_store::lock;
use serde::de::DeserializeOwned;

use crate::{
    Error, Job, Result,
    link::Link,
    watcher::{self, Watch},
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
    Completions(Feed::of_jobs(jobs))
}

struct Source {
    link: Link,
    /// What its item is reported as, if not by its index.
    position: Option<usize>,
}

/// What is still awaited, shared with the watcher.
struct Scan {
    /// For each source, spans whose items are reported in order.
    awaited: Vec<Vec<Range<u64>>>,
    found: VecDeque<(usize, Range<u64>, Option<Error>)>,
}

impl Scan {
    /// Moves the items that have an outcome to `found`, and says whether any are there.
    fn run(&mut self, sources: &[Source]) -> bool {
        for (at, spans) in
            self.awaited.iter_mut().enumerate().filter(|(_, spans)| !spans.is_empty())
        {
            match sources[at].link.first_unfinished(spans) {
                Ok(firsts) => {
                    for (span, first) in
                        spans.iter_mut().zip(firsts).filter(|(span, first)| span.start < *first)
                    {
                        self.found.push_back((
                            at,
                            std::mem::replace(&mut span.start, first)..first,
                            None,
                        ));
                    }
                    spans.retain(|span| !span.is_empty());
                }
                Err(error) => {
                    self.found.extend(spans.drain(..).map(|span| (at, span, Some(error.clone()))))
                }
            }
        }
        !self.found.is_empty()
    }
}

pub(crate) struct Feed<R> {
    sources: Arc<[Source]>,
    scan: Arc<Mutex<Scan>>,
    /// Outcomes that have been read and not yet given out: their source, and the first one's item.
    read: (usize, u64, VecDeque<Result<Encoded>>),
    left: usize,
    watch: Option<Watch>,
    waiting: Vec<Option<Waiting>>,
    result: PhantomData<fn() -> R>,
}

impl<R: DeserializeOwned> Feed<R> {
    fn new(parts: impl IntoIterator<Item = (Source, Vec<Range<u64>>)>) -> Self {
        let (sources, awaited): (Vec<_>, Vec<Vec<_>>) = parts.into_iter().unzip();
        let left = awaited.iter().flatten().map(|span| (span.end - span.start) as usize).sum();
        let scan = Arc::new(Mutex::new(Scan { awaited, found: VecDeque::new() }));
        Self {
            sources: sources.into(),
            scan,
            read: Default::default(),
            left,
            watch: None,
            waiting: Vec::new(),
            result: PhantomData,
        }
    }

    pub fn in_order(link: &Link) -> Self {
        Self::new([(Source { link: link.clone(), position: None }, vec![link.items(None)])])
    }

    pub fn as_completed(link: &Link) -> Self {
        let strides = link.strides().unwrap_or_else(|_| vec![link.items(None)]);
        Self::new([(Source { link: link.clone(), position: None }, strides)])
    }

    pub fn of_jobs(jobs: impl IntoIterator<Item: AsRef<Job<R>>>) -> Self {
        Self::new(jobs.into_iter().enumerate().map(|(position, job)| {
            let (link, item) = job.as_ref().target();
            (Source { link: link.clone(), position: Some(position) }, vec![link.items(item)])
        }))
    }

    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<(usize, Result<R>)>> {
        while self.left > 0 {
            let (at, item, outcomes) = &mut self.read;
            if let Some(outcome) = outcomes.pop_front() {
                let Source { link, position } = &self.sources[*at];
                let next = (position.unwrap_or(*item as usize), link.decode(*item, outcome));
                (*item, self.left) = (*item + 1, self.left - 1);
                return Poll::Ready(Some(next));
            }
            if let Some(watch) = &mut self.watch {
                ready!(Pin::new(watch).poll(context));
                self.watch = None;
            }
            self.read_on();
        }
        self.waiting.clear();
        Poll::Ready(None)
    }

    /// Reads the next outcomes, or else starts to watch for some.
    fn read_on(&mut self) {
        let mut scan = lock(&self.scan);
        // Once it waits, all looking is the watcher's, which keeps it within a share of the CPU.
        if scan.found.is_empty() && self.waiting.is_empty() {
            scan.run(&self.sources);
        }
        let Some((at, span, error)) = scan.found.pop_front() else {
            drop(scan);
            if self.waiting.is_empty() {
                self.waiting =
                    self.sources.iter().map(|source| source.link.begin_waiting()).collect();
            }
            let (scan, sources) = (self.scan.clone(), self.sources.clone());
            self.watch = Some(Watch::new(move || lock(&scan).run(&sources)));
            return;
        };
        let outcomes = match &error {
            Some(error) => vec![Err(error.clone())],
            None => self.sources[at].link.outcomes(span.clone(), 0),
        };
        let rest = span.start + outcomes.len() as u64..span.end;
        if outcomes.is_empty() {
            // It has been restarted since it was found, so it and all after it are awaited again.
            let end = scan.awaited[at].iter().position(|later| later.start == span.end);
            let end = end.map_or(span.end, |later| scan.awaited[at].remove(later).end);
            scan.awaited[at].push(span.start..end);
        } else if !rest.is_empty() {
            scan.found.push_front((at, rest, error));
        }
        self.read = (at, span.start, outcomes.into());
    }

    fn next_blocking(&mut self) -> Option<(usize, Result<R>)> {
        match self.poll_next(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(next) => next,
            Poll::Pending => {
                watcher::block_on(std::future::poll_fn(|context| self.poll_next(context)))
            }
        }
    }
}

/// An array's results in order, from [`Array::results`](crate::Array::results).
#[must_use = "an iterator does nothing until it is consumed"]
pub struct Results<R>(pub(crate) Feed<R>);

/// Results in the order in which they became ready, each with its index.
#[must_use = "an iterator does nothing until it is consumed"]
pub struct Completions<R>(pub(crate) Feed<R>);

/// [`Completions`] as a [`Stream`](futures_core::Stream).
#[must_use = "a stream does nothing until it is polled"]
pub struct ResultStream<R>(Feed<R>);

impl<R> Completions<R> {
    /// The same results, for async code.
    pub fn into_stream(self) -> ResultStream<R> {
        ResultStream(self.0)
    }
}

impl<R: DeserializeOwned> Iterator for Results<R> {
    type Item = Result<R>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next_blocking().map(|(_, result)| result)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.left, Some(self.0.left))
    }
}

impl<R: DeserializeOwned> Iterator for Completions<R> {
    type Item = (usize, Result<R>);

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next_blocking()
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
