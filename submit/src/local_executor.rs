//! An executor's work on the machine that has the folder, which may be this one or a login node.

use std::{path::PathBuf, sync::Arc};

use sendoff_backend::{BackendKind, Settings};
use sendoff_job::{NewJob, Request, StoredJob, Work};
use sendoff_store::{Folder, Result};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct LocalExecutor {
    pub root: PathBuf,
    /// It is `None` for whichever back end is installed.
    pub backend: Option<BackendKind>,
    pub settings: Settings,
}

impl LocalExecutor {
    pub fn folder(&self) -> Result<Folder> {
        Folder::new(&self.root)
    }

    pub fn kind(&self) -> BackendKind {
        self.backend.unwrap_or_else(BackendKind::detect)
    }

    /// Checks the settings. Nothing is written yet.
    pub fn new_job(&self) -> Result<NewJob> {
        let (kind, folder) = (self.kind(), self.folder()?);
        kind.backend(&folder).require(&self.settings)?;
        NewJob::new(&folder, kind, self.settings.clone())
    }

    /// Queues a job, and runs it now if it is an inline one.
    pub fn submit(&self, work: Work, request: Request) -> Result<Arc<StoredJob>> {
        let job = self.new_job()?.submit(work, request)?;
        sendoff_runner::inline::run(&job, &*job.first_batch()?).map(|()| job)
    }

    /// Asks the scheduler whether it would take a job, and returns its words.
    pub fn check(&self) -> Result<String> {
        self.kind().backend(&self.folder()?).check(&self.new_job()?.launch(None)?)
    }
}
