//! Bringing many handles up to date together.

use crate::{Executor, Handle, Result, core::Core, link::Link, ssh::Errand};

impl Executor {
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
        Core::refresh(&here).and(site.map_or(Ok(()), |site| site.ask(Errand::Refresh(there))))
    }
}
