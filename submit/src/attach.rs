//! Finding the jobs that are in a folder, and bringing many of them up to date together.

use std::fmt;

use sendoff_job::lookup;
use sendoff_store::{JobId, Result, bail};

use crate::{
    Array, Executor, Handle, Job,
    job_ref::{self, JobRef},
};

impl Executor {
    /// The handle of a job or an item in this folder, by its [`JobId`] or that id's text.
    ///
    /// Any build of any program can attach, whichever back end the job is on. Whether the result
    /// decodes as `R` shows when it is read.
    ///
    /// ```
    /// # sendoff::init();
    /// # let folder = tempfile::tempdir()?;
    /// # let executor = sendoff::Executor::inline(&folder)?;
    /// let id = executor.submit(sendoff::task!(|_| Ok(12_u32)))?.id().to_string();
    /// assert_eq!(executor.attach::<u32>(&id)?.result()?, 12);
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the folder has no such job, or the id is that of a whole array.
    pub fn attach<R>(&self, id: impl fmt::Display) -> Result<Job<R>> {
        let id: JobId = id.to_string().parse()?;
        let job = self.target().open(id)?;
        match id.index() {
            Some(index) => Ok(Job::new(job, index)),
            None => Job::whole(job),
        }
    }

    /// The handle of an array in this folder. A single job is an array of one.
    ///
    /// ```
    /// # sendoff::init();
    /// # let folder = tempfile::tempdir()?;
    /// # let executor = sendoff::Executor::inline(&folder)?;
    /// let id = executor.map(0..3, sendoff::task!(|_, n: u32| Ok(n + 1)))?.id();
    /// assert_eq!(executor.attach_array::<u32>(id)?.len(), 3);
    /// assert_eq!(executor.attach::<u32>(id.item(2))?.result()?, 3);
    /// assert!(executor.attach_array::<u32>(id.item(2)).is_err());
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the folder has no such job, or the id is that of an item.
    pub fn attach_array<R>(&self, id: impl fmt::Display) -> Result<Array<R>> {
        let id: JobId = id.to_string().parse()?;
        // If this were allowed, a cancel that was meant for the item would reach all the others.
        if id.index().is_some() {
            bail!("{id} is an item; use attach, or name the whole array, {}", id.whole());
        }
        self.target().open(id).map(Array::new)
    }

    /// The folder's jobs and arrays, newest first. They are read as the iterator advances.
    pub fn jobs(&self) -> impl Iterator<Item = Result<Handle>> + use<> {
        let target = self.target();
        let local = target.agent.is_none().then(|| lookup::newest_first(self.folder.clone(), ""));
        let local = local.into_iter().flatten().map(|job| Ok(JobRef::Local(job?.into())));
        local.chain(target.remote_jobs()).map(|job| Ok(Handle::new(job?, None)))
    }

    /// The job that `text` stands for: its id, its key, the start of its id, its name (the newest
    /// with that name), or its scheduler's id. Any of the first four may end in `_INDEX`.
    ///
    /// ```
    /// # sendoff::init();
    /// # let folder = tempfile::tempdir()?;
    /// # let executor = sendoff::Executor::inline(&folder)?;
    /// executor.submit(sendoff::task!(|_| Ok([1, 2])).key("pair"))?;
    /// let sendoff::Handle::Job(job) = executor.find("pair")? else { panic!("it is no array") };
    /// assert_eq!(job.result()?.to_string(), "[1,2]");
    /// # anyhow::Ok(())
    /// ```
    pub fn find(&self, text: &str) -> Result<Handle> {
        if text.is_empty() {
            bail!("the job's id is empty; give its id, key or name");
        }
        self.target().find(text).map(|(job, item)| Handle::new(job, item))
    }

    /// Asks each scheduler once about all of `jobs`, which are this executor's,
    /// and records what has become of them.
    ///
    /// Call it before reading the [`state`](Handle::state) or [`info`](Handle::info) of many jobs:
    /// those then cost no query of their own, and a job that its scheduler has forgotten has ended.
    ///
    /// # Errors
    ///
    /// If a scheduler did not answer. Its jobs keep their last known states.
    pub fn refresh(&self, jobs: &[Handle]) -> Result<()> {
        job_ref::refresh(jobs.iter().map(Handle::target))
    }
}
