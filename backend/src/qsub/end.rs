//! How a job's script has ended, by the file that it leaves beside its log.

use std::path::{Path, PathBuf};

use sendoff_store::{Result, files};

/// The script writes none if it exits with 0, since the job then has its outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EndRecord {
    /// Which start of the scheduler's job this was, from 0.
    pub start: u32,
    /// It is `None` if the scheduler was about to kill the job, for whatever reason.
    pub code: Option<i32>,
}

impl EndRecord {
    /// The exit code after which Grid Engine runs a job again.
    pub const REQUEUE: i32 = 99;

    pub fn path(log_dir: &Path, id: &str) -> PathBuf {
        log_dir.join(format!("{id}.end"))
    }

    pub fn read(path: &Path) -> Result<Option<Self>> {
        let bytes = files::read(path)?.unwrap_or_default();
        let parse = |(start, code): (&str, &str)| {
            Some(Self { start: start.parse().ok()?, code: code.parse().ok() })
        };
        Ok(String::from_utf8_lossy(&bytes).trim().split_once(' ').and_then(parse))
    }
}
