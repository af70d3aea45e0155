//! The job type: opening one, what it remembers, and the settings and outcomes of its units.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
    time::Instant,
};

use jiff::Timestamp;
use sendoff_backend::{Backend, Numbers, Queued, Report, Settings};
use sendoff_store::{
    Error, Failure, Folder, Hold, ItemMap, JobDir, JobId, Outcome, Result, Unit, bail, error,
    files, format,
    job_dir::{self, FIRST_BATCH},
    lock,
};

use crate::{
    Batch, JobSpec, UnitView,
    batch::Part,
    items::{self, Items, JobFiles},
    spec::read_with_options,
};

/// Where each item is computed, with the jobs of that map but the one that has it.
pub(crate) type Reused = (ItemMap, Vec<Option<Arc<StoredJob>>>);

pub struct StoredJob {
    pub folder: Folder,
    pub spec: JobSpec,
    pub backend: Arc<dyn Backend>,
    pub paths: JobDir,
    pub storage: Box<dyn Items>,
    /// The items' numbers, if the option `array` gives them some.
    pub numbers: Option<Numbers>,
    /// It is read when first needed.
    pub(crate) reused: OnceLock<Reused>,
    /// The same for the items' saved states, newest first.
    pub(crate) resumed: OnceLock<Vec<(ItemMap, Vec<StoredJob>)>>,
    /// The array whose results are its inputs.
    pub(crate) input_array: OnceLock<Arc<StoredJob>>,
    /// Batches and their receipts never change, so each is read once.
    batches: Mutex<HashMap<String, Arc<Batch>>>,
    pub(crate) parts: Mutex<HashMap<String, Vec<Arc<Part>>>>,
    /// Who is handing each batch to the scheduler, by the batch's name.
    pub(crate) senders: Mutex<HashMap<String, BatchSender>>,
    pub(crate) polling: Mutex<Polling>,
    /// The job's restart count, and the units that had finished or were waiting as of that count.
    pub(crate) resting_units: Mutex<(usize, HashMap<u64, RestingUnit>)>,
    /// When a fresh query last said nothing of one of its scheduler jobs.
    pub(crate) asked_in_vain: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BatchSender {
    /// A thread is sending it through this `StoredJob` now.
    Busy,
    /// One was, and may have left some of it unsent.
    Stopped,
    /// Its submitter may be alive, and has sent nothing beyond `position` since then.
    Elsewhere { position: u64, since: Instant },
}

/// A unit that need not be read again while its scheduler says the same of it.
pub(crate) type RestingUnit = (UnitView, Option<Queued>, Report);

/// What a job shares with the thread that asks its scheduler about it.
#[derive(Default)]
pub(crate) struct Polling {
    pub is_tracked: bool,
    pub waiters: usize,
    /// An error that keeps all unfinished items from getting an outcome.
    pub job_error: Option<Error>,
    /// Errors that keep single items from getting one.
    pub item_errors: BTreeMap<u64, Error>,
}

impl StoredJob {
    pub fn new(folder: &Folder, spec: JobSpec) -> Self {
        Self {
            folder: folder.clone(),
            backend: spec.backend.backend(folder),
            paths: JobDir::at(&folder.job_dir(spec.id)),
            storage: items::of(JobFiles::new(folder, &spec), spec.options.workers.is_some()),
            numbers: spec.options.array.as_ref().and_then(|text| text.parse().ok()),
            reused: Default::default(),
            resumed: Default::default(),
            input_array: Default::default(),
            batches: Default::default(),
            parts: Default::default(),
            senders: Default::default(),
            polling: Default::default(),
            resting_units: Default::default(),
            asked_in_vain: Default::default(),
            spec,
        }
    }

    /// Opens the job that `id` is, or is an item of.
    pub fn open(folder: &Folder, id: JobId) -> Result<Self> {
        let path = JobDir::at(&folder.job_dir(id)).description();
        let spec: JobSpec = read_with_options(&path)?.ok_or_else(|| folder.no_such_job(id))?;
        format::check(spec.format, &path)?;
        if spec.id != id.whole() {
            return Err(error::damaged(&path, format!("it describes job {}", spec.id)));
        }
        if let Some(index) = id.index().filter(|index| *index >= spec.len) {
            let JobSpec { id, len, .. } = spec;
            bail!(NotFound, "job {id} has no item {index}; it has {len}, counted from 0");
        }
        Ok(Self::new(folder, spec))
    }

    pub fn dir(&self) -> &Path {
        self.paths.path()
    }

    /// The folder, by the path that the job was submitted under. That is the one that its scheduler
    /// and its nodes know, though this process may reach it by a link, or where it has been moved.
    pub(crate) fn submitted_root(&self) -> &Path {
        self.spec.submitted_root().unwrap_or(self.folder.root())
    }

    pub(crate) fn submitted_dir(&self) -> PathBuf {
        self.submitted_root()
            .join(self.dir().strip_prefix(self.folder.root()).unwrap_or(self.dir()))
    }

    /// The cause and the cure, if the job is no longer where it was submitted.
    pub fn explain_move(&self) -> Option<(String, String)> {
        let (old, new) = (self.submitted_root(), self.folder.root());
        let is_moved =
            old != new && JobDir::at(&self.submitted_dir()).is_described().is_ok_and(|is| !is);
        let (old, new) = (old.display(), new.display());
        let cure = format!("move it back, or make {old} a link to it");
        is_moved.then(|| (format!("its folder has been moved from {old} to {new}"), cure))
    }

    pub fn is_array(&self) -> bool {
        self.spec.shape.is_array()
    }

    /// True if the units are workers, which each run many items.
    pub fn is_packed(&self) -> bool {
        self.spec.options.workers.is_some()
    }

    /// The id of one item, or of the whole job.
    pub fn id(&self, item: Option<u64>) -> JobId {
        item.map_or(self.spec.id, |index| self.item_id(index))
    }

    pub fn item_id(&self, index: u64) -> JobId {
        if self.is_array() { self.spec.id.item(index) } else { self.spec.id }
    }

    /// The number that an item goes by.
    pub fn number_of(&self, item: u64) -> u64 {
        self.numbers.as_ref().and_then(|numbers| numbers.of_item(item)).unwrap_or(item)
    }

    /// One item, or all.
    pub fn items(&self, item: Option<u64>) -> Range<u64> {
        item.map_or(0..self.spec.len, |index| index..index + 1)
    }

    /// An item's own folder. In a packed map it holds only what the item itself keeps.
    pub fn item(&self, index: u64) -> Unit {
        self.paths.item(self.is_array().then_some(index))
    }

    /// The folder of what one scheduler job runs: an item, or in a packed map a worker.
    pub fn unit(&self, index: u64) -> Unit {
        self.storage.unit(index)
    }

    pub fn read_unit(&self, index: u64) -> Result<UnitView> {
        self.storage.read_unit(index)
    }

    /// Where the scheduler, the script and the supervisor print.
    pub fn scheduler_log(&self, scheduler_id: &str) -> PathBuf {
        job_dir::scheduler_log(&self.paths.log_dir(), scheduler_id)
    }

    pub fn first_batch(&self) -> Result<Arc<Batch>> {
        self.batch(FIRST_BATCH)
    }

    pub fn batch(&self, name: &str) -> Result<Arc<Batch>> {
        if let Some(batch) = lock(&self.batches).get(name) {
            return Ok(batch.clone());
        }
        let path = self.paths.batch_description(name);
        let batch = Arc::new(match name {
            FIRST_BATCH => Batch::first(&self.spec),
            _ => read_with_options(&path)?.ok_or_else(|| error::missing(&path))?,
        });
        lock(&self.batches).insert(name.to_owned(), batch.clone());
        Ok(batch)
    }

    pub(crate) fn write_batch(&self, batch: &Batch) -> Result<()> {
        self.spec.check_options_are_known(&batch.options)?;
        let path = self.paths.batch_description(&batch.name);
        let taken = || error::io("write", &path, std::io::ErrorKind::AlreadyExists);
        if files::claim_json(&path, batch)? { Ok(()) } else { Err(taken()) }
    }

    /// The settings in force: those of the unit's batch, and any updates since.
    pub fn settings(&self, view: &UnitView) -> Result<Settings> {
        let mut settings = self.batch(&view.submission.batch)?.options.clone();
        view.updates()?.into_iter().for_each(|update| settings.overlay(update));
        Ok(settings)
    }

    /// The file that holds a unit's environment.
    pub fn environment_path(&self, unit: u64) -> Result<PathBuf> {
        Ok(self.dir().join(&self.batch(&self.read_unit(unit)?.submission.batch)?.environment))
    }

    /// Whether the unit was last known to be held.
    pub(crate) fn was_held(&self, view: &UnitView) -> Result<bool> {
        // A hold from an earlier wait may have been recorded late, so the last record may not count.
        for number in (1..=view.listing.last::<Hold>()).rev() {
            let hold: Hold = view.unit.read(number)?;
            if hold.is_of(view.submission_number, view.attempts()) {
                return Ok(hold.held);
            }
        }
        self.was_queued_held(view, view.attempt()?.map(|attempt| attempt.number))
    }

    /// Whether the unit went into the queue held: after this attempt, or when it was last submitted.
    pub(crate) fn was_queued_held(&self, view: &UnitView, after: Option<u32>) -> Result<bool> {
        match after {
            Some(attempt) => Ok(view.journal(attempt)?.requeue().is_some_and(|(_, held)| held)),
            None => Ok(self.batch(&view.submission.batch)?.options.is_held()),
        }
    }

    /// The failure to write down for an item. Every build knows a cancel, so a pruned item has that, and a marker.
    pub fn to_record(&self, item: u64, failure: Failure) -> Result<Failure> {
        match failure {
            Failure::Pruned => self.paths.mark_pruned(item).map(|()| Failure::Cancelled),
            other => Ok(other),
        }
    }

    /// Ends the unit's run, unless it has ended. Results, if every rank has one, outrank `failure`.
    pub fn commit(&self, view: &UnitView, failure: Option<Failure>) -> Result<()> {
        let last = view.attempt_of_run()?;
        let failure =
            failure.filter(|_| !last.as_ref().is_some_and(|last| view.listing.has_results(last)));
        let failure = failure.map(|failure| self.to_record(view.index, failure)).transpose()?;
        let attempt = last.as_ref().map(|last| last.number);
        let (rank, node) = match attempt.map_or(Ok(None), |attempt| view.first_exit(attempt))? {
            Some(first_exit) => (first_exit.rank, Some(first_exit.node)),
            None => (0, last.and_then(|last| last.hosts.into_iter().next())),
        };
        let outcome = Outcome { attempt, failure, rank, node, time: Timestamp::now() };
        view.unit.claim(view.submission.run, &outcome)?;
        if attempt.is_some() {
            files::sync_dir(view.unit.dir());
        }
        self.storage.on_units_ended(view.index..view.index + 1)
    }
}
