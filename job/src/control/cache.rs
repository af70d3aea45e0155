//! Deciding which items of a new job are reused under its cache, and claiming the others.
//!
//! The decision goes into a draft of the description, and then the job takes the next number in the
//! cache's log. If another has taken that, it decides again. Whoever finds a job in the log makes
//! its draft its description, so a submitter that dies at any point holds nobody up.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::{Duration, Instant},
};

use sendoff_store::{
    CacheLog, Codec, ErrorKind, FinalState, Fingerprint, Folder, ItemMap, JobDir, JobId,
    PendingFile, Result, Selection, files, info, sealed, warn,
};

use crate::{
    Batch, JobSpec, StoredJob, origins::Share, spec::read_with_options, submit::check_job_count,
};

/// How long a submission waits for items that have been cancelled to end, so that it can run them again.
const WAIT_FOR_CANCELLED: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// An item of one of the earlier jobs, by that job's position among them.
type Earlier = (u32, u64);

/// What the cache has of the new job's items.
struct Findings {
    /// The first item that has each fingerprint.
    wanted: HashMap<Fingerprint, u64>,
    jobs: Vec<JobId>,
    reused: Vec<Option<Earlier>>,
    /// For each earlier job, the items that have failed there, with their indices there.
    failed: Vec<(JobId, Vec<(u64, u64)>)>,
}

impl Findings {
    fn new(fingerprints: &[Fingerprint]) -> Self {
        let mut wanted = HashMap::with_capacity(fingerprints.len());
        for (item, fingerprint) in (0..).zip(fingerprints) {
            if let Entry::Vacant(first) = wanted.entry(*fingerprint) {
                first.insert(item);
            }
        }
        Self {
            wanted,
            jobs: Vec::new(),
            reused: vec![None; fingerprints.len()],
            failed: Vec::new(),
        }
    }

    /// Takes in an earlier job. The newest come first.
    fn add(&mut self, job: &StoredJob) -> Result<()> {
        let fingerprints = Fingerprint::read_all(&job.paths.fingerprints(), job.spec.len)?;
        let ours = |theirs: u64| self.wanted.get(fingerprints.get(theirs as usize)?).copied();
        let is_open = |item: u64| self.reused[item as usize].is_none();
        let own = &job.storage.files().own;
        let shared: Selection =
            own.iter().filter(|theirs| ours(*theirs).is_some_and(is_open)).collect();
        if shared.is_empty() {
            return Ok(());
        }
        let share = Share::own(job, shared.spans().collect());
        settle(&share)?;
        let has_failed = |_, state| {
            Ok(matches!(state, Err(_) | Ok(Some(FinalState::Failed | FinalState::Cancelled))))
        };
        let (failed, stale) = (share.select(has_failed)?, job.stale_items(&share.theirs)?);
        let with_folders = (job.is_array() && !failed.is_empty())
            .then(|| job.paths.items_with_folders(job.spec.len));
        let (with_folders, mut resumed) = (with_folders.transpose()?, Vec::new());
        for theirs in shared.iter().filter(|theirs| !stale.contains(*theirs)) {
            let Some(item) = ours(theirs) else { continue };
            if !failed.contains(theirs) {
                self.reused[item as usize] = Some((self.jobs.len() as u32, theirs));
            } else if with_folders.as_ref().is_none_or(|begun| begun.contains(&theirs))
                && job.has_saved(theirs).unwrap_or(false)
            {
                resumed.push((item, theirs));
            }
        }
        self.jobs.push(job.spec.id);
        self.failed.push((job.spec.id, resumed));
        Ok(())
    }

    /// Where each item of the job `id` is computed, and the items that it computes itself.
    fn origins(&self, id: JobId, fingerprints: &[Fingerprint]) -> (ItemMap, Selection) {
        let (mut map, mut own) = (ItemMap::default(), Selection::default());
        let has_repeats = self.wanted.len() < fingerprints.len();
        for (item, fingerprint) in (0..).zip(fingerprints) {
            let first = if has_repeats { self.wanted[fingerprint] } else { item };
            match self.reused[first as usize] {
                Some((job, theirs)) => map.push(item, self.jobs[job as usize], theirs),
                None => map.push(item, id, first),
            }
            if first == item && self.reused[item as usize].is_none() {
                own.push(item);
            }
        }
        (map, own)
    }

    /// The saved states that `own` items go on from, newest first.
    fn resumed(&mut self, own: &Selection) -> Vec<ItemMap> {
        let map_of = |(job, items): &mut (JobId, Vec<(u64, u64)>)| {
            let mut map = ItemMap::default();
            items.sort_unstable();
            for (item, theirs) in items.iter().filter(|(item, _)| own.contains(*item)) {
                map.push(*item, *job, *theirs);
            }
            map
        };
        self.failed.iter_mut().map(map_of).filter(|map| !map.is_empty()).collect()
    }
}

/// Brings the items up to date, so that what has not finished is under way.
fn settle(share: &Share) -> Result<()> {
    let (job, began, mut has_told) = (share.origin, Instant::now(), false);
    while !share.has_finished()? {
        job.complete_submission()?;
        let seen = job.observe_each(job.storage.units_for(&share.theirs)?.iter(), false);
        let mut views = seen.iter().flatten().map(|seen| &seen.view);
        let ours = share.their_items();
        let is_stopping = views.any(|view| view.stop_marker().is_some() && !view.is_finished())
            || job.storage.being_cancelled()?.into_iter().any(|item| ours.contains(item));
        if !is_stopping || began.elapsed() > WAIT_FOR_CANCELLED {
            break;
        }
        if !std::mem::replace(&mut has_told, true) {
            info!("job {} is being cancelled; waiting until it has saved and ended", job.spec.id);
        }
        std::thread::sleep((began.elapsed() / 4).clamp(FIRST_PAUSE, LONGEST_PAUSE));
    }
    Ok(())
}

impl StoredJob {
    fn has_saved(&self, item: u64) -> Result<bool> {
        let (unit, generation) = self.latest_checkpoints(item)?;
        Ok(self.has_state(item)? || files::exists(&unit.metrics(generation))?)
    }

    /// Whether the item has a checkpoint, or files in its folder.
    pub(super) fn has_state(&self, item: u64) -> Result<bool> {
        let (unit, generation) = self.latest_checkpoints(item)?;
        Ok(unit.checkpoints(generation).newest()?.is_some()
            || files::children(&unit.work_dir(generation)).next().is_some())
    }

    /// The job that a cache's record names, unless it has been removed.
    fn of_record(folder: &Folder, id: JobId) -> Result<Option<Self>> {
        if !folder.has_job(id)?
            && let Some(spec) = read_with_options(&JobDir::at(&folder.job_dir(id)).draft())?
        {
            Self::new(folder, spec).describe()?;
        }
        folder.has_job(id)?.then(|| Self::open(folder, id)).transpose()
    }

    /// Gives this new job as it is with what its cache has. `given` is what `resume_from` has for it.
    pub(super) fn with_cache(self, name: &str, log: &CacheLog, given: &ItemMap) -> Result<Self> {
        let (folder, id) = (&self.folder, self.spec.id);
        if let Some(array) = self.input_array()? {
            Fingerprint::write_all(
                &self.paths.fingerprints(),
                &Vec::from_iter(array.identities(None)?),
            )?;
        }
        let fingerprints = Fingerprint::read_all(&self.paths.fingerprints(), self.spec.len)?;
        loop {
            let (numbers, mut findings) = (log.numbers()?, Findings::new(&fingerprints));
            for number in &numbers {
                let earlier = log
                    .job(*number)
                    .and_then(|job| job.map_or(Ok(None), |job| Self::of_record(folder, job)));
                let added = match earlier {
                    // An agent died after it had come this far.
                    Ok(Some(job)) if job.spec.id == id => return Ok(job),
                    Ok(Some(job)) => {
                        findings.add(&job).or_else(|why| match folder.has_job(job.spec.id)? {
                            true => Err(why),
                            false => Ok(()),
                        })
                    }
                    other => other.map(drop),
                };
                match added {
                    Err(why) if why.kind() == ErrorKind::NotFound => {}
                    Err(why) if why.kind() == ErrorKind::Data => {
                        warn!("the cache {name:?} has lost some items: {why}")
                    }
                    added => added?,
                }
            }
            let job = self.drafted(&mut findings, &fingerprints, given)?;
            // gc sees the draft from now on, and may have marked or removed these jobs before.
            let needed = Vec::from_iter(job.spec.reuses.iter().chain(&job.spec.resumes));
            folder.unmark(&Vec::from_iter(needed.iter().map(|id| folder.job_dir(**id))))?;
            let are_there =
                needed.iter().map(|id| folder.has_job(**id)).collect::<Result<Vec<_>>>()?;
            let (own, next) =
                (job.storage.files().own.len(), numbers.first().map_or(1, |last| last + 1));
            if !are_there.contains(&false) && (own == 0 || log.claim(next, name, id)?) {
                return Ok(job);
            }
        }
    }

    fn drafted(
        &self,
        findings: &mut Findings,
        fingerprints: &[Fingerprint],
        given: &ItemMap,
    ) -> Result<Self> {
        let (id, (origins, own)) = (self.spec.id, findings.origins(self.spec.id, fingerprints));
        check_job_count(Batch::units_to_run(&own, &self.spec.options).len(), &self.spec.options)?;
        let resumed = findings.resumed(&own);
        let mut spec = JobSpec {
            reuses: origins.jobs.iter().copied().filter(|job| *job != id).collect(),
            resumes: self.write_resumed(&Vec::from_iter(resumed.iter().chain([given])))?,
            computed: Some(own).filter(|own| own.len() < self.spec.len),
            ..self.spec.clone()
        };
        if spec.computed.is_some() {
            sealed::write(&self.paths.reused(), Codec::MessagePack, &origins)?;
        }
        spec.format = spec.format_needed();
        PendingFile::json(&self.paths.draft(), &spec)?.replace()?;
        Ok(Self::new(&self.folder, spec))
    }
}
