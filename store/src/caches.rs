//! The records of which jobs have computed items under a cache's name.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Fingerprint, Folder, JobId, Result, files};

/// The jobs that share a cache's name and their captures. Each takes the next number, so of two
/// that race, one sees the other's items before it chooses its own.
pub struct CacheLog(PathBuf);

#[derive(Serialize, Deserialize)]
struct CacheRecord {
    cache: String,
    job: JobId,
}

impl Folder {
    pub fn cache_log(&self, scope: Fingerprint) -> CacheLog {
        let hash = scope.to_string();
        CacheLog(self.root().join(format!("caches/{}/{hash}", &hash[..2])))
    }

    pub fn cache_logs(&self) -> impl Iterator<Item = CacheLog> {
        let shards = files::children(&self.root().join("caches"));
        shards.flat_map(|shard| files::children(&shard)).map(CacheLog)
    }
}

impl CacheLog {
    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn path(&self, number: u64) -> PathBuf {
        self.0.join(format!("{number}.json"))
    }

    /// The records' numbers, newest first.
    pub fn numbers(&self) -> Result<Vec<u64>> {
        let number = |name: &String| name.strip_suffix(".json")?.parse().ok();
        let mut numbers = Vec::from_iter(files::list(&self.0)?.iter().filter_map(number));
        numbers.sort_unstable_by(|one: &u64, other| other.cmp(one));
        Ok(numbers)
    }

    pub fn job(&self, number: u64) -> Result<Option<JobId>> {
        Ok(files::read_json::<CacheRecord>(&self.path(number))?.map(|record| record.job))
    }

    /// Writes the record unless that number is taken, and says whether it did.
    pub fn claim(&self, number: u64, cache: &str, job: JobId) -> Result<bool> {
        files::claim_json(&self.path(number), &CacheRecord { cache: cache.into(), job })
    }
}
