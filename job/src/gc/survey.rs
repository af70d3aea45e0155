//! Deciding what is garbage. Whatever is in doubt stays.

use std::{
    collections::{HashMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use nix::unistd::geteuid;
use sendoff_backend::{BackendKind, Phase, Queued};
use sendoff_store::{
    ErrorKind, Folder, JobDir, JobId, KeyRecord, Result, err,
    files::{self, children, name_of},
    local_queue,
    snapshots::{self, StoredSnapshot},
};

use crate::{
    StoredJob,
    dependencies::named_jobs,
    state::{has_left_queue, status_in},
};

/// What is half written may be left alone for this long by a process that still means to finish it.
pub(super) const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);
/// For so long after its outcome a job may still run its teardown, or be started once more.
const MAY_LINGER: Duration = Duration::from_secs(24 * 3600);
/// How long to wait for jobs that have their outcome to leave the queue.
const WAIT_FOR_QUEUE: Duration = Duration::from_secs(10);

/// The ids and the snapshots' names that a job depends on.
type Referenced = Vec<String>;

#[derive(Default)]
pub(super) struct GcPlan {
    /// Newest first.
    pub jobs: Vec<(JobId, Referenced)>,
    pub abandoned: Vec<JobId>,
    /// The last records of each key, from its end.
    pub keys: Vec<Vec<(PathBuf, KeyRecord)>>,
    pub snapshots: Vec<StoredSnapshot>,
    pub kept: u64,
}

pub(super) struct Survey<'a> {
    folder: &'a Folder,
    age: Duration,
    /// By the clock that dates the folder's files, so that no host's clock matters.
    pub now: SystemTime,
    patience_ends: Instant,
}

impl<'a> Survey<'a> {
    pub fn new(folder: &'a Folder, age: Duration) -> Self {
        Self { folder, age, now: SystemTime::now(), patience_ends: Instant::now() + WAIT_FOR_QUEUE }
    }

    fn idle(&self, changed: SystemTime) -> Duration {
        self.now.duration_since(changed).unwrap_or_default()
    }

    /// Whether it is this user's to remove, and old enough.
    fn is_due(&self, path: &Path) -> bool {
        files::metadata(path).ok().flatten().is_some_and(|found| {
            (geteuid().is_root() || geteuid().as_raw() == found.uid())
                && found.modified().is_ok_and(|changed| self.idle(changed) >= self.age)
        })
    }

    pub fn plan(&mut self) -> Result<GcPlan> {
        // A user who cannot write the folder can only make a dry run, for which this host's clock will do.
        self.now = self.folder.now().unwrap_or(self.now);

        let (mut plan, mut needed) = (GcPlan::default(), HashSet::new());
        let (mut finished, mut recent) = (Vec::new(), HashMap::<BackendKind, Vec<_>>::new());
        let mut origins = HashMap::new();
        for ids in self.folder.ids("") {
            for id in ids? {
                let dir = JobDir::at(&self.folder.job_dir(id));
                if !dir.is_described()? {
                    let is_idle = || self.idle(measure(dir.path()).1) >= ABANDONED_AFTER;
                    match self.is_due(dir.path()) && is_idle() {
                        true => plan.abandoned.push(id),
                        // The description may have taken the draft's place meanwhile.
                        false => needed.extend(
                            [words_in(&dir.draft())?, words_in(&dir.description())?].concat(),
                        ),
                    }
                    continue;
                }
                plan.kept += 1;
                let judged = StoredJob::open(self.folder, id)
                    .inspect(|job| _ = origins.insert(id.to_string(), job.spec.reuses.clone()))
                    .and_then(|job| Ok((job.needs()?, self.last_jobs(&job)?, job.spec.backend)));
                match judged {
                    Ok((needs, None, _)) => needed.extend(needs),
                    Ok((needs, Some(queued), kind)) => {
                        recent.entry(kind).or_default().extend(queued.into_iter().map(|q| (id, q)));
                        finished.push((id, needs));
                    }
                    Err(error) if error.kind() == ErrorKind::NotFound => plan.kept -= 1,
                    Err(error) => {
                        sendoff_store::warn!("keeping job {id}: {error}");
                        let batches = dir.later_batches()?;
                        let batches = batches.iter().map(|name| dir.batch_description(name));
                        for path in batches.chain([dir.description()]) {
                            needed.extend(words_in(&path)?);
                        }
                    }
                }
            }
        }
        let busy: HashSet<JobId> =
            recent.into_iter().flat_map(|(kind, jobs)| self.still_queued(kind, jobs)).collect();
        let staying = finished.extract_if(.., |(id, _)| busy.contains(id));
        needed.extend(staying.flat_map(|(_, needs)| needs));

        // A job is of no use without those that have computed its items. One of them may reuse others too.
        let mut unvisited = Vec::from_iter(needed.iter().cloned());
        while let Some(id) = unvisited.pop() {
            let others = origins.remove(&id).into_iter().flatten().map(|id| id.to_string());
            unvisited.extend(others.filter(|other| needed.insert(other.clone())));
        }
        // A job that stays only because another names it keeps its snapshot, but no further jobs:
        // otherwise a chain that goes on would never lose its beginning.
        let staying: Vec<_> =
            finished.extract_if(.., |(id, _)| needed.contains(&id.to_string())).collect();
        needed.extend(staying.into_iter().flat_map(|(_, needs)| needs));
        plan.kept -= finished.len() as u64;
        plan.keys = self.stale_keys(&finished.iter().map(|(id, _)| *id).collect())?;
        plan.snapshots = self.unused_snapshots(needed)?;
        Ok(GcPlan { jobs: finished, ..plan })
    }

    /// `None` unless the job finished long enough ago; then its scheduler jobs that may linger.
    pub fn last_jobs(&self, job: &StoredJob) -> Result<Option<Vec<Queued>>> {
        let has_finished = || match job.has_finished(None) {
            // An origin has been removed, and the job's own units are looked at below.
            Err(error) if error.kind() == ErrorKind::NotFound && job.spec.computed.is_some() => {
                Ok(true)
            }
            has_finished => has_finished,
        };
        if !self.is_due(job.dir()) || !has_finished()? {
            return Ok(None);
        }
        let mut lingering = Vec::new();
        for index in job.storage.units()?.iter() {
            let view = job.read_unit(index)?;
            // Committing an outcome dates the unit's folder.
            let changed = files::metadata(view.unit.dir())?.and_then(|found| found.modified().ok());
            let idle = self.idle(changed.unwrap_or(SystemTime::UNIX_EPOCH));
            if idle < self.age || !view.is_finished() && job.storage.item_of(index).is_some() {
                return Ok(None);
            }
            // A packed map's items can all be done before a worker has its own outcome.
            if (idle < MAY_LINGER || !view.is_finished()) && job.spec.backend != BackendKind::Inline
            {
                lingering.extend(job.queued(&view)?);
            }
        }
        Ok(Some(lingering))
    }

    /// Those that the scheduler does not say have ended.
    pub fn still_queued(&self, kind: BackendKind, mut jobs: Vec<(JobId, Queued)>) -> Vec<JobId> {
        let (backend, mut pause) = (kind.backend(self.folder), Duration::from_millis(100));
        while !jobs.is_empty() {
            let queued: Vec<Queued> = jobs.iter().map(|(_, queued)| queued.clone()).collect();
            let reports = backend.query(&queued, true).unwrap_or_else(|error| {
                sendoff_store::warn!("keeping the {kind} jobs that ended in the last day: {error}");
                Vec::new()
            });
            let is_ending =
                reports.iter().filter_map(status_in).any(|it| it.phase == Phase::Active);
            let mut reports = reports.into_iter();
            jobs.retain(|_| !reports.next().is_some_and(|report| has_left_queue(&report)));
            if !is_ending || Instant::now() + pause > self.patience_ends {
                break;
            }
            std::thread::sleep(pause);
            pause *= 2;
        }
        jobs.into_iter().map(|(id, _)| id).collect()
    }

    fn stale_keys(&self, leaving: &HashSet<JobId>) -> Result<Vec<Vec<(PathBuf, KeyRecord)>>> {
        let mut stale = Vec::new();
        for records in self.folder.key_records() {
            let mut tail = Vec::new();
            for path in records {
                let Ok(Some(record)) = files::read_json::<KeyRecord>(&path) else { break };
                let is_gone = leaving.contains(&record.job)
                    || self.is_due(&path) && !self.folder.has_job(record.job)?;
                if !is_gone {
                    break;
                }
                tail.push((path, record));
            }
            stale.push(tail);
        }
        Ok(stale)
    }

    fn unused_snapshots(&self, mut needed: HashSet<String>) -> Result<Vec<StoredSnapshot>> {
        // Other folders may share it, and their jobs cannot be seen from here.
        if self.folder.snapshots().is_symlink() {
            return Ok(Vec::new());
        }
        for spec in local_queue::job_specs(self.folder) {
            needed.extend(words_in(&spec)?);
        }
        // A job monitor, an alarm or an agent outlives the job whose snapshot it runs.
        #[allow(clippy::disallowed_methods, reason = "it is about this host's own processes")]
        let identity =
            |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        let programs = children(Path::new("/proc")).map(|process| process.join("exe"));
        let running: HashSet<_> = programs.filter_map(|program| identity(&program)).collect();
        let mut unused = self.folder.stored_snapshots()?;
        unused.retain(|snapshot| {
            let Some(path) = snapshot.paths().next() else { return false };
            // A directory without its launcher may still be being written.
            let is_written =
                || snapshot.file.is_some() || self.idle(measure(path).1) >= ABANDONED_AFTER;
            let is_running = || {
                let program = snapshot.program().and_then(|program| identity(&program));
                program.is_some_and(|file| running.contains(&file))
            };
            !needed.contains(&snapshots::name_of(path))
                && self.is_due(path)
                && is_written()
                && !is_running()
        });
        Ok(unused)
    }
}

/// The bytes in a tree, and when any of it last changed. Links are not followed.
pub(super) fn measure(path: &Path) -> (u64, SystemTime) {
    let (mut bytes, mut changed, mut unvisited) =
        (0, SystemTime::UNIX_EPOCH, vec![path.to_owned()]);
    while let Some(path) = unvisited.pop() {
        let Ok(Some(found)) = files::metadata(&path) else { continue };
        changed = found.modified().map_or(changed, |time| time.max(changed));
        match found.is_dir() {
            true => unvisited.extend(children(&path)),
            false => bytes += found.size(),
        }
    }
    (bytes, changed)
}

/// All words of a file. They include every id and snapshot that it names, whatever its format.
fn words_in(path: &Path) -> Result<Vec<String>> {
    let unknown = |why| err!(Io, "cannot learn which jobs and snapshots are needed: {why}");
    let bytes = files::read(path).map_err(unknown)?.unwrap_or_default();
    let words = bytes.split(|byte| !byte.is_ascii_alphanumeric());
    Ok(words.map(|word| String::from_utf8_lossy(word).into_owned()).collect())
}

impl StoredJob {
    /// What it needs to run, now or after a restart.
    fn needs(&self) -> Result<Referenced> {
        let mut ids: Vec<JobId> = named_jobs(&self.spec, &self.spec.options).collect();
        for name in self.paths.later_batches()? {
            ids.extend(named_jobs(&self.spec, &self.batch(&name)?.options));
        }
        Ok(ids.iter().map(JobId::to_string).chain([name_of(&self.spec.program.path)]).collect())
    }
}
