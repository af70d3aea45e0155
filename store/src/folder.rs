//! The top of the folder: where jobs and keys are.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    io::ErrorKind::{AlreadyExists, NotFound},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use crate::{
    Error, IoContext, JobId, PendingFile, Result, Turns, bail, err, failpoint,
    files::{self, RUNNABLE},
    id,
    job_dir::DESCRIPTION,
};

/// A folder of jobs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Folder {
    root: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct KeyRecord {
    pub key: String,
    pub job: JobId,
}

impl Folder {
    /// Names a folder, which is made when the first job is written.
    pub fn new(path: &Path) -> Result<Self> {
        // Nodes often share a path that is a link to different mounts, so links stay unresolved.
        let root: PathBuf =
            std::path::absolute(path).doing("find the folder", path)?.components().collect();
        if root.to_str().is_none_or(|text| text.contains(char::is_control)) {
            bail!("the folder {root:?} has a control character or is not UTF-8; choose another");
        }
        files::register(&root);
        Ok(Self { root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Ids start with the time, so these shards hold about an hour's and four seconds' jobs.
    pub fn job_dir(&self, id: JobId) -> PathBuf {
        let id = id.whole().to_string();
        self.root.join(format!("jobs/{}/{}/{id}", &id[..4], &id[4..6]))
    }

    pub fn has_job(&self, id: JobId) -> Result<bool> {
        files::exists(&self.job_dir(id).join(DESCRIPTION))
    }

    pub fn no_such_job(&self, id: JobId) -> Error {
        let (id, root) = (id.whole(), self.root.display());
        err!(NotFound, "there is no job {id} in {root}; is it the right folder?")
    }

    /// Takes a new id by making its folder.
    pub fn reserve(&self) -> Result<JobId> {
        loop {
            let id = id::generate();
            let dir = self.job_dir(id);
            files::make_dir(dir.parent().unwrap_or(&self.root))?;
            failpoint::step();
            match DirBuilder::new().mode(RUNNABLE).create(&dir) {
                // gc removes empty shards.
                Err(cause) if matches!(cause.kind(), AlreadyExists | NotFound) => {}
                made => return made.map(|()| id).doing("create the folder", &dir),
            }
        }
    }

    /// Removes a job, its description first, so that nobody opens half of one.
    pub fn remove(&self, id: JobId) -> Result<()> {
        let dir = self.job_dir(id);
        files::remove(&dir.join(DESCRIPTION))?;
        failpoint::step();
        fs::remove_dir_all(&dir).doing("remove", &dir)
    }

    /// The ids that start with `prefix`, newest first, in groups that are four seconds apart.
    /// A job that is still being written is among them.
    pub fn ids(&self, prefix: &str) -> impl Iterator<Item = Result<Vec<JobId>>> + Send + use<> {
        let prefix = prefix.to_owned();
        let mut unvisited = vec![(self.root.join("jobs"), String::new())];
        std::iter::from_fn(move || {
            loop {
                let (dir, letters) = unvisited.pop()?;
                let mut names = match files::list(&dir) {
                    Ok(names) => names,
                    Err(error) => return Some(Err(error)),
                };
                names.sort_unstable();
                if letters.len() == 6 {
                    let wanted = names.iter().rev().filter(|name| name.starts_with(&prefix));
                    return Some(Ok(wanted.filter_map(|name| name.parse().ok()).collect()));
                }
                let width = if letters.is_empty() { 4 } else { 2 };
                for name in names.iter().filter(|name| name.len() == width) {
                    let letters = format!("{letters}{name}");
                    if letters.starts_with(&prefix) || prefix.starts_with(&letters) {
                        unvisited.push((dir.join(name), letters));
                    }
                }
            }
        })
    }

    /// Removes the empty shards, which would slow listings, except this hour's, which are in use.
    pub fn remove_empty_shards(&self) -> Result<()> {
        let (jobs, present) = (self.root.join("jobs"), id::generate().to_string());
        let is_past = |hour: &&String| hour.len() == 4 && hour[..] < present[..4];
        for hour in files::list(&jobs)?.iter().filter(is_past) {
            files::children(&jobs.join(hour)).for_each(|shard| drop(fs::remove_dir(shard)));
            let _ = fs::remove_dir(jobs.join(hour));
        }
        Ok(())
    }

    /// The time by the clock that dates the folder's files, or `None` if it cannot be written.
    pub fn now(&self) -> Option<SystemTime> {
        let stamp = PendingFile::new(&self.root.join("now"), files::SECRET).ok()?;
        stamp.file().metadata().ok()?.modified().ok()
    }

    /// The paths of each key's records, newest first.
    pub fn key_records(&self) -> Vec<Vec<PathBuf>> {
        let mut keys = BTreeMap::<String, BTreeMap<u64, PathBuf>>::new();
        let shards = files::children(&self.root.join("keys"));
        for path in shards.flat_map(|shard| files::children(&shard)) {
            if let [hash, number, "json"] = files::name_of(&path).split('.').collect::<Vec<_>>()[..]
                && let Ok(number) = number.parse()
            {
                keys.entry(hash.to_owned()).or_default().insert(number, path);
            }
        }
        keys.into_values().map(|records| records.into_values().rev().collect()).collect()
    }

    /// The job that has this key.
    pub fn keyed(&self, key: &str) -> Result<Option<JobId>> {
        self.walk_key(key, None)
    }

    /// Gives the key to `job` unless another has it, and returns the one that has it now.
    pub fn claim_key(&self, key: &str, job: JobId) -> Result<JobId> {
        Ok(self.walk_key(key, Some(job))?.unwrap_or(job))
    }

    /// A key's record is never replaced: when its job has been removed, the next number counts.
    fn walk_key(&self, key: &str, claimant: Option<JobId>) -> Result<Option<JobId>> {
        let hash = blake3::hash(key.as_bytes()).to_hex();
        let path_of =
            |number| self.root.join(format!("keys/{}/{}.{number}.json", &hash[..2], &hash[..32]));
        for number in 1_u64.. {
            let path = path_of(number);
            let holder = match (files::read_json::<KeyRecord>(&path)?, claimant) {
                (Some(record), _) => record.job,
                (None, None) => break,
                (None, Some(job))
                    if files::claim_json(&path, &KeyRecord { key: key.into(), job })? =>
                {
                    // gc may have removed a record that this walk has passed, and left a gap.
                    self.unmark(&(1..=number).map(path_of).collect::<Vec<_>>())?;
                    return self.walk_key(key, claimant);
                }
                (None, Some(_)) => files::expect_json::<KeyRecord>(&path)?.job,
            };
            if Some(holder) == claimant || self.has_job(holder)? {
                return Ok(Some(holder));
            }
        }
        Ok(None)
    }

    /// Where the supervisors of all jobs share the call that has this name.
    pub fn turns(&self, call: &str) -> Turns {
        Turns(self.root.join("turns").join(call))
    }

    /// The file that marks a unit whose scheduler job is being stopped, until it has been seen to.
    pub fn interrupted_marker(&self, job: JobId, unit: u64) -> PathBuf {
        self.root.join(format!("interrupted/{job}.{unit}"))
    }

    /// The units that have such a marker, by job.
    pub fn interrupted(&self) -> Result<BTreeMap<JobId, Vec<u64>>> {
        let mut jobs = BTreeMap::<JobId, Vec<u64>>::new();
        for name in files::list(&self.root.join("interrupted"))? {
            if let Some((job, unit)) = name.split_once('.')
                && let (Ok(job), Ok(unit)) = (job.parse(), unit.parse())
            {
                jobs.entry(job).or_default().push(unit);
            }
        }
        Ok(jobs)
    }

    /// Whether it is on a file server, and not on a disk of this host's own.
    pub fn is_shared(&self) -> bool {
        files::Mount::of(&self.root).is_shared()
    }
}
