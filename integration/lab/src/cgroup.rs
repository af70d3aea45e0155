//! The memory cgroup under which a cluster holds its jobs to their requests.
//!
//! Slurm takes `DIR/cgroup` for the system's cgroup mount, so that clusters with the same node names
//! and job ids do not meet. The cgroup is a child of the caller's, whose limits still apply. Only
//! cgroup v1 will do: with v2, Slurm wants a scope from systemd.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};

use crate::{
    config::MemoryLimits,
    folder::Folder,
    process::{self, Pid, Signal},
    wait,
};

const LINK: &str = "cgroup/memory";
const PREFIX: &str = "sendoff-";

/// The memory cgroup of this process, if the host has cgroup v1.
pub fn of_this_process() -> Option<PathBuf> {
    memory_cgroup(&fs::read_to_string("/proc/self/cgroup").ok()?)
}

fn memory_cgroup(memberships: &str) -> Option<PathBuf> {
    let path = memberships.lines().find_map(|line| line.split_once(':')?.1.strip_prefix("memory:"));
    Some(format!("/sys/fs/cgroup/memory{}", path?).into())
}

/// Makes the cluster's cgroup, or returns `None` if `parent` allows none.
pub fn create(folder: &Folder, parent: &Path) -> Result<Option<MemoryLimits>> {
    if !parent.join("memory.limit_in_bytes").exists() {
        return Ok(None);
    }
    folder.create_dir("cgroup")?;
    let Ok(own) = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent) else {
        return Ok(None);
    };
    symlink(own.path(), folder.join(LINK))?;
    let own = own.keep();
    fs::set_permissions(&own, Permissions::from_mode(0o755))?;
    Ok(Some(MemoryLimits { covers_swap: own.join("memory.memsw.limit_in_bytes").exists() }))
}

/// Kills what is left in the cluster's cgroup, if it has one, and removes it.
pub fn remove(folder: &Folder) -> Result<()> {
    let Ok(own) = fs::read_link(folder.join(LINK)) else { return Ok(()) };
    let is_ours = own.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX));
    ensure!(is_ours, "{} is not a cluster's cgroup, and is left alone", own.display());
    let is_gone = || !own.exists() || remove_tree(&own).is_ok();
    let limit = Duration::from_secs(10);
    ensure!(wait::within(limit, is_gone), "could not remove the cgroup {}", own.display());
    Ok(())
}

fn remove_tree(cgroup: &Path) -> io::Result<()> {
    let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    for pid in members.lines().filter_map(|line| line.parse().ok()) {
        process::send(Pid::from_raw(pid), Signal::SIGKILL);
    }
    for entry in fs::read_dir(cgroup)?.flatten() {
        if entry.file_type()?.is_dir() {
            // A child that is still busy fails the removal below, and its siblings go on.
            let _ = remove_tree(&entry.path());
        }
    }
    fs::remove_dir(cgroup)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_version_1_has_a_memory_cgroup() {
        let found = memory_cgroup("5:devices:/\n4:memory:/a/b\n0::/\n");
        assert_eq!(found, Some("/sys/fs/cgroup/memory/a/b".into()));
        assert_eq!(memory_cgroup("0::/user.slice\n"), None);
    }

    // Plain folders stand in for cgroups here, so that the test needs no root.
    #[test]
    fn a_cluster_removes_its_own_cgroup_and_no_other() -> Result<()> {
        let (parent, dir) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let folder = Folder(dir.path().into());
        assert!(create(&folder, parent.path())?.is_none());
        fs::write(parent.path().join("memory.limit_in_bytes"), "")?;
        assert!(create(&folder, parent.path())?.is_some());
        fs::create_dir_all(folder.join(LINK).join("slurm/job_1"))?;
        remove(&folder)?;
        assert_eq!(fs::read_dir(parent.path())?.count(), 1);

        fs::remove_file(folder.join(LINK))?;
        symlink(parent.path(), folder.join(LINK))?;
        assert!(remove(&folder).unwrap_err().to_string().contains("is left alone"));
        Ok(())
    }
}
