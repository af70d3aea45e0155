//! Removing what another process may be about to use, without a lock and without a clock.
//!
//! A collector first *marks* a thing, by making an empty folder of its name, and only then looks
//! for its users. A user first writes down its need, and only then *unmarks* the thing, by removing
//! that folder. The thing is removed by renaming it into the folder, so exactly one of them wins,
//! and a user that still finds the thing after unmarking it is safe.

use std::{
    fs,
    io::ErrorKind::NotFound,
    path::{Path, PathBuf},
};

use crate::{Folder, IoContext, Result, files, id, snapshots};

/// One collector's marks, and what it has removed. Dropping it deletes both.
pub struct Trash(PathBuf);

impl Trash {
    /// Holds a folder for each collector.
    pub fn home(folder: &Folder) -> PathBuf {
        folder.root().join(".gc")
    }

    pub fn new(folder: &Folder) -> Result<Self> {
        let dir = Self::home(folder).join(format!("{}.{}", id::generate(), std::process::id()));
        files::make_dir(&dir).map(|()| Self(dir))
    }

    fn mark_of(&self, path: &Path) -> PathBuf {
        self.0.join(path.file_name().unwrap_or_default())
    }

    pub fn mark(&self, path: &Path) -> Result<()> {
        files::make_dir(&self.mark_of(path))
    }

    /// Removes what is marked, unless it has been unmarked or is gone, and says whether it did.
    pub fn remove(&self, path: &Path) -> Result<bool> {
        let inside = self.mark_of(path).join("doomed");
        match fs::rename(path, &inside) {
            // NFS may report failure for a rename that it made.
            Err(cause) if cause.kind() == NotFound => files::exists(&inside),
            moved => moved.map(|()| true).doing("remove", path),
        }
    }

    /// Frees the space.
    pub fn empty(self) -> Result<()> {
        match fs::remove_dir_all(&self.0) {
            Err(cause) if cause.kind() == NotFound => Ok(()),
            emptied => emptied.doing("remove", &self.0),
        }
    }
}

impl Drop for Trash {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl Folder {
    /// Keeps every running collector from removing these. Whether one already has, the caller must look.
    ///
    /// A snapshot's directory has a mark of its own, since a collector may have taken the launcher
    /// and not yet the directory. It is unmarked with the snapshot.
    pub fn unmark(&self, paths: &[PathBuf]) -> Result<()> {
        let home = Trash::home(self);
        for collector in files::list(&home)? {
            // A mark that is listed is one that this host no longer remembers as missing.
            let marks = files::list(&home.join(&collector))?;
            let names = paths.iter().flat_map(|path| [path.clone(), snapshots::dir_of(path)]);
            let names = names.map(|path| files::name_of(&path));
            for name in names.filter(|name| marks.contains(name)) {
                let _ = fs::remove_dir(home.join(&collector).join(name));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_the_user_or_the_collector_wins() {
        let dir = tempfile::tempdir().unwrap();
        let (folder, path) = (Folder::new(dir.path()).unwrap(), dir.path().join("thing"));
        for round in 0..200 {
            files::touch(&path).unwrap();
            let trash = Trash::new(&folder).unwrap();
            trash.mark(&path).unwrap();
            let unmark = || folder.unmark(std::slice::from_ref(&path)).map(|()| path.exists());
            let remove = || trash.remove(&path).unwrap();
            let (is_kept, is_taken) = match round {
                0 => (unmark().unwrap(), remove()),
                _ => std::thread::scope(|scope| {
                    let taker = scope.spawn(remove);
                    (unmark().unwrap(), taker.join().unwrap())
                }),
            };
            assert!(is_kept != is_taken && (is_kept || round > 0));
            assert_eq!(path.exists(), is_kept);
        }
    }

    #[test]
    fn a_snapshots_directory_is_spared_after_its_launcher_has_gone() {
        let dir = tempfile::tempdir().unwrap();
        let (folder, launcher) = (Folder::new(dir.path()).unwrap(), dir.path().join("snapshot"));
        let (trash, rest) = (Trash::new(&folder).unwrap(), snapshots::dir_of(&launcher));
        files::touch(&launcher).and(files::make_dir(&rest)).unwrap();
        trash.mark(&launcher).and(trash.mark(&rest)).unwrap();
        assert!(trash.remove(&launcher).unwrap());
        folder.unmark(&[launcher]).unwrap();
        assert!(!trash.remove(&rest).unwrap() && rest.exists());
    }

    #[test]
    fn a_later_collectors_doom_does_not_revive_one_that_was_lifted() {
        let dir = tempfile::tempdir().unwrap();
        let (folder, path) = (Folder::new(dir.path()).unwrap(), dir.path().join("thing"));
        files::touch(&path).unwrap();
        let [first, second] = [(); 2].map(|()| Trash::new(&folder).unwrap());
        first.mark(&path).unwrap();
        folder.unmark(std::slice::from_ref(&path)).unwrap();
        second.mark(&path).unwrap();
        assert!(!first.remove(&path).unwrap() && path.exists());
    }
}
