//! Handles as values, so that a task can capture a job or an array.

use std::path::PathBuf;

use sendoff_job::{StoredJob, captured};
use sendoff_store::{Folder, JobId, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::{Array, Job, job_ref::JobRef};

#[derive(Serialize, Deserialize)]
struct Address {
    /// As the job's nodes know it.
    folder: PathBuf,
    id: JobId,
}

fn write<S: Serializer>((job, item): (&JobRef, Option<u64>), to: S) -> Result<S::Ok, S::Error> {
    if captured::is_for_a_fingerprint() {
        return job.identity(item).map_err(ser::Error::custom)?.serialize(to);
    }
    let (id, folder) = (job.id(item), job.spec().submitted_root().map(Into::into));
    captured::note(id);
    Address { folder: folder.unwrap_or_default(), id }.serialize(to)
}

fn read<'de, D: Deserializer<'de>>(from: D) -> Result<(JobRef, JobId), D::Error> {
    let Address { folder, id } = Address::deserialize(from)?;
    let job = Folder::new(&folder).and_then(|folder| StoredJob::open(&folder, id));
    Ok((JobRef::Local(job.map_err(de::Error::custom)?.into()), id))
}

/// It is its folder and its id.
impl<R> Serialize for Job<R> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        write(self.target(), to)
    }
}

/// It is its folder and its id.
impl<R> Serialize for Array<R> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        write(self.target(), to)
    }
}

/// It opens the job, so this process has to see its folder.
impl<'de, R> Deserialize<'de> for Job<R> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match read(from)? {
            (job, id) if id.index().is_none() => Job::whole(job).map_err(de::Error::custom),
            (job, id) => Ok(Job::new(job, id.index().unwrap_or(0))),
        }
    }
}

/// It opens the array, so this process has to see its folder.
impl<'de, R> Deserialize<'de> for Array<R> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match read(from)? {
            (job, id) if id.index().is_none() => Ok(Array::new(job)),
            (_, id) => Err(de::Error::custom(format_args!("{id} is an item, and no array"))),
        }
    }
}
