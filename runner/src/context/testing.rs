//! A context for unit tests.

use std::{fmt, ops::Deref, sync::Arc};

use sendoff_backend::Settings;
use sendoff_job::{JobSpec, StoredJob};
use sendoff_store::{Folder, IoContext, Metrics, Result, Unit, files, metrics};
use tempfile::TempDir;

use super::{Context, Shared};
use crate::wire::TaskSetup;

/// A [`Context`] for a unit test. It needs no job folder, no scheduler and no `init`.
///
/// Checkpoints are encoded as in a job, and are removed with the last attempt's context.
///
/// ```
/// # use sendoff_runner::{Context, TestContext};
/// fn count(ctx: &Context) -> anyhow::Result<u32> {
///     let mut step = ctx.restore()?.unwrap_or(0);
///     while step < 5 {
///         step += 1;
///         ctx.report([("step", step)])?;
///         ctx.checkpoint(&step)?;
///     }
///     Ok(step)
/// }
///
/// let first = TestContext::new()?.interrupt_at(3);
/// assert!(count(&first).is_err());
/// let second = first.next_attempt()?;
/// assert_eq!(second.restore()?, Some(3));
/// assert_eq!((count(&second)?, second.metrics()?.len()), (5, 5));
/// # anyhow::Ok(())
/// ```
pub struct TestContext {
    context: Context,
    dir: TempDir,
}

impl TestContext {
    /// A first attempt of one rank, which nothing interrupts.
    pub fn new() -> Result<Self> {
        let dir = TempDir::with_prefix("sendoff-test-").doing("write in", &std::env::temp_dir())?;
        Self::of_attempt(dir, 1)
    }

    fn of_attempt(dir: TempDir, attempt: u32) -> Result<Self> {
        let job = Arc::new(StoredJob::new(&Folder::new(dir.path())?, JobSpec::of_no_job()));
        let setup = TaskSetup::alone(&job, 0, Settings::default(), attempt);
        let shared = Shared::new(job, setup, |_| {});
        shared.set_time_left(None);
        Ok(Self { context: Context::apart(&shared, Unit::at(dir.path().into())), dir })
    }

    /// Has the `n`-th call of [`checkpoint`](Context::checkpoint), from 1, save and stop as a preemption would.
    #[must_use = "use the context that is returned"]
    pub fn interrupt_at(self, n: u64) -> Self {
        self.context.shared.stop_at_checkpoint(n);
        self
    }

    /// The next attempt, which has this one's checkpoint, folder and metrics.
    pub fn next_attempt(self) -> Result<Self> {
        self.context.shared.flush_metrics()?;
        Self::of_attempt(self.dir, self.context.attempt + 1)
    }

    /// What all attempts have [reported](Context::report), as a job would have it.
    pub fn metrics(&self) -> Result<Vec<Metrics>> {
        self.context.shared.flush_metrics()?;
        let text = files::read(&self.context.unit().metrics(self.context.generation))?;
        Ok(metrics::records(&text.unwrap_or_default()).map(|(_, record)| record).collect())
    }
}

impl Deref for TestContext {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl fmt::Debug for TestContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TestContext").field(&self.context).finish()
    }
}
