//! Deciding what is garbage. Whatever is in doubt stays.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use nix::unistd::geteuid;
use sendoff_backend::{BackendKind, Phase, Queued, Report, Status};
use sendoff_store::{
    ErrorKind, Folder, JobId, Result,
    error::Doing,
    files,
    folder::{DESCRIPTION, KeyRecord},
};

use super::{ABANDONED_AFTER, children, measure, name_of, named};
use crate::StoredJob;

/// For so long after its outcome a job may still run its teardown, or be started once more.
const AFTERMATH: Duration = Duration::from_secs(24 * 3600);
/// How long to wait for jobs that have their outcome to leave the queue.
const WINDING_DOWN: Duration = Duration::from_secs(10);

/// The ids and the snapshots' names that a job depends on.
type Needs = Vec<String>;

#[derive(Default)]
pub(super) struct Plan {
    /// Newest first.
    pub jobs: Vec<(JobId, Needs)>,
    pub abandoned: Vec<JobId>,
    /// The last records of each key, from its end.
    pub keys: Vec<Vec<(PathBuf, KeyRecord)>>,
    pub snapshots: Vec<PathBuf>,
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
        Self { folder, age, now: SystemTime::now(), patience_ends: Instant::now() + WINDING_DOWN }
    }

    fn idle(&self, changed: SystemTime) -> Duration {
        self.now.duration_since(changed).unwrap_or_default()
    }

    /// Whether it is this user's to remove, and old enough.
    fn is_due(&self, path: &Path) -> bool {
        fs::symlink_metadata(path).is_ok_and(|found| {
            (geteuid().is_root() || geteuid().as_raw() == found.uid())
                && found.modified().is_ok_and(|changed| self.idle(changed) >= self.age)
        })
    }

    pub fn plan(&mut self) -> Result<Plan> {
        // Who cannot write the folder can only make a dry run, for which this host's clock will do.
        let stamp = files::PendingFile::new(&self.folder.root().join("now"), files::SECRET).ok();
        let now = stamp.and_then(|stamp| stamp.file().metadata().ok()?.modified().ok());
        self.now = now.unwrap_or(self.now);

        let (mut plan, mut needed) = (Plan::default(), HashSet::new());
        let (mut finished, mut recent) = (Vec::new(), HashMap::<BackendKind, Vec<_>>::new());
        for ids in self.folder.ids("") {
            for id in ids? {
                let dir = self.folder.job_dir(id);
                // Listed, since an NFS client may remember that the description was missing.
                if !files::list(&dir)?.iter().any(|name| name == DESCRIPTION) {
                    if self.is_due(&dir) && self.idle(measure(&dir).1) >= ABANDONED_AFTER {
                        plan.abandoned.push(id);
                    }
                    continue;
                }
                plan.kept += 1;
                let judged = StoredJob::open(self.folder, id)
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
                        let batches =
                            children(&dir.join("batches")).map(|dir| dir.join("batch.json"));
                        for path in batches.chain([dir.join(DESCRIPTION)]) {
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

        // A job that stays only because another names it keeps its snapshot, but no further jobs:
        // otherwise a chain that goes on would never lose its beginning.
        let staying: Vec<_> =
            finished.extract_if(.., |(id, _)| needed.contains(&id.to_string())).collect();
        needed.extend(staying.into_iter().flat_map(|(_, needs)| needs));
        plan.kept -= finished.len() as u64;
        plan.keys = self.stale_keys(&finished.iter().map(|(id, _)| *id).collect())?;
        plan.snapshots = self.unused_snapshots(needed)?;
        Ok(Plan { jobs: finished, ..plan })
    }

    /// `None` unless the job finished long enough ago; then its scheduler jobs that may linger.
    pub fn last_jobs(&self, job: &StoredJob) -> Result<Option<Vec<Queued>>> {
        let all = 0..job.spec.len;
        if !self.is_due(job.dir()) || job.scan_unfinished(&[all])? != [job.spec.len] {
            return Ok(None);
        }
        let mut lingering = Vec::new();
        for index in 0..job.unit_count()? {
            let view = job.read_unit(index)?;
            // Committing an outcome dates the unit's folder.
            let changed = fs::metadata(view.unit.dir()).and_then(|found| found.modified());
            let idle = self.idle(changed.unwrap_or(SystemTime::UNIX_EPOCH));
            if idle < self.age || !view.is_finished() && !job.is_packed() {
                return Ok(None);
            }
            // A packed map's items can all be done before a worker has its own outcome.
            if (idle < AFTERMATH || !view.is_finished()) && job.spec.backend != BackendKind::Inline
            {
                lingering.extend(job.scheduler_job(&view)?.map(|place| place.queued));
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
            let is_ending = reports
                .iter()
                .any(|report| matches!(report, Report::Known(Status { phase: Phase::Active, .. })));
            let mut reports = reports.into_iter();
            jobs.retain(|_| {
                let report = reports.next();
                !matches!(
                    report,
                    Some(Report::Gone | Report::Known(Status { phase: Phase::Ended(_), .. }))
                )
            });
            if !is_ending || Instant::now() + pause > self.patience_ends {
                break;
            }
            std::thread::sleep(pause);
            pause *= 2;
        }
        jobs.into_iter().map(|(id, _)| id).collect()
    }

    fn stale_keys(&self, leaving: &HashSet<JobId>) -> Result<Vec<Vec<(PathBuf, KeyRecord)>>> {
        let mut chains = BTreeMap::<String, BTreeMap<u64, PathBuf>>::new();
        for path in children(&self.folder.root().join("keys")).flat_map(|shard| children(&shard)) {
            if let [hash, number, "json"] = name_of(&path).split('.').collect::<Vec<_>>()[..]
                && let Ok(number) = number.parse()
            {
                chains.entry(hash.to_owned()).or_default().insert(number, path);
            }
        }
        let mut stale = Vec::new();
        for chain in chains.into_values() {
            let mut tail = Vec::new();
            for path in chain.into_values().rev() {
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

    fn unused_snapshots(&self, mut needed: HashSet<String>) -> Result<Vec<PathBuf>> {
        let dir = self.folder.snapshots();
        // Other folders may share it, and their jobs cannot be seen from here.
        if dir.is_symlink() {
            return Ok(Vec::new());
        }
        for host in children(&self.folder.root().join("local")) {
            for queued in children(&host.join("jobs")) {
                needed.extend(words_in(&queued)?);
            }
        }
        // A shepherd, an alarm or an agent outlives the job whose snapshot it runs.
        let identity =
            |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        let running: HashSet<_> = children(Path::new("/proc"))
            .filter_map(|process| identity(&process.join("exe")))
            .collect();
        let is_hash = |name: &str| name.len() == 32 && name.bytes().all(|b| b.is_ascii_hexdigit());
        let names = files::list(&dir)?.into_iter();
        Ok(names
            .filter(|name| is_hash(name) && !needed.contains(name))
            .map(|name| dir.join(name))
            .filter(|path| {
                self.is_due(path) && identity(path).is_some_and(|it| !running.contains(&it))
            })
            .collect())
    }
}

/// Among them is every id and snapshot that the file names, whatever its format.
fn words_in(path: &Path) -> Result<Vec<String>> {
    let bytes = match fs::read(path) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        read => read.doing("learn which jobs and snapshots are needed by", path)?,
    };
    let words = bytes.split(|byte| !byte.is_ascii_alphanumeric());
    Ok(words.map(|word| String::from_utf8_lossy(word).into_owned()).collect())
}

impl StoredJob {
    /// What it needs to run, now or after a restart.
    fn needs(&self) -> Result<Needs> {
        let mut ids: Vec<JobId> = named(&self.spec.options).collect();
        for name in files::list(&self.dir.join("batches"))? {
            // One that is still being written has not begun to hold on to anything.
            if files::list(&self.batch_path(&name, ""))?.iter().any(|file| file == "batch.json") {
                ids.extend(named(&self.batch(&name)?.options));
            }
        }
        Ok(ids.iter().map(JobId::to_string).chain([name_of(&self.spec.program.path)]).collect())
    }
}
