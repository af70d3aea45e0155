//! An item's folder that its command left empty, kept for the slot's next command.
//!
//! Making and removing two folders is a large part of what a short command costs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use sendoff_job::StoredJob;
use sendoff_store::unit::Unit;

pub(crate) struct Spare {
    /// In the worker's folder, and this process's alone.
    path: PathBuf,
}

impl Spare {
    /// None where another host may still know a folder by its old name, or where folders start as copies.
    pub fn of_slot(job: &StoredJob, worker: u64, attempt: u32) -> Option<Self> {
        let is_wanted = job.is_packed() && job.spec.shape.is_command();
        let name = format!(".spare.{attempt}.{}", std::process::id());
        (is_wanted && job.spec.options.resume_from.is_none() && !job.folder.may_lag())
            .then(|| Self { path: job.unit(worker).dir().join(name) })
    }

    fn for_life(&self, generation: u32) -> PathBuf {
        format!("{}.{generation}", self.path.display()).into()
    }

    /// Gives the item the spare, if there is one. The kernel refuses if the item has files of its own.
    pub fn lend(&self, item: &Unit, generation: u32) {
        let _ = fs::rename(self.for_life(generation), item.dir());
    }

    /// Takes the item's folder if it is as new, and says whether it did.
    pub fn take_back(&self, item: &Unit, generation: u32) -> bool {
        let work = item.work_dir(generation);
        let count = |dir: &Path| fs::read_dir(dir).map(|entries| entries.take(2).count()).ok();
        let mode = |dir: &Path| fs::symlink_metadata(dir).map(|found| found.permissions()).ok();
        count(&work) == Some(0)
            && count(item.dir()) == Some(1)
            && mode(&work) == mode(item.dir())
            && fs::rename(item.dir(), self.for_life(generation)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_an_untouched_folder_moves_and_only_to_an_item_without_one() {
        let root = tempfile::tempdir().unwrap();
        let spare = Spare { path: root.path().join(".spare") };
        let item = |name: &str| Unit::at(root.path().join(name));
        let made = |name: &str| {
            fs::create_dir_all(item(name).work_dir(1)).unwrap();
            item(name)
        };
        fs::write(made("saved").work_dir(1).join(".state"), "7").unwrap();
        fs::write(made("reporting").progress(), "1/2").unwrap();
        fs::set_permissions(made("locked").work_dir(1), fs::Permissions::from_mode(0o500)).unwrap();
        for name in ["saved", "reporting", "locked"] {
            assert!(!spare.take_back(&item(name), 1), "{name}");
        }

        assert!(spare.take_back(&made("first"), 1) && !item("first").dir().exists());
        spare.lend(&item("saved"), 1);
        assert_eq!(fs::read_to_string(item("saved").work_dir(1).join(".state")).unwrap(), "7");
        spare.lend(&item("restarted"), 2);
        spare.lend(&item("next"), 1);
        assert!(!item("restarted").dir().exists() && item("next").work_dir(1).is_dir());
    }
}
