//! The folder of one job, and the name of every path in it that is not a unit's.

use std::path::{Path, PathBuf};

/// What the scheduler, the script and the supervisor print. `id` may be a pattern that expands to one.
pub fn scheduler_log(log_dir: &Path, id: &str) -> PathBuf {
    log_dir.join(format!("{id}.log"))
}
