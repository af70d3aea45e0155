//! Whole files that appear complete or not at all.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError},
    io::ErrorKind::*,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::{Serialize, de::DeserializeOwned};
use tempfile::NamedTempFile;

use crate::{IoContext, Result, error, failpoint};

/// Whoever can write the folder can run code as its owner, so no mode lets others write.
pub const READABLE: u32 = 0o644;
pub const RUNNABLE: u32 = 0o755;
pub const SECRET: u32 = 0o600;

/// How long a forked child may take to start its program, which closes what it inherited.
const FORK_PATIENCE: Duration = Duration::from_secs(10);

/// A pending file is named by this, its final name, a dot and random letters.
const PENDING: &str = ".tmp.";

/// Around the last member of a JSON object, which is the checksum of the text before it.
const CRC_OPENS: &str = ",\n  \"crc\": \"";
const CRC_CLOSES: &str = "\"\n}\n";

pub(crate) fn crc(text: &str) -> String {
    format!("{:08x}", crc32fast::hash(text.as_bytes()))
}

/// A file that is being written, and that nobody sees until it is committed.
pub struct PendingFile {
    temp: NamedTempFile,
    path: PathBuf,
}

impl PendingFile {
    /// Starts the file that will be `path`, and makes its folder if need be.
    pub fn new(path: &Path, mode: u32) -> Result<Self> {
        let dir = path.parent().unwrap_or(Path::new("."));
        let prefix = format!("{PENDING}{}.", path.file_name().unwrap_or_default().display());
        let open = || {
            failpoint::step();
            let mut builder = tempfile::Builder::new();
            builder.prefix(&prefix);
            builder.rand_bytes(12).permissions(Permissions::from_mode(mode)).tempfile_in(dir)
        };
        let temp = match open() {
            Err(cause) if cause.kind() == NotFound => make_dir(dir).map(|()| open())?,
            opened => opened,
        };
        Ok(Self { temp: temp.doing("write in", dir)?, path: path.to_owned() })
    }

    pub fn holding(path: &Path, mode: u32, bytes: &[u8]) -> Result<Self> {
        let draft = Self::new(path, mode)?;
        failpoint::write_all(draft.file(), bytes).doing("write", path)?;
        Ok(draft)
    }

    pub fn json(path: &Path, value: &impl Serialize) -> Result<Self> {
        let text = serde_json::to_string_pretty(value).doing("write", path)?;
        let text = match text.strip_suffix("\n}") {
            Some(members) => format!("{members}{CRC_OPENS}{}{CRC_CLOSES}", crc(members)),
            None => text + "\n",
        };
        Self::holding(path, READABLE, text.as_bytes())
    }

    pub fn file(&self) -> &File {
        self.temp.as_file()
    }

    /// Commits the file in place of any that is there.
    pub fn replace(self) -> Result<()> {
        self.file().sync_data().doing("write", &self.path)?;
        failpoint::step();
        self.temp.persist(&self.path).map(drop).doing("write", &self.path)
    }

    /// Commits a program, unless one of its length is there, which jobs may be running.
    ///
    /// A file cannot be run while it is open for writing, as it also is in any child that another
    /// thread has forked meanwhile. Such a child shares the lock, which shows when all have let go.
    pub fn install(self) -> Result<()> {
        let (file, temp) = self.temp.into_parts();
        let length =
            file.sync_data().and_then(|()| file.metadata()).doing("write", &self.path)?.len();
        let _ = file.try_lock();
        drop(file);
        let (reader, began) = (File::open(&temp).doing("write", &self.path)?, Instant::now());
        while matches!(reader.try_lock_shared(), Err(TryLockError::WouldBlock))
            && began.elapsed() < FORK_PATIENCE
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        drop(reader);
        failpoint::step();
        let is_there = || fs::metadata(&self.path).is_ok_and(|kept| kept.len() == length);
        if fs::hard_link(&temp, &self.path).is_ok() || is_there() {
            return Ok(());
        }
        temp.persist(&self.path).doing("write", &self.path)
    }

    /// Commits the file unless one is there. Of all who race, exactly one gets the file back.
    pub fn claim(self) -> Result<Option<File>> {
        self.file().sync_data().doing("write", &self.path)?;
        failpoint::step();
        let linked = fs::hard_link(self.temp.path(), &self.path);
        failpoint::step();
        // NFS may report failure for a link that it made; the link count knows.
        let ours = || fs::metadata(self.temp.path()).is_ok_and(|found| found.nlink() == 2);
        match linked {
            Err(cause) if !ours() && cause.kind() == AlreadyExists => Ok(None),
            Err(cause) if !ours() => Err(error::io("write", &self.path, cause)),
            _ => Ok(Some(self.temp.into_file())),
        }
    }
}

/// Writes `value` as JSON unless the file exists, and says whether it did.
pub fn claim_json(path: &Path, value: &impl Serialize) -> Result<bool> {
    Ok(PendingFile::json(path, value)?.claim()?.is_some())
}

/// Makes an empty file, whose name says everything.
pub fn touch(path: &Path) -> Result<()> {
    append(path).map(drop)
}

/// Opens a log for appending, and makes its folder if need be.
pub fn append(path: &Path) -> Result<File> {
    failpoint::step();
    let open = || OpenOptions::new().create(true).append(true).mode(READABLE).open(path);
    match (open(), path.parent()) {
        (Err(cause), Some(dir)) if cause.kind() == NotFound => make_dir(dir).map(|()| open())?,
        (opened, _) => opened,
    }
    .doing("write", path)
}

pub fn make_dir(path: &Path) -> Result<()> {
    failpoint::step();
    DirBuilder::new().recursive(true).mode(RUNNABLE).create(path).doing("create the folder", path)
}

/// Takes from others the right to write a file that another program made, if that can be done.
pub fn protect(path: &Path) {
    if let Ok(mode) = fs::metadata(path).map(|found| found.mode())
        && mode & 0o022 != 0
    {
        let _ = fs::set_permissions(path, Permissions::from_mode(mode & RUNNABLE));
    }
}

/// Makes the names in a folder survive a loss of power, where the file system can.
pub fn sync_dir(path: &Path) {
    let _ = File::open(path).and_then(|dir| dir.sync_all());
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: std::io::Result<T>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == NotFound => Ok(None),
        other => other.map(Some).doing("read", path),
    }
}

/// An object without its checksum is taken as it is, so that a person can mend one.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(bytes) = if_present(fs::read(path), path)? else { return Ok(None) };
    let mut text = String::from_utf8(bytes).map_err(|why| error::damaged(path, why))?;
    if let Some((members, sum)) =
        text.strip_suffix(CRC_CLOSES).and_then(|text| text.rsplit_once(CRC_OPENS))
    {
        if crc(members) != sum {
            return Err(error::damaged(path, "its checksum is wrong"));
        }
        text.replace_range(members.len().., "}");
    }
    serde_json::from_str(&text).map(Some).map_err(|why| error::damaged(path, why))
}

/// Reads a file that a listing or another record has shown to exist.
pub fn expect_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_json(path)?.ok_or_else(|| error::missing(path))
}

/// Removes the pending files that killed processes have left, where `is_stale` accepts the final name.
pub fn remove_pending(dir: &Path, is_stale: impl Fn(&str) -> bool) {
    for path in children(dir) {
        let name = name_of(&path);
        let parts = name.strip_prefix(PENDING).and_then(|name| name.rsplit_once('.'));
        if parts.is_some_and(|(file, _)| is_stale(file)) {
            let _ = fs::remove_file(path);
        }
    }
}

/// The names in a folder, or none if it does not exist. Listing also refreshes an NFS client's cache.
pub fn list(dir: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in if_present(fs::read_dir(dir), dir)?.into_iter().flatten() {
        let name = entry.doing("list", dir)?.file_name().into_string();
        names.extend(name.ok().filter(|name| !name.starts_with('.')));
    }
    Ok(names)
}

/// The paths in a folder, hidden ones too. What cannot be listed is left out.
pub fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// True for the file of a [`PendingFile`], which its writer may have left behind.
pub fn is_pending(path: &Path) -> bool {
    name_of(path).starts_with(PENDING)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_of_many_racers_wins_a_claim() {
        let dir = tempfile::tempdir().unwrap();
        let path = &dir.path().join("new/claim");
        let winners: Vec<u32> = std::thread::scope(|scope| {
            let race = |n| scope.spawn(move || claim_json(path, &n).unwrap().then_some(n));
            let racers: Vec<_> = (0..16).map(race).collect();
            racers.into_iter().filter_map(|racer| racer.join().unwrap()).collect()
        });
        assert_eq!(winners, [expect_json::<u32>(path).unwrap()]);
        assert_eq!(fs::read_dir(dir.path().join("new")).unwrap().count(), 1);
    }

    #[test]
    fn a_program_is_installed_once_no_copy_of_it_is_open_for_writing() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("program");
        let draft = || PendingFile::holding(&path, RUNNABLE, b"#!/bin/sh\n").unwrap();
        fs::write(&path, "#!").unwrap();
        let first = draft();
        let inherited = first.file().try_clone().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| first.install().unwrap());
            std::thread::sleep(Duration::from_millis(100));
            assert_eq!(fs::read(&path).unwrap(), b"#!");
            drop(inherited);
        });
        let installed = fs::metadata(&path).unwrap().ino();
        draft().install().unwrap();
        assert_eq!(fs::metadata(&path).unwrap().ino(), installed);
        assert!(std::process::Command::new(&path).status().unwrap().success());
    }
}
