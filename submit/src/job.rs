//! The handle of one job.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll},
};

use sendoff_job::{Event, Info, Paths, State};
use sendoff_store::{JobId, Metrics, Result, Stream, bail, err, metrics};
use serde::de::DeserializeOwned;

use crate::{
    controls::controls,
    job_ref::JobRef,
    wait::{ResultWait, WaitGoal},
};

/// A job, or an item of an array, whose result is an `R`.
///
/// Dropping it does nothing to the job. `job.await` is [`result`](Self::result) under any runtime.
/// A task can capture it, and then runs after it.
///
/// ```
/// # sendoff::init();
/// # let folder = tempfile::tempdir()?;
/// # let executor = sendoff::Executor::local(&folder)?;
/// use sendoff::{Options, State, task};
///
/// let job = executor.with(Options::new().hold(true)).submit(task!(|_| Ok(6 * 7)))?;
/// assert_eq!(job.state()?, State::Held);
/// job.release()?;
/// assert_eq!(job.result()?, 42);
/// # anyhow::Ok(())
/// ```
pub struct Job<R> {
    job: JobRef,
    index: u64,
    result: PhantomData<fn() -> R>,
}

impl<R> Job<R> {
    pub(crate) fn new(job: JobRef, index: u64) -> Self {
        Self { job, index, result: PhantomData }
    }

    pub(crate) fn whole(job: JobRef) -> Result<Self> {
        let id = job.id(None);
        match job.is_array() {
            true => {
                Err(err!("job {id} is an array; use attach_array, or name an item, as in {id}_0"))
            }
            false => Ok(Self::new(job, 0)),
        }
    }

    pub(crate) fn target(&self) -> (&JobRef, Option<u64>) {
        (&self.job, Some(self.index))
    }

    controls!("job");

    /// The scheduler's id for the job now, or for the worker that has claimed a packed item.
    ///
    /// It changes when the job is submitted again, and schedulers reuse their ids: keep [`id`](Self::id).
    pub fn scheduler_id(&self) -> Result<Option<String>> {
        self.job.scheduler_id(self.index)
    }

    /// Where the job's files are.
    pub fn paths(&self) -> Result<Paths> {
        self.job.paths(self.index)
    }

    /// What rank 0 has printed to standard output so far, in all attempts.
    pub fn stdout(&self) -> Result<String> {
        self.job.whole_log(self.index, Stream::Stdout)
    }

    /// What rank 0 has printed to standard error so far, in all attempts.
    pub fn stderr(&self) -> Result<String> {
        self.job.whole_log(self.index, Stream::Stderr)
    }

    /// Up to 1 MiB of a rank's log, from the byte `offset`. It is empty at the log's present end.
    pub fn read_log(&self, stream: Stream, rank: u32, offset: u64) -> Result<Vec<u8>> {
        Ok(self.job.read_log(self.index, stream, rank, offset)?.into_vec())
    }

    /// How many bytes a rank's log has so far.
    pub fn log_length(&self, stream: Stream, rank: u32) -> Result<u64> {
        self.job.log_length(self.index, stream, rank)
    }

    /// The records that the task has [reported](crate::Context::report) so far, in order.
    ///
    /// On a file server, those of a running job may be half a minute behind.
    pub fn metrics(&self) -> Result<Vec<Metrics>> {
        let mut text = Vec::new();
        while let more @ [_, ..] = &self.job.read_metrics(self.index, text.len() as u64)?[..] {
            text.extend(more);
        }
        Ok(metrics::records(&text).map(|(_, record)| record).collect())
    }

    /// Runs the job in the foreground, from its own build, input and checkpoint, and returns its exit code.
    ///
    /// `wrapper` goes before its program, as in `["gdb", "--args"]`, and may be empty. The job has its
    /// environment, directory and setup lines. What it saves goes to a temporary folder, so nothing of
    /// the job changes. With a [`login`](crate::Options::login), it runs on the login node.
    ///
    /// # Errors
    ///
    /// If the job has several ranks, or is a closure whose build is not in the folder or has no `debug`.
    pub fn debug(&self, wrapper: impl IntoIterator<Item: Into<String>>) -> Result<i32> {
        let wrapper = Vec::from_iter(wrapper.into_iter().map(Into::into));
        match &self.job {
            JobRef::Local(job) => sendoff_runner::debug::run(job, self.index, &wrapper),
            JobRef::Remote(job) => {
                let words = self.job.debugging_words(self.index, wrapper)?;
                crate::ssh::bootstrap::run_in_the_foreground(&job.agent.connection.login, &words)
            }
        }
    }
}

impl<R: DeserializeOwned> Job<R> {
    /// Waits for the job, and returns what rank 0 returned.
    ///
    /// # Errors
    ///
    /// If the job failed or was cancelled, when [`Error::failure`](crate::Error::failure) says why;
    /// or if the result is damaged or does not decode as an `R`.
    pub fn result(&self) -> Result<R> {
        ResultWait::one(&self.job, self.index, 0)
            .inspect(|_| self.job.warn_if_stale(Some(self.index)))
    }

    /// Waits for the job, and returns what each rank returned.
    pub fn results(&self) -> Result<Vec<R>> {
        let first = self.result()?;
        let rest = (1..self.job.ranks(self.index)?).map(|rank| {
            if !self.state()?.is_finished() {
                bail!("job {} was restarted while it was read", self.id());
            }
            ResultWait::one(&self.job, self.index, rank)
        });
        std::iter::once(Ok(first)).chain(rest).collect()
    }
}

/// What `job.await` waits on.
#[must_use = "a future does nothing until it is awaited"]
pub struct JobFuture<R>(ResultWait<R>);

impl<R: DeserializeOwned> Future for JobFuture<R> {
    type Output = Result<R>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        let again = || Err(err!("the job's future was polled after it had given its result"));
        self.0.poll_next(context).map(|next| next.map_or_else(again, |(_, result)| result))
    }
}

impl<R: DeserializeOwned> IntoFuture for &Job<R> {
    type Output = Result<R>;
    type IntoFuture = JobFuture<R>;

    fn into_future(self) -> JobFuture<R> {
        let jobs = vec![(self.job.clone(), Some(self.index))];
        JobFuture(ResultWait::new(jobs, WaitGoal::Results { rank: 0 }))
    }
}

impl<R: DeserializeOwned> IntoFuture for Job<R> {
    type Output = Result<R>;
    type IntoFuture = JobFuture<R>;

    fn into_future(self) -> JobFuture<R> {
        (&self).into_future()
    }
}

impl<R> Clone for Job<R> {
    fn clone(&self) -> Self {
        Self::new(self.job.clone(), self.index)
    }
}

impl<R> AsRef<Job<R>> for Job<R> {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl<R> fmt::Debug for Job<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Job").field(&self.id()).finish()
    }
}

impl<R> fmt::Debug for JobFuture<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobFuture").finish_non_exhaustive()
    }
}

impl<R> From<&Job<R>> for JobId {
    fn from(job: &Job<R>) -> Self {
        job.id()
    }
}
