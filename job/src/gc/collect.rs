//! Removing the garbage that a survey has found.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use sendoff_store::{
    Folder, JobId, Result, Trash,
    files::{self, children},
    snapshots::{self, StoredSnapshot},
};
use serde::{Deserialize, Serialize};

use super::survey::{ABANDONED_AFTER, GcPlan, Survey, measure};
use crate::StoredJob;

/// What `Executor::gc` removed, or what `Executor::garbage` would.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Garbage {
    /// Finished jobs and arrays, with their results, checkpoints and logs.
    pub jobs: Vec<JobId>,
    /// Jobs whose submitter died before it had written them.
    pub abandoned: Vec<JobId>,
    /// Keys whose jobs are gone.
    pub keys: Vec<String>,
    /// Copies of programs, with their libraries, that no remaining job runs.
    pub snapshots: Vec<PathBuf>,
    /// The size of all these files.
    pub bytes: u64,
    /// How many jobs and arrays remain.
    pub kept: u64,
}

/// Removes what is garbage and has not changed for `age`; with `is_dry`, only says what that is.
pub fn collect(folder: &Folder, age: Duration, is_dry: bool) -> Result<Garbage> {
    if !files::exists(folder.root())? {
        return Ok(Garbage::default());
    }
    let mut survey = Survey::new(folder, age);
    let plan = survey.plan()?;
    if is_dry {
        return plan.carry_out(folder, |_| Ok(true));
    }
    let trash = Trash::new(folder)?;
    let marked: HashSet<PathBuf> = plan.paths(folder).collect();
    marked.iter().try_for_each(|path| trash.mark(path))?;
    // Whoever wrote down a need before the marks is seen now, and whoever does so later unmarks.
    let plan = if marked.is_empty() { plan } else { survey.plan()? };
    let garbage =
        plan.carry_out(folder, |path| Ok(marked.contains(path) && trash.remove(path)?))?;
    trash.empty()?;
    tidy(folder, survey.now)?;
    Ok(garbage)
}

/// Removes one job that nothing names, if it has finished and left the queue, and says whether it did.
pub fn remove(folder: &Folder, id: JobId) -> Result<bool> {
    let (survey, job) = (Survey::new(folder, Duration::ZERO), StoredJob::open(folder, id)?);
    let Some(jobs) = survey.last_jobs(&job)? else { return Ok(false) };
    let jobs = jobs.into_iter().map(|queued| (id, queued)).collect();
    match survey.still_queued(job.spec.backend, jobs).is_empty() {
        true => folder.remove(id).map(|()| true),
        false => Ok(false),
    }
}

impl GcPlan {
    fn paths(&self, folder: &Folder) -> impl Iterator<Item = PathBuf> {
        let ids = self.jobs.iter().map(|(id, _)| id).chain(&self.abandoned);
        let records = self.keys.iter().flatten().map(|(path, _)| path);
        let snapshots = self.snapshots.iter().flat_map(StoredSnapshot::paths);
        ids.map(|id| folder.job_dir(*id)).chain(records.chain(snapshots).cloned())
    }

    fn carry_out(self, folder: &Folder, remove: impl Fn(&Path) -> Result<bool>) -> Result<Garbage> {
        let mut garbage = Garbage { kept: self.kept, ..Default::default() };
        let mut bytes = 0;
        let mut remove = |path: &Path| {
            let size = measure(path).0;
            remove(path).inspect(|is_removed| bytes += if *is_removed { size } else { 0 })
        };
        // A job that was unmarked keeps what it names, which is why the newest go first.
        let mut needed = HashSet::new();
        for (id, needs) in self.jobs {
            if !needed.contains(&id.to_string()) && remove(&folder.job_dir(id))? {
                garbage.jobs.push(id);
            } else if folder.has_job(id)? {
                garbage.kept += 1;
                needed.extend(needs);
            }
        }
        for id in self.abandoned {
            if remove(&folder.job_dir(id))? {
                garbage.abandoned.push(id);
            }
        }
        let removed: HashSet<JobId> = garbage.jobs.iter().copied().collect();
        for chain in self.keys {
            let mut freed = None;
            // A gap in a key's records would hide those after it.
            for (path, record) in chain {
                let is_stale = removed.contains(&record.job) || !folder.has_job(record.job)?;
                if !is_stale || !remove(&path)? {
                    break;
                }
                freed = Some(record.key);
            }
            garbage.keys.extend(freed);
        }
        for snapshot in self.snapshots {
            let mut paths = snapshot.paths();
            // Whoever spares the launcher spares the directory, even a build that knows of none.
            if let Some(first) = paths.next()
                && !needed.contains(&snapshots::name_of(first))
                && remove(first)?
            {
                garbage.snapshots.push(first.clone());
                paths.try_for_each(|path| remove(path).map(drop))?;
            }
        }
        Ok(Garbage { bytes, ..garbage })
    }
}

/// Removes what killed processes left, and empty shards, which would slow listings.
fn tidy(folder: &Folder, now: SystemTime) -> Result<()> {
    let is_abandoned = |path: &PathBuf| {
        now.duration_since(measure(path).1).is_ok_and(|idle| idle >= ABANDONED_AFTER)
    };
    for trash in children(&Trash::home(folder)).filter(is_abandoned) {
        let _ = fs::remove_dir_all(trash);
    }
    for log in folder.cache_logs().filter(|log| is_abandoned(&log.dir().to_owned())) {
        for number in log.numbers()? {
            if log
                .job(number)
                .ok()
                .flatten()
                .is_some_and(|id| files::exists(&folder.job_dir(id)).is_ok_and(|is| !is))
            {
                files::remove(&log.path(number))?;
            }
        }
        let _ = fs::remove_dir(log.dir());
    }
    let dirs = folder.stored_snapshots()?.into_iter().filter_map(|snapshot| snapshot.dir);
    let dirs =
        dirs.flat_map(|dir| [dir.join(snapshots::LIBRARIES), dir]).chain([folder.snapshots()]);
    let unfinished = dirs.flat_map(|dir| children(&dir)).filter(|path| files::is_pending(path));
    unfinished.filter(is_abandoned).for_each(|path| drop(fs::remove_file(path)));
    folder.remove_empty_shards()
}
