//! Jobs that a job names: the *parents* that it runs after, and the array whose results it takes.

use std::{collections::HashSet, sync::Arc};

use sendoff_backend::{Control, SchedulerId, Settings};
use sendoff_store::{
    Failure, FinalState, Folder, JobId, Result, Selection, bail, err, files, warn,
};

use crate::{
    JobSpec, StoredJob, UnitView,
    items::{Spans, only},
};

/// What the folder says of the jobs that one must run after.
#[derive(Debug, PartialEq, Eq)]
pub enum Parents {
    Done,
    Failed(Failure),
    /// Some have no outcome. These are their scheduler jobs, of which there may be none yet.
    Unfinished(Vec<SchedulerId>),
}

/// Is given the units of a parent before their outcomes are read.
pub(crate) type Before<'a> = &'a dyn Fn(&StoredJob, &Selection) -> Result<()>;

/// Each parent, and whether it has to complete.
pub(crate) fn parent_ids(options: &Settings) -> impl Iterator<Item = (JobId, bool)> {
    let strict = options.after.iter().flatten().map(|id| (*id, true));
    strict.chain(options.after_any.iter().flatten().map(|id| (*id, false)))
}

/// Every whole job that a job names, when it has these settings.
pub(crate) fn named_jobs(spec: &JobSpec, options: &Settings) -> impl Iterator<Item = JobId> {
    let by_options = parent_ids(options).map(|(id, _)| id).chain(options.resume_from);
    let others = spec.reuses.iter().chain(&spec.resumes).chain(&spec.each_result).copied();
    by_options.chain(others).map(|id| id.whole())
}

/// Refuses parents that could never be waited for.
pub(crate) fn check_parents(folder: &Folder, spec: &JobSpec, options: &Settings) -> Result<()> {
    for id in parent_ids(options).map(|(id, _)| id).chain(spec.each_result) {
        let parent = StoredJob::open(folder, id)?;
        if id.whole() == spec.id {
            bail!("job {id} cannot run after itself");
        }
        for share in parent.shares_of(id.index())? {
            let (theirs, ours) = (share.origin.spec.backend, spec.backend);
            if theirs != ours && !share.has_finished()? {
                bail!(
                    "a {ours} job cannot be queued behind {id}, a {theirs} job; wait for that one first"
                );
            }
        }
    }
    Ok(())
}

impl StoredJob {
    /// Keeps a running `gc` from this job and from what it needs under `options`. The folder must
    /// already show the job as unfinished. An error means that the job itself has been removed.
    pub(crate) fn keep_from_gc(&self, options: &Settings) -> Result<()> {
        let own = [self.dir().to_owned(), self.spec.program.path.clone()];
        let others = named_jobs(&self.spec, options).map(|id| self.folder.job_dir(id));
        self.folder.unmark(&others.chain(own).collect::<Vec<_>>())?;
        // gc moves the job's folder whole, and this host may still find it by its old name.
        let is_there = files::exists(self.dir())?;
        // Writing a record makes the job's folder anew, so that the folder is there says nothing.
        if is_there && (files::exists(&self.paths.task())? || files::exists(&self.paths.inputs())?)
        {
            return Ok(());
        }
        Err(err!(NotFound, "job {} has just been removed by gc; submit it again", self.spec.id))
    }

    /// The array whose results are this job's inputs, if it is a map over results.
    pub fn input_array(&self) -> Result<Option<&Arc<StoredJob>>> {
        if let Some(id) = self.spec.each_result.filter(|_| self.input_array.get().is_none()) {
            let parent = Self::open(&self.folder, id)?;
            self.input_array.get_or_init(|| parent.into());
        }
        Ok(self.input_array.get())
    }

    /// Fails those of these queued units that need one of `parents`, if it did not complete.
    ///
    /// They would find that out when they start, but another parent may keep them from starting.
    pub(crate) fn fail_if_parent_failed(
        &self,
        units: &[u64],
        parents: &HashSet<JobId>,
    ) -> Result<()> {
        let (mut failed, restart_count) = (HashSet::new(), self.paths.restart_count()?);
        for &id in parents {
            let has_failed = !self.folder.has_job(id)? || {
                let tally = StoredJob::open(&self.folder, id)?.tally(id.index())?;
                tally.failed + tally.cancelled > 0
            };
            failed.extend(has_failed.then_some(id));
        }
        let mut doomed = Vec::new();
        for &index in units.iter().filter(|_| !failed.is_empty()) {
            let view = self.read_unit(index)?;
            let needed = self.settings(&view)?.after.unwrap_or_default();
            let parent = needed.into_iter().find(|id| failed.contains(id));
            doomed.extend(parent.map(|parent| (view, Failure::Dependency { parent })));
        }
        self.end_unstarted(doomed, restart_count)
    }

    /// Gives each unit its failure and takes it out of the queue, unless it has begun or ended.
    /// `restart_count` is the job's from before the parents were read.
    pub(crate) fn end_unstarted(
        &self,
        units: Vec<(UnitView, Failure)>,
        restart_count: usize,
    ) -> Result<()> {
        let mut ended = Vec::new();
        for (view, failure) in units {
            if view.attempt_of_run()?.is_none()
                && !view.is_finished()
                && view.stop_marker().is_none()
                // The unit may have been restarted meanwhile, after its parent was.
                && self.paths.restart_count()? == restart_count
            {
                self.commit(&view, Some(failure))?;
                ended.push(view);
            }
        }
        if let Err(error) = self.tell_scheduler(&ended, &Control::Cancel) {
            warn!("job {} has failed, but is still in the queue: {error}", self.spec.id);
        }
        Ok(())
    }

    /// How the parents stand, by the folder alone.
    pub(crate) fn read_parents(&self, options: &Settings, before: Before) -> Result<Parents> {
        let (mut jobs, mut are_done) = (HashSet::new(), true);
        for (id, must_complete) in parent_ids(options) {
            let failed = Parents::Failed(Failure::Dependency { parent: id });
            match self.folder.has_job(id)? {
                true => {}
                false if must_complete => return Ok(failed),
                false => continue,
            }
            let parent = StoredJob::open(&self.folder, id)?;
            let unfinished = self.jobs_to_wait_for(&parent, &[parent.items(id.index())], before)?;
            if must_complete
                && let tally = parent.tally(id.index())?
                && tally.failed + tally.cancelled > 0
            {
                return Ok(failed);
            }
            are_done &= unfinished.is_none();
            jobs.extend(unfinished.into_iter().flatten());
        }
        Ok(if are_done { Parents::Done } else { Parents::Unfinished(jobs.into_iter().collect()) })
    }

    /// In a map over results, how an item's own parent stands.
    pub(crate) fn read_own_parent(&self, item: u64, before: Before) -> Result<Parents> {
        let Some(array) = self.input_array()? else { return Ok(Parents::Done) };
        if let Some(jobs) = self.jobs_to_wait_for(array, &only(item), before)? {
            return Ok(Parents::Unfinished(jobs.into_iter().collect()));
        }
        let mut parents = Parents::Unfinished(Vec::new());
        array.select(&only(item), |_, state| {
            parents = match state? {
                None => Parents::Unfinished(Vec::new()),
                Some(state) => {
                    array.failure_of_child(item, state).map_or(Parents::Done, Parents::Failed)
                }
            };
            Ok(false)
        })?;
        Ok(parents)
    }

    /// What becomes of the item that takes this item's result, unless it can run.
    pub(crate) fn failure_of_child(&self, item: u64, state: FinalState) -> Option<Failure> {
        match state {
            FinalState::Completed => None,
            FinalState::Pruned => Some(Failure::Pruned),
            _ => Some(Failure::Dependency { parent: self.item_id(item) }),
        }
    }

    /// The scheduler jobs that may run a parent's unfinished items; `None` if there are no such items.
    pub(crate) fn jobs_to_wait_for(
        &self,
        parent: &StoredJob,
        items: Spans,
        before: Before,
    ) -> Result<Option<HashSet<SchedulerId>>> {
        let mut jobs = None::<HashSet<_>>;
        for share in parent.shares(items)? {
            let (origin, units) = (share.origin, share.origin.storage.units_for(&share.theirs)?);
            if share.has_finished()? {
                continue;
            }
            before(origin, &units)?;
            if share.has_finished()? {
                continue;
            }
            let jobs = jobs.get_or_insert_default();
            for index in units.iter().filter(|_| origin.spec.backend == self.spec.backend) {
                let view = origin.read_unit(index)?;
                if let Some(job) = origin.scheduler_job(&view)?.filter(|_| !view.is_finished()) {
                    // One id stands for a whole array, which keeps the scheduler's list short.
                    jobs.insert(job.array.filter(|_| units.len() > 1).unwrap_or(job.queued.id));
                }
            }
        }
        Ok(jobs)
    }
}
