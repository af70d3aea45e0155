//! The name of every path in the local back end's queues. Each host has one, in `local/HOST`.

use std::path::{Path, PathBuf};

use crate::{Folder, Result, files, process::host};

const QUEUES: &str = "local";

/// The folder of one host's queue.
#[derive(Clone, Debug)]
pub struct LocalQueueDir(pub PathBuf);

impl LocalQueueDir {
    pub fn of_this_host(root: &Path) -> Self {
        Self(root.join(QUEUES).join(host_folder()))
    }

    pub fn is_of_this_host(&self) -> bool {
        self.0.ends_with(host_folder())
    }

    /// The jobs that wait or run.
    pub fn queue(&self) -> PathBuf {
        self.0.join("queue.json")
    }

    /// Where a queue that could not be read is kept.
    pub fn damaged_queue(&self) -> PathBuf {
        self.0.join("queue.damaged")
    }

    /// The log of ended jobs, and the log before it.
    pub fn ended_logs(&self) -> [PathBuf; 2] {
        ["ended.jsonl", "ended.old.jsonl"].map(|name| self.0.join(name))
    }

    /// The file that says how to start the queued job `id`.
    pub fn job_spec(&self, id: u64) -> PathBuf {
        self.0.join(format!("jobs/{id}.json"))
    }

    /// The ids of the jobs that have a spec file.
    pub fn job_ids(&self) -> Result<Vec<u64>> {
        let names = files::list(&self.0.join("jobs"))?;
        Ok(names.iter().filter_map(|name| name.strip_suffix(".json")?.parse().ok()).collect())
    }
}

/// The spec files of all hosts' queued jobs. A folder that cannot be listed is skipped.
pub fn job_specs(folder: &Folder) -> Vec<PathBuf> {
    let hosts = files::children(&folder.root().join(QUEUES));
    hosts.flat_map(|host| files::children(&host.join("jobs"))).collect()
}

fn host_folder() -> String {
    match host().replace('/', "_") {
        name if name.trim_matches('.').is_empty() => "_".into(),
        name => name,
    }
}
