//! Clearing out a folder.

use std::time::Duration;

use sendoff_job::gc;
use sendoff_store::Folder;

use crate::{Executor, Garbage, Result, ssh::Errand};

impl Executor {
    /// Removes the jobs that finished more than `older_than` ago, on any back end, with their results.
    ///
    /// Keys and snapshots that no remaining job has go too, and so do jobs that were left half
    /// written for a day. A job stays while a newer or unfinished one names it in `after`, `after_any`
    /// or `resume_from`, while its scheduler may still run it, and if its files cannot be read. Other
    /// processes may submit, restart and collect meanwhile.
    ///
    /// ```
    /// # sendoff::init();
    /// # let folder = tempfile::tempdir()?;
    /// # let executor = sendoff::Executor::local(&folder)?;
    /// let month = std::time::Duration::from_secs(30 * 24 * 3600);
    /// let job = executor.command(["true"])?;
    /// job.wait()?;
    /// assert_eq!(executor.gc(month)?.kept, 1);
    /// # anyhow::Ok(())
    /// ```
    pub fn gc(&self, older_than: Duration) -> Result<Garbage> {
        self.collect(older_than, false)
    }

    /// What [`gc`](Self::gc) would remove. Nothing is changed.
    pub fn garbage(&self, older_than: Duration) -> Result<Garbage> {
        self.collect(older_than, true)
    }

    pub(crate) fn collect(&self, age: Duration, is_dry: bool) -> Result<Garbage> {
        match self.site() {
            Some(site) => site.ask(Errand::Collect { age, is_dry }),
            None => gc::collect(&Folder::new(self.folder())?, age, is_dry),
        }
    }
}
