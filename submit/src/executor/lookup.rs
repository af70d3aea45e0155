//! Finding the jobs that are in a folder, and bringing many of them up to date together.

use std::fmt;

use sendoff_job::StoredJob;
use sendoff_store::error;

use crate::{
    Array, Executor, Handle, Job, JobId, Result, handle,
    link::Link,
    ssh::{Errand, Site},
};

impl Executor {
    fn open(&self, id: JobId) -> Result<Link> {
        self.site().map_or_else(
            || StoredJob::open(&self.folder, id).map(std::sync::Arc::new).map(Link::Here),
            |site| site.open(id),
        )
    }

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
        let link = self.open(id)?;
        match id.index() {
            Some(index) => Ok(Job::new(link, index)),
            None => Job::whole(link),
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
        // Or a cancel that was meant for the item would reach all the others.
        if id.index().is_some() {
            return Err(error::invalid(format!(
                "{id} is an item; use attach, or name the whole array, {}",
                id.whole()
            )));
        }
        self.open(id).map(Array::new)
    }

    /// The folder's jobs and arrays, newest first. They are read as the iterator advances.
    pub fn jobs(&self) -> impl Iterator<Item = Result<Handle>> + use<> {
        let here =
            self.settings.login.is_none().then(|| handle::newest_first(self.folder.clone(), ""));
        here.into_iter().flatten().chain(self.site().into_iter().flat_map(Site::jobs))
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
            return Err(error::invalid("the job's id is empty; give its id, key or name"));
        }
        self.site().map_or_else(|| handle::find(&self.folder, text), |site| site.find(text))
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
        let (mut here, mut there) = (Vec::new(), Vec::new());
        for (link, item) in jobs.iter().map(Handle::target) {
            match link {
                Link::Here(core) => here.push((core.clone(), item)),
                Link::There(job) => there.push((job.spec.id, item)),
            }
        }
        let site = self.site().filter(|_| !there.is_empty());
        StoredJob::refresh(&here).and(site.map_or(Ok(()), |site| site.ask(Errand::Refresh(there))))
    }
}
