//! A *batch* is units that are queued together. It reaches the scheduler in *parts*, as limits allow.

use std::{path::PathBuf, sync::Arc};

use sendoff_backend::{Queued, Receipt, SchedulerId, Settings};
use sendoff_store::{Result, Selection, error, files, id, lock, process::Process};
use serde::{Deserialize, Serialize};

use super::{JobSpec, StoredJob, UnitView, environment};

/// The batch that the job's description implies.
pub(super) const FIRST_BATCH: &str = "job";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub name: String,
    pub units: Selection,
    pub is_array: bool,
    pub options: Settings,
    /// The file in the job's folder that holds its environment.
    pub environment: String,
    /// Scheduler jobs that must end first.
    pub behind: Vec<SchedulerId>,
    /// The scheduler job whose run this one continues.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<SchedulerId>,
    pub submitter: Process,
}

/// What the scheduler accepted of a batch: `count` units from the position `first`.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Part {
    pub first: u64,
    pub count: u64,
    /// From the job's folder.
    pub script: String,
    pub receipt: Receipt,
}

/// Where a unit is in its scheduler.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SchedulerJob {
    pub queued: Queued,
    /// What it was queued with, if the receipt is known.
    pub(super) array: Option<SchedulerId>,
}

impl Batch {
    pub(super) fn first(spec: &JobSpec) -> Self {
        let units = spec.options.workers.map_or(spec.len, |workers| spec.len.min(workers.into()));
        Self {
            name: FIRST_BATCH.to_owned(),
            units: (0..units).into(),
            is_array: spec.shape.is_array(),
            options: spec.options.clone(),
            environment: environment::FIRST_FILE.to_owned(),
            behind: Vec::new(),
            follows: None,
            submitter: spec.submitter.clone(),
        }
    }

    /// A new batch like this one, for other units.
    pub(super) fn again(&self, units: Selection, options: Settings) -> Self {
        Self {
            name: id::generate().to_string(),
            is_array: units.len() > 1,
            units,
            options,
            environment: self.environment.clone(),
            behind: Vec::new(),
            follows: None,
            submitter: Process::current(),
        }
    }
}

impl StoredJob {
    /// The first batch's files are in the job's own folder, where people look for them.
    pub(super) fn batch_file(batch: &str, name: &str) -> String {
        if batch == FIRST_BATCH { name.to_owned() } else { format!("batches/{batch}/{name}") }
    }

    pub(super) fn batch_path(&self, batch: &str, name: &str) -> PathBuf {
        self.dir.join(Self::batch_file(batch, name))
    }

    pub fn has_later_batches(&self) -> bool {
        self.dir.join("batches").exists()
    }

    pub fn first_batch(&self) -> Result<Arc<Batch>> {
        self.batch(FIRST_BATCH)
    }

    pub fn batch(&self, name: &str) -> Result<Arc<Batch>> {
        if let Some(batch) = lock(&self.batches).get(name) {
            return Ok(batch.clone());
        }
        let batch = Arc::new(match name {
            FIRST_BATCH => Batch::first(&self.spec),
            _ => files::expect_json(&self.batch_path(name, "batch.json"))?,
        });
        lock(&self.batches).insert(name.to_owned(), batch.clone());
        Ok(batch)
    }

    pub(super) fn write_batch(&self, batch: &Batch) -> Result<()> {
        let path = self.batch_path(&batch.name, "batch.json");
        match files::claim_json(&path, batch)? {
            true => Ok(()),
            false => Err(error::io("write", &path, std::io::ErrorKind::AlreadyExists)),
        }
    }

    pub(super) fn receipt_path(&self, batch: &str, first: u64) -> PathBuf {
        self.batch_path(batch, &format!("receipt.{first}.json"))
    }

    /// The part that holds `position`, or else the last one before it.
    pub(super) fn part_near(&self, batch: &str, position: u64) -> Result<Option<Arc<Part>>> {
        let mut known = lock(&self.parts);
        let parts = known.entry(batch.to_owned()).or_default();
        loop {
            let next = parts.last().map_or(0, |part| part.first.saturating_add(part.count));
            if next > position {
                return Ok(parts.iter().rev().find(|part| part.first <= position).cloned());
            }
            let path = self.receipt_path(batch, next);
            match files::read_json::<Part>(&path)? {
                Some(part) if part.first == next && part.count > 0 => parts.push(Arc::new(part)),
                Some(_) => return Err(error::damaged(&path, "its numbers do not fit")),
                None => return Ok(parts.last().cloned()),
            }
        }
    }

    /// The scheduler job that the unit's latest submission was given to; `None` until there is one.
    pub fn scheduler_job(&self, view: &UnitView) -> Result<Option<SchedulerJob>> {
        let queued = |id, script: &str| Queued {
            id,
            script: self.dir.join(script).into(),
            owner: self.spec.owner,
        };
        let position = view.submission.position;
        let part = self
            .part_near(&view.submission.batch, position)?
            .filter(|part| position - part.first < part.count);
        let by_receipt = part.and_then(|part| {
            let array =
                matches!(part.receipt, Receipt::Array(_)).then(|| part.receipt.all()[0].clone());
            Some(SchedulerJob {
                queued: queued(
                    match &part.receipt {
                        Receipt::Jobs(ids) => ids.get((position - part.first) as usize)?.clone(),
                        Receipt::Array(array) => {
                            self.backend.element_id(array, position - part.first)
                        }
                    },
                    &part.script,
                ),
                array,
            })
        });
        // If a submission was made twice, the one that started is the one that counts.
        let started = view.attempt()?.map(|attempt| {
            queued(
                SchedulerId { id: attempt.scheduler_id, cluster: attempt.cluster },
                &attempt.script,
            )
        });
        Ok(match (started, by_receipt) {
            (Some(started), Some(place)) if started == place.queued => Some(place),
            (Some(queued), _) => Some(SchedulerJob { queued, array: None }),
            (None, place) => place,
        })
    }

    /// The ids that the scheduler gave when the job was first submitted.
    pub fn first_scheduler_ids(&self) -> Result<Vec<SchedulerId>> {
        self.part_near(FIRST_BATCH, u64::MAX - 1)?;
        let parts = lock(&self.parts);
        Ok(parts
            .get(FIRST_BATCH)
            .into_iter()
            .flatten()
            .flat_map(|part| part.receipt.all().to_vec())
            .collect())
    }
}
