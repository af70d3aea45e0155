//! A *batch* is units that are queued together. It reaches the scheduler in *parts*, as limits allow.

use std::path::PathBuf;

use sendoff_backend::{Receipt, SchedulerId, Settings};
use sendoff_store::{
    Process, Selection, id,
    job_dir::{self, FIRST_BATCH},
};
use serde::{Deserialize, Serialize};

use crate::JobSpec;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub name: String,
    pub units: Selection,
    pub is_array: bool,
    pub options: Settings,
    /// The file that holds its environment, relative to the job's folder.
    pub environment: String,
    /// Scheduler jobs that must end before it starts.
    pub behind: Vec<SchedulerId>,
    /// The scheduler job whose run this one continues.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<SchedulerId>,
    pub submitter: Process,
    /// The scheduler job that its submitter runs in, if that is a supervisor, and that job's script.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_from: Option<(SchedulerId, PathBuf)>,
}

/// What the scheduler accepted of a batch: `count` units from the position `first`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub first: u64,
    pub count: u64,
    /// Relative to the job's folder.
    pub script: String,
    pub receipt: Receipt,
}

impl Batch {
    /// The batch that a job is first submitted as.
    pub(crate) fn first(spec: &JobSpec) -> Self {
        Self {
            name: FIRST_BATCH.to_owned(),
            units: Self::units_to_run(&spec.own_items(), &spec.options),
            is_array: spec.shape.is_array(),
            options: spec.options.clone(),
            environment: job_dir::environment_file(FIRST_BATCH),
            behind: Vec::new(),
            follows: None,
            submitter: spec.submitter.clone(),
            sent_from: None,
        }
    }

    /// The units that it takes to run `items`: themselves, or workers that are numbered from 0.
    pub(crate) fn units_to_run(items: &Selection, options: &Settings) -> Selection {
        let workers = |most: u32| (0..items.len().min(most.into())).into();
        options.workers.map_or_else(|| items.clone(), workers)
    }

    /// A new batch with this one's environment.
    pub(crate) fn again(&self, units: Selection, options: Settings) -> Self {
        Self {
            name: id::generate().to_string(),
            // An item keeps its number only as an array's element.
            is_array: units.len() > 1 || options.array.is_some() && options.workers.is_none(),
            units,
            options,
            environment: self.environment.clone(),
            behind: Vec::new(),
            follows: None,
            submitter: Process::current(),
            sent_from: None,
        }
    }

    /// The units at these positions.
    pub(crate) fn units_at(&self, positions: std::ops::Range<u64>) -> impl Iterator<Item = u64> {
        positions.map_while(|position| self.units.get(position))
    }
}
