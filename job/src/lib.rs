//! A job in its folder, without its types. Submitters, watchers and supervisors all work through it.
//!
//! This crate is internal and has no stable API. Depend on `sendoff` instead.

mod background;
mod backlog;
mod batch;
mod budget;
pub mod build;
pub mod command;
mod contents;
mod control;
mod counts;
mod create;
mod dependencies;
mod dispatch;
pub mod environment;
mod event;
pub mod gc;
mod hearsay;
mod history;
mod holds;
mod info;
mod items;
mod listening;
mod logs;
mod packed;
mod poller;
mod reconcile;
mod refresh;
mod results;
pub mod rfc3339;
mod state;
mod status;
pub mod value;
pub mod variables;
mod view;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use jiff::Timestamp;
use sendoff_backend::{Backend, BackendKind, Program, Settings};
use sendoff_store::{
    ErrorKind, Folder, JobId, Result, error, files, folder::DESCRIPTION, format,
    packed::PackedReader, process::Process, sealed::Label, unit::Unit,
};
use serde::{Deserialize, Serialize};

pub use background::Background;
pub use batch::{Batch, SchedulerJob};
pub use budget::{NextStep, RetryBudget, RetrySubject};
pub use contents::{Contents, Work, WriteClosure};
pub use counts::Counts;
pub use create::NewJob;
pub use dependencies::Parents;
pub use dispatch::Patience;
pub use event::{Event, EventKind};
pub use info::{Info, Paths, Progress};
pub use items::{Encoded, ItemOutcome};
pub use poller::{Waiting, on_change};
pub use reconcile::{Observation, apply, locate, observe};
pub use state::State;
pub use view::UnitView;

/// A job's description, `job.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    pub format: u32,
    pub id: JobId,
    pub key: Option<String>,
    pub backend: BackendKind,
    pub shape: Shape,
    pub len: u64,
    /// The command, or an array's first, for people to read.
    pub command: Option<Vec<String>>,
    pub input: Label,
    pub result: Label,
    pub options: Settings,
    pub program: Program,
    pub submitted: Timestamp,
    pub submitter: Process,
    pub owner: u32,
}

/// What is in the files `task` and `inputs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// A closure in `task`.
    Closure,
    /// A command in `task`.
    Command,
    /// A closure in `task`, and a value per item in `inputs`.
    Map,
    /// A closure per item in `inputs`.
    Closures,
    /// A command per item in `inputs`.
    Commands,
}

impl Shape {
    pub fn is_array(self) -> bool {
        !matches!(self, Self::Closure | Self::Command)
    }

    pub fn is_command(self) -> bool {
        matches!(self, Self::Command | Self::Commands)
    }
}

/// The role that a job's script starts the program in.
pub const SUPERVISOR_ROLE: &str = "supervisor";

const TASK: &str = "task";
const INPUTS: &str = "inputs";

/// So many units share a folder.
const SHARD: u64 = 1000;

pub struct StoredJob {
    pub folder: Folder,
    pub spec: JobSpec,
    pub backend: Arc<dyn Backend>,
    dir: PathBuf,
    batches: Mutex<HashMap<String, Arc<Batch>>>,
    parts: Mutex<HashMap<String, Vec<Arc<batch::Part>>>>,
    packed: Mutex<PackedReader>,
    tending: poller::Tending,
    finished: Mutex<status::Finished>,
    last_asked: refresh::LastAsked,
}

impl StoredJob {
    fn new(folder: &Folder, spec: JobSpec) -> Self {
        let dir = folder.job_dir(spec.id);
        Self {
            folder: folder.clone(),
            backend: spec.backend.backend(folder),
            packed: Mutex::new(PackedReader::new(&dir)),
            batches: Default::default(),
            parts: Default::default(),
            tending: Default::default(),
            finished: Default::default(),
            last_asked: Default::default(),
            spec,
            dir,
        }
    }

    /// Opens the job that `id` is, or is an item of.
    pub fn open(folder: &Folder, id: JobId) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let path = folder.job_dir(id).join(DESCRIPTION);
        let spec = files::read_json::<JobSpec>(&path).or_else(|unreadable| {
            format::check(files::expect_json::<Versioned>(&path)?.format, &path)?;
            Err(unreadable)
        })?;
        let spec = spec.ok_or_else(|| missing(folder, id))?;
        format::check(spec.format, &path)?;
        if spec.id != id.whole() {
            return Err(error::damaged(&path, format!("it describes job {}", spec.id)));
        }
        let job = Self::new(folder, spec);
        id.index().map_or(Ok(()), |index| job.check_index(index))?;
        Ok(job)
    }

    pub fn check_index(&self, index: u64) -> Result<()> {
        let JobSpec { id, len, .. } = self.spec;
        let message = || format!("job {id} has no item {index}; it has {len}, counted from 0");
        if index < len { Ok(()) } else { Err(error::new(ErrorKind::NotFound, message())) }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn is_array(&self) -> bool {
        self.spec.shape.is_array()
    }

    pub fn id(&self, item: Option<u64>) -> JobId {
        item.map_or(self.spec.id, |index| self.item_id(index))
    }

    /// One item, or all.
    pub fn items(&self, item: Option<u64>) -> std::ops::Range<u64> {
        item.map_or(0..self.spec.len, |index| index..index + 1)
    }

    /// For each span, its first item without an outcome, or its end. It reads only the folder.
    pub fn first_unfinished(&self, spans: &[std::ops::Range<u64>]) -> Result<Vec<u64>> {
        let firsts = self.scan_unfinished(spans)?;
        match self.tending.fault() {
            Some(fault) if spans.iter().zip(&firsts).all(|(span, first)| span.start == *first) => {
                Err(fault)
            }
            _ => Ok(firsts),
        }
    }

    pub fn is_packed(&self) -> bool {
        self.spec.options.workers.is_some()
    }

    pub fn item_id(&self, index: u64) -> JobId {
        if self.spec.shape.is_array() { self.spec.id.item(index) } else { self.spec.id }
    }

    /// An item's own folder. In a packed map it holds only what the item itself keeps.
    pub fn item(&self, index: u64) -> Unit {
        match self.spec.shape.is_array() {
            true => Unit::at(self.dir.join(format!("items/{}/{index}", index / SHARD))),
            false => Unit::at(self.dir.clone()),
        }
    }

    /// What one scheduler job runs: an item, or in a packed map a worker.
    pub fn unit(&self, index: u64) -> Unit {
        match self.is_packed() {
            true => Unit::at(self.dir.join(format!("workers/{index}"))),
            false => self.item(index),
        }
    }

    pub fn unit_count(&self) -> Result<u64> {
        match self.is_packed() {
            true => Ok(self.packed().runs()?.last().map_or(0, |pass| pass.workers.end)),
            false => Ok(self.spec.len),
        }
    }

    pub fn task_path(&self) -> PathBuf {
        self.dir.join(TASK)
    }

    pub fn inputs_path(&self) -> PathBuf {
        self.dir.join(INPUTS)
    }

    /// Where the scheduler, the script and the supervisor print.
    pub fn scheduler_log(&self, scheduler_id: &str) -> PathBuf {
        self.log_dir().join(format!("{scheduler_id}.log"))
    }

    pub fn log_dir(&self) -> PathBuf {
        self.dir.join("scheduler")
    }

    /// A number that changes when a finished item may have become unfinished.
    pub fn epoch(&self) -> Result<usize> {
        Ok(files::list(&self.dir.join("restarts"))?.len())
    }
}

fn missing(folder: &Folder, id: JobId) -> sendoff_store::Error {
    let message = format!(
        "there is no job {} in {}; is it the right folder?",
        id.whole(),
        folder.root().display()
    );
    error::new(ErrorKind::NotFound, message)
}
