//! The folder of one job, and the name of every path in it that is not a unit's or a packed run's.

use std::{
    collections::{BTreeSet, HashSet},
    ops::Range,
    path::{Path, PathBuf},
    time::SystemTime,
};

use crate::{JobId, Result, Turns, Unit, files};

/// The file whose presence makes a folder a job. It is written last.
pub const DESCRIPTION: &str = "job.json";

/// The name of the batch that the job's description implies.
pub const FIRST_BATCH: &str = "job";

const BATCH_DESCRIPTION: &str = "batch.json";

/// How many items share a folder, so that no listing is long.
const SHARD: u64 = 1000;

/// What the scheduler, the script and the supervisor print. `id` may be a pattern that expands to one.
pub fn scheduler_log(log_dir: &Path, id: &str) -> PathBuf {
    log_dir.join(format!("{id}.log"))
}

/// A batch's file, relative to the job's folder. The first batch's files are at the top of it,
/// where people look for them.
fn batch_file(batch: &str, name: &str) -> String {
    if batch == FIRST_BATCH { name.to_owned() } else { format!("batches/{batch}/{name}") }
}

/// The file that holds a batch's environment, relative to the job's folder.
pub fn environment_file(batch: &str) -> String {
    batch_file(batch, "environment")
}

/// The script for these positions of an array's batch, or with `None` for a batch of one plain
/// job. It is relative to the job's folder.
pub fn script_file(batch: &str, positions: Option<Range<u64>>, extension: &str) -> String {
    let span = positions.map(|Range { start, end }| format!("{start}-{}.", end - 1));
    batch_file(batch, &format!("job.{}{extension}", span.unwrap_or_default()))
}

#[derive(Clone, Debug)]
pub struct JobDir(PathBuf);

impl JobDir {
    pub fn at(dir: &Path) -> Self {
        Self(dir.to_owned())
    }

    /// The folder of the job that has this [`script_file`].
    pub fn of_script(script: &Path) -> Self {
        let beside = script.parent().unwrap_or(script);
        let is_of_a_later_batch =
            |dir: &&Path| dir.join(batch_file(&files::name_of(beside), "")) == beside;
        Self::at(beside.ancestors().find(is_of_a_later_batch).unwrap_or(beside))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn description(&self) -> PathBuf {
        self.0.join(DESCRIPTION)
    }

    /// When the description was written, by the file system's clock.
    pub fn described_at(&self) -> Option<SystemTime> {
        files::metadata(&self.description()).ok()??.modified().ok()
    }

    pub fn is_described(&self) -> Result<bool> {
        files::exists(&self.description())
    }

    pub fn task(&self) -> PathBuf {
        self.0.join("task")
    }

    pub fn inputs(&self) -> PathBuf {
        self.0.join("inputs")
    }

    /// A cached job's description, until it has its place in the cache's log.
    pub fn draft(&self) -> PathBuf {
        self.0.join("draft.json")
    }

    /// What a cache knows each item by.
    pub fn fingerprints(&self) -> PathBuf {
        self.0.join("fingerprints")
    }

    /// The [`ItemMap`](crate::ItemMap) of the items that this job does not compute itself.
    pub fn reused(&self) -> PathBuf {
        self.0.join("reused")
    }

    /// A list of such maps, newest first, of the items whose saved state this job's start from.
    pub fn resumed(&self) -> PathBuf {
        self.0.join("resumed")
    }

    pub fn mark_pruned(&self, item: u64) -> Result<()> {
        files::touch(&self.0.join(format!("pruned/{item}")))
    }

    pub fn unmark_pruned(&self, item: u64) -> Result<()> {
        files::remove(&self.0.join(format!("pruned/{item}")))
    }

    /// The items that count as pruned, if they have ended without a result.
    pub fn marked_pruned(&self) -> Result<BTreeSet<u64>> {
        self.names_in("pruned")
    }

    /// It exists while the scheduler may have jobs that it could not be told to cancel.
    pub fn unsent_cancel(&self) -> PathBuf {
        self.0.join("unsent-cancel")
    }

    /// Notes whether an item has gone on from a state that it saved before a parent ran again.
    pub fn set_stale(&self, item: u64, is_stale: bool) -> Result<()> {
        let marker = self.0.join(format!("stale/{item}"));
        if is_stale { files::touch(&marker) } else { files::remove(&marker) }
    }

    pub fn marked_stale(&self) -> Result<BTreeSet<u64>> {
        self.names_in("stale")
    }

    /// Notes a map over this job's results, which is to hear of each item that finishes.
    pub fn add_dependent(&self, job: JobId) -> Result<()> {
        files::touch(&self.0.join(format!("dependents/{job}")))
    }

    pub fn dependents(&self) -> Result<BTreeSet<JobId>> {
        self.names_in("dependents")
    }

    fn names_in<T: std::str::FromStr + Ord>(&self, dir: &str) -> Result<BTreeSet<T>> {
        Ok(files::list(&self.0.join(dir))?.iter().filter_map(|name| name.parse().ok()).collect())
    }

    /// The copy of the user's sbatch script, if the job's commands run one.
    pub fn user_script(&self) -> PathBuf {
        self.0.join("script")
    }

    /// Holds the copies of the paths in the option `snapshot`.
    pub fn frozen(&self) -> PathBuf {
        self.0.join("snapshot")
    }

    /// Holds a [`scheduler_log`] for each scheduler job.
    pub fn log_dir(&self) -> PathBuf {
        self.0.join("scheduler")
    }

    /// Where this job's supervisors share the call that has this name.
    pub fn turns(&self, call: &str) -> Turns {
        Turns(self.0.join("turns").join(call))
    }

    /// The folder of an array's item, or with `None` that of a single job.
    pub fn item(&self, index: Option<u64>) -> Unit {
        let of_array = |index| self.0.join(format!("items/{}/{index}", index / SHARD));
        Unit::at(index.map_or_else(|| self.0.clone(), of_array))
    }

    /// [`item`](Self::item) in a shell script: relative to the job's folder, with the index in `variable`.
    pub fn item_in_shell(variable: &str) -> String {
        format!("items/$(({variable} / {SHARD}))/${variable}")
    }

    /// The items, of an array of `len`, that have a folder.
    pub fn items_with_folders(&self, len: u64) -> Result<HashSet<u64>> {
        let mut items = HashSet::new();
        let _moment = files::Moment::begin();
        for shard in 0..len.div_ceil(SHARD) {
            let names = files::list(&self.0.join(format!("items/{shard}")))?;
            items.extend(names.iter().filter_map(|name| name.parse::<u64>().ok()));
        }
        Ok(items)
    }

    pub fn worker(&self, index: u64) -> Unit {
        Unit::at(self.0.join(format!("workers/{index}")))
    }

    /// [`worker`](Self::worker) in a shell script, like [`item_in_shell`](Self::item_in_shell).
    pub fn worker_in_shell(variable: &str) -> String {
        format!("workers/${variable}")
    }

    pub fn batch_description(&self, batch: &str) -> PathBuf {
        self.0.join(batch_file(batch, BATCH_DESCRIPTION))
    }

    /// The names of the batches after the first whose descriptions have been written.
    pub fn later_batches(&self) -> Result<Vec<String>> {
        let mut described = Vec::new();
        for batch in files::list(&self.0.join("batches"))? {
            if self.batch_files(&batch)?.iter().any(|name| name == BATCH_DESCRIPTION) {
                described.push(batch);
            }
        }
        Ok(described)
    }

    fn batch_files(&self, batch: &str) -> Result<Vec<String>> {
        files::list(&self.0.join(batch_file(batch, "")))
    }

    /// What the scheduler gave for the part of a batch that begins at the position `first`.
    pub fn receipt(&self, batch: &str, first: u64) -> PathBuf {
        self.0.join(batch_file(batch, &format!("receipt.{first}.json")))
    }

    /// The positions that each [`script_file`] of a batch covers.
    pub fn scripts(&self, batch: &str, extension: &str) -> Result<Vec<Range<u64>>> {
        let positions = |name: &String| match name.strip_prefix("job.")?.strip_suffix(extension)? {
            "" => Some(0..1),
            span => {
                let (first, last) = span.strip_suffix('.')?.split_once('-')?;
                Some(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?)
            }
        };
        Ok(self.batch_files(batch)?.iter().filter_map(positions).collect())
    }

    /// Tells readers that this batch has made finished items unfinished.
    pub fn mark_restarted(&self, batch: &str) -> Result<()> {
        files::touch(&self.0.join("restarts").join(batch))
    }

    /// How often items have been restarted. While it stays the same, what has finished stays so.
    pub fn restart_count(&self) -> Result<usize> {
        Ok(files::list(&self.0.join("restarts"))?.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scripts_are_found_by_the_names_that_they_were_given() {
        let root = tempfile::tempdir().unwrap();
        let dir = JobDir::at(root.path());
        for (batch, positions) in [(FIRST_BATCH, Some(1000..1200)), ("later", None)] {
            files::touch(&root.path().join(script_file(batch, positions.clone(), "sh"))).unwrap();
            files::touch(&dir.description()).unwrap();
            assert_eq!(dir.scripts(batch, "sh").unwrap(), [positions.unwrap_or(0..1)]);
        }
        assert!(root.path().join("job.1000-1199.sh").exists());
        assert!(root.path().join("batches/later/job.sh").exists());
    }
}
