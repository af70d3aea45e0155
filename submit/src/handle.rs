//! The handle of a job or an array whose result type is not known.

use sendoff_job::{Event, Info, State};
use sendoff_store::{JobId, Result};
use serde_json::Value;

use crate::{Array, Job, controls::controls, job_ref::JobRef};

/// A job or an array whose results are read as JSON.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Handle {
    /// A single job, or an item of an array.
    Job(Job<Value>),
    /// A whole array.
    Array(Array<Value>),
}

impl Handle {
    pub(crate) fn new(job: JobRef, index: Option<u64>) -> Self {
        match (index, job.is_array()) {
            (None, true) => Self::Array(Array::new(job)),
            _ => Self::Job(Job::new(job, index.unwrap_or(0))),
        }
    }

    pub(crate) fn target(&self) -> (&JobRef, Option<u64>) {
        match self {
            Self::Job(job) => job.target(),
            Self::Array(array) => array.target(),
        }
    }

    controls!("job or array");
}

impl From<&Handle> for JobId {
    fn from(handle: &Handle) -> Self {
        handle.id()
    }
}

impl From<&Handle> for Handle {
    fn from(handle: &Handle) -> Self {
        handle.clone()
    }
}

impl<R> From<&Job<R>> for Handle {
    fn from(job: &Job<R>) -> Self {
        let (job, item) = job.target();
        Self::new(job.clone(), item)
    }
}

impl<R> From<&Array<R>> for Handle {
    fn from(array: &Array<R>) -> Self {
        Self::Array(Array::new(array.target().0.clone()))
    }
}
