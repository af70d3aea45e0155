//! A job without its types, as handles use it. It moves only bytes, ids and plain records.

mod history;
mod listening;
mod logs;
mod refresh;
mod results;
mod status;
mod tending;

use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

use sendoff_backend::{Control, Settings};
use sendoff_runner::{
    Kind, inline,
    job::{Batch, Draft, Spec, StoredJob, Work},
};
use sendoff_store::{Folder, Selection, packed::Verdict, process::Process, sealed::Label};
pub(crate) use tending::Waiting;

use crate::{JobId, Result, watcher};

pub(crate) struct Core {
    job: Arc<StoredJob>,
    tending: tending::Tending,
    finished: Mutex<status::Finished>,
    last_asked: refresh::LastAsked,
}

impl Core {
    fn new(job: StoredJob) -> Arc<Self> {
        Arc::new(Self {
            job: Arc::new(job),
            tending: Default::default(),
            finished: Default::default(),
            last_asked: Default::default(),
        })
    }

    pub fn open(folder: &Folder, id: JobId) -> Result<Arc<Self>> {
        StoredJob::open(folder, id).map(Self::new)
    }

    pub fn keyed(folder: &Folder, key: &str) -> Result<Arc<Self>> {
        StoredJob::keyed(folder, key).map(Self::new)
    }

    pub fn submit(
        draft: Draft,
        work: Work,
        key: Option<String>,
        input: Label,
        result: Label,
    ) -> Result<Arc<Self>> {
        let (job, is_new) = draft.submit(work, key, input, result)?;
        let core = Self::new(job);
        if is_new {
            core.queued(&*core.job.first_batch()?)?;
        }
        Ok(core)
    }

    fn queued(self: &Arc<Self>, batch: &Batch) -> Result<()> {
        if self.spec().backend == Kind::Inline && batch.submitter == Process::current() {
            return inline::run(&self.job, batch);
        }
        self.tend();
        Ok(())
    }

    pub fn spec(&self) -> &Spec {
        &self.job.spec
    }

    pub fn is_array(&self) -> bool {
        self.spec().shape.is_array()
    }

    pub fn id(&self, item: Option<u64>) -> JobId {
        item.map_or(self.spec().id, |index| self.job.item_id(index))
    }

    /// One item, or all.
    pub fn items(&self, item: Option<u64>) -> Range<u64> {
        item.map_or(0..self.spec().len, |index| index..index + 1)
    }

    pub fn control(&self, item: Option<u64>, control: Control) -> Result<()> {
        let done = self.job.control(item, &control);
        tending::hurry();
        watcher::nudge();
        done
    }

    pub fn restart(self: &Arc<Self>, items: Selection, changes: Box<Settings>) -> Result<()> {
        self.job
            .restart(&items, Settings { login: None, ..*changes })?
            .iter()
            .try_for_each(|batch| self.queued(batch))
    }

    pub fn failed_items(&self) -> Result<Selection> {
        self.counts()?;
        let mut failed = Selection::default();
        self.job.verdicts(self.items(None), |item, verdict| {
            if matches!(verdict, Some(Verdict::Failed | Verdict::Cancelled)) {
                failed.push(item);
            }
        })?;
        Ok(failed)
    }

    /// For each span, its first item without an outcome, or its end. It reads only the folder.
    pub fn first_unfinished(&self, spans: &[Range<u64>]) -> Result<Vec<u64>> {
        let firsts = self.job.first_unfinished(spans)?;
        match self.tending.fault() {
            Some(fault) if spans.iter().zip(&firsts).all(|(span, first)| span.start == *first) => {
                Err(fault)
            }
            _ => Ok(firsts),
        }
    }
}
