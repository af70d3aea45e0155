//! An item's folder that its command left empty, kept for the slot's next command.
//!
//! Making and removing two folders is a large part of what a short command costs.

#![allow(clippy::disallowed_methods, reason = "there is a spare only on this host's own disk")]

use std::{fs, path::Path};

use sendoff_store::Unit;

use crate::Shared;

pub(super) struct Spare {
    worker: Unit,
    attempt: u32,
}

impl Spare {
    /// It is `None` where another host may still know a folder by its old name, or where folders start as copies.
    pub fn of_slot(Shared { job, setup, .. }: &Shared) -> Option<Self> {
        (!job.may_resume() && !job.folder.is_shared())
            .then(|| Self { worker: job.unit(setup.unit), attempt: setup.attempt.number })
    }

    /// Gives the item the spare, if there is one. The kernel refuses if the item has files of its own.
    pub fn lend(&self, item: &Unit, generation: u32) {
        let _ = fs::rename(self.worker.spare_dir(self.attempt, generation), item.dir());
    }

    /// Takes the item's folder if it is as new, and says whether it did.
    pub fn take_back(&self, item: &Unit, generation: u32) -> bool {
        let work = item.work_dir(generation);
        let count = |dir: &Path| fs::read_dir(dir).map(|entries| entries.take(2).count()).ok();
        let mode = |dir: &Path| fs::symlink_metadata(dir).map(|found| found.permissions()).ok();
        count(&work) == Some(0)
            && count(item.dir()) == Some(1)
            && mode(&work) == mode(item.dir())
            && fs::rename(item.dir(), self.worker.spare_dir(self.attempt, generation)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_an_untouched_folder_moves_and_only_to_an_item_without_one() {
        let root = tempfile::tempdir().unwrap();
        let spare = Spare { worker: Unit::at(root.path().into()), attempt: 1 };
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
