//! The copies of programs that jobs run.
//!
//! A job starts `bin/HASH`, which is usually the program. For a program with shared libraries of its
//! own it is a launcher, which is written last, and the directory `bin/HASH.d` holds the rest.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::File,
    io::{self, Seek},
    path::{Path, PathBuf},
};

use crate::{
    Folder, IoContext, PendingFile, Result, failpoint,
    files::{self, RUNNABLE},
};

/// What the name of a snapshot's directory adds to that of its launcher.
pub const DIR_SUFFIX: &str = ".d";
/// The program, in a snapshot's directory.
pub const PROGRAM: &str = "program";
/// The libraries, in a snapshot's directory. Every program that a job starts looks for this name
/// beside itself, so it is one that no other has.
pub const LIBRARIES: &str = "sendoff-libraries";

const NAME_LENGTH: usize = 32;

/// The name of the snapshot that has this hash.
pub fn name(hash: &blake3::Hash) -> String {
    hash.to_hex()[..NAME_LENGTH].to_owned()
}

/// The name of the snapshot that a file or directory in `bin` belongs to.
pub fn name_of(path: &Path) -> String {
    let name = files::name_of(path);
    name.strip_suffix(DIR_SUFFIX).unwrap_or(&name).to_owned()
}

/// The directory that a snapshot has if it has libraries.
pub fn dir_of(snapshot: &Path) -> PathBuf {
    OsString::from_iter([snapshot.as_os_str(), DIR_SUFFIX.as_ref()]).into()
}

/// A link, in a snapshot's directory, to a further directory that is searched for libraries.
pub fn search_link(number: usize) -> String {
    format!("sendoff-search.{number}")
}

/// Has `write` make a file of a snapshot, unless a whole one is there.
pub fn keep_file(path: &Path, length: u64, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    if files::length(path).is_ok_and(|kept| kept == length) {
        return Ok(());
    }
    let pending = PendingFile::new(path, RUNNABLE)?;
    failpoint::step();
    write(pending.file())?;
    pending.install()
}

/// Makes a link of a snapshot, unless it is there.
pub fn keep_link(path: &Path, target: &Path) -> Result<()> {
    files::make_dir(path.parent().unwrap_or(path))?;
    match std::os::unix::fs::symlink(target, path) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.doing("make the link", path),
    }
}

/// What a folder has of one snapshot.
#[derive(Default)]
pub struct StoredSnapshot {
    /// The program or the launcher. Without it, the snapshot is half written or half removed.
    pub file: Option<PathBuf>,
    pub dir: Option<PathBuf>,
}

impl StoredSnapshot {
    /// In the order of removal, so that a launcher does not outlast what it starts.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.file.iter().chain(&self.dir)
    }

    /// The file that a process runs.
    pub fn program(&self) -> Option<PathBuf> {
        self.dir.as_ref().map(|dir| dir.join(PROGRAM)).or_else(|| self.file.clone())
    }
}

impl Folder {
    pub fn snapshots(&self) -> PathBuf {
        self.root().join("bin")
    }

    pub fn stored_snapshots(&self) -> Result<Vec<StoredSnapshot>> {
        let (home, mut stored) = (self.snapshots(), BTreeMap::<String, StoredSnapshot>::new());
        for listed in files::list(&home)? {
            let path = home.join(&listed);
            let name = name_of(&path);
            if name.len() == NAME_LENGTH && name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                match name == listed {
                    true => stored.entry(name).or_default().file = Some(path),
                    false => stored.entry(name).or_default().dir = Some(path),
                }
            }
        }
        Ok(stored.into_values().collect())
    }

    /// Keeps a copy of a program under `name`, unless a whole one is there.
    pub fn keep_snapshot(&self, name: &str, mut program: &File) -> Result<PathBuf> {
        let path = self.snapshots().join(name);
        let length = program.metadata().doing("read the program for", &path)?.len();
        keep_file(&path, length, |mut copy| {
            program
                .rewind()
                .and_then(|()| io::copy(&mut program, &mut copy))
                .map(drop)
                .doing("write", &path)
        })?;
        Ok(path)
    }
}
