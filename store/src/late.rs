//! Files that another host has written, and that a network file system does not show here yet.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock},
    time::{Duration, Instant},
};

use crate::lock;

/// How long a network file system may hide what another host wrote.
pub const VISIBILITY_GRACE: Duration = Duration::from_secs(30);

/// Whether another host's writes may take a while to show at this path.
pub(crate) fn may_lag(path: &Path) -> bool {
    use nix::sys::statfs::*;
    // nix has no name for it on musl.
    const XFS: FsType = FsType(0x5846_5342);
    let own_disks = [EXT4_SUPER_MAGIC, XFS, BTRFS_SUPER_MAGIC, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC];
    !statfs(path).is_ok_and(|found| own_disks.contains(&found.filesystem_type()))
}

/// The files of one job that were missing though its other files show them to be written.
pub struct LateFiles {
    job_dir: PathBuf,
    may_lag: OnceLock<bool>,
    /// When each was first missed. It is `None` once one has stayed missing, so that a job that
    /// has lost many files costs one wait and not one for each.
    missed: Mutex<Option<HashMap<PathBuf, Instant>>>,
}

impl LateFiles {
    pub fn of(job_dir: &Path) -> Self {
        let missed = Mutex::new(Some(HashMap::new()));
        Self { job_dir: job_dir.to_owned(), may_lag: OnceLock::new(), missed }
    }

    /// False on a disk of this host's own, where a missing file is gone.
    pub fn are_possible(&self) -> bool {
        *self.may_lag.get_or_init(|| may_lag(&self.job_dir))
    }

    /// Notes that `path` is missing now, and says whether it is worth looking again. It never sleeps.
    pub fn may_appear(&self, path: &Path) -> bool {
        let mut missed = lock(&self.missed);
        missed.take_if(|missed| {
            missed.entry(path.to_owned()).or_insert_with(Instant::now).elapsed() >= VISIBILITY_GRACE
        });
        self.are_possible() && missed.is_some()
    }
}
