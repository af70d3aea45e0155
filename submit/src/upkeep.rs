//! Checking a site, and clearing out a folder.

use std::time::Duration;

use sendoff_backend::{Finding, finding::problem};
use sendoff_job::Garbage;
use sendoff_store::Result;

use crate::Executor;

impl Executor {
    /// Checks whether jobs with this executor's options can run, and says what to change.
    ///
    /// It asks the scheduler about itself and tries the folder. Then, unless `probe` is `None` or a
    /// problem has been found, it submits a job that does nothing, to see that the nodes share the
    /// folder and can run this program. It waits that long for the job, and then removes it.
    ///
    /// ```
    /// # sendoff::init();
    /// # let folder = tempfile::tempdir()?;
    /// # let executor = sendoff::Executor::local(&folder)?;
    /// let findings = executor.doctor(Some(std::time::Duration::from_secs(120)));
    /// assert!(findings.iter().all(|finding| finding.severity != sendoff::Severity::Problem));
    /// # anyhow::Ok(())
    /// ```
    pub fn doctor(&self, probe: Option<Duration>) -> Vec<Finding> {
        let target = self.target();
        target.doctor(probe).unwrap_or_else(|error| {
            let check = if target.agent.is_some() { "login" } else { "folder" };
            vec![problem(check, error.to_string(), "correct that, and run the doctor again")]
        })
    }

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
        self.target().gc(older_than, false)
    }

    /// What [`gc`](Self::gc) would remove. Nothing is changed.
    pub fn garbage(&self, older_than: Duration) -> Result<Garbage> {
        self.target().gc(older_than, true)
    }
}
