//! A file that is held open to be copied, and the bytes that differ in its copy.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use sendoff_store::{Error, IoContext, Result, err};

/// Unlike the program's path, this stays right after cargo has replaced the file.
const OWN_BYTES: &str = "/proc/self/exe";
const CHUNK_BYTES: u64 = 256 << 10;

/// Bytes that a copy has in place of those at an offset.
pub(super) type Patch = (u64, Vec<u8>);

/// The program or a library, as this process loaded it.
pub struct Source {
    pub(super) file: File,
    pub(super) path: PathBuf,
    pub(super) length: u64,
    /// The date of a library. The kernel lets nobody write a program that is running.
    modified: Option<SystemTime>,
    pub(super) patches: Vec<Patch>,
}

impl Source {
    pub(super) fn program() -> Result<Self> {
        Ok(Self { modified: None, ..Self::library(Path::new(OWN_BYTES))? })
    }

    pub(super) fn library(path: &Path) -> Result<Self> {
        let file = File::open(path).doing("read", path)?;
        let found = file.metadata().doing("read", path)?;
        let (length, modified) = (found.len(), found.modified().ok());
        Ok(Self { file, path: path.to_owned(), length, modified, patches: Vec::new() })
    }

    /// Writes the copy. The inner error is that of `to`.
    pub(super) fn write_to(&self, mut to: impl Write) -> Result<io::Result<()>> {
        let mut chunk = Vec::new();
        for start in (0..self.length).step_by(CHUNK_BYTES as usize) {
            chunk.resize((self.length - start).min(CHUNK_BYTES) as usize, 0);
            let read = self.file.read_exact_at(&mut chunk, start);
            // The check precedes the write, so that a copy of a changed file is never complete.
            self.check_unchanged()?;
            match read {
                Err(cause) if cause.kind() == io::ErrorKind::StaleNetworkFileHandle => {
                    return Err(replaced(&self.path));
                }
                read => read.doing("read", &self.path)?,
            }
            self.patch(&mut chunk, start);
            if let Err(cause) = to.write_all(&chunk) {
                return Ok(Err(cause));
            }
        }
        Ok(Ok(()))
    }

    /// The hash of the copy.
    pub(super) fn hash(&self) -> Result<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        self.write_to(&mut hasher)?.doing("read", &self.path)?;
        Ok(hasher.finalize())
    }

    fn patch(&self, chunk: &mut [u8], start: u64) {
        let end = start + chunk.len() as u64;
        for (offset, bytes) in &self.patches {
            for at in start.max(*offset)..end.min(offset.saturating_add(bytes.len() as u64)) {
                chunk[(at - start) as usize] = bytes[(at - offset) as usize];
            }
        }
    }

    /// An open file outlasts a rebuild, but `cp` writes into the file that is there.
    fn check_unchanged(&self) -> Result<()> {
        let Some(modified) = self.modified else { return Ok(()) };
        let now = self.file.metadata().and_then(|found| Ok((found.len(), found.modified()?)));
        match now.is_ok_and(|now| now == (self.length, modified)) {
            true => Ok(()),
            false => Err(replaced(&self.path)),
        }
    }
}

/// The error for a library whose loaded form can no longer be read.
pub(super) fn replaced(path: &Path) -> Error {
    err!(
        "the library {} has been changed or removed since this program loaded it, so a job would not \
         run the same code; start the program again",
        path.display()
    )
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_patch_may_span_two_chunks_or_lie_past_the_end() {
        let (file, size) = (tempfile::NamedTempFile::new().unwrap(), CHUNK_BYTES as usize);
        fs::write(&file, vec![0; size + 2]).unwrap();
        let patches = vec![(CHUNK_BYTES - 1, vec![1, 2]), (u64::MAX, vec![3, 4])];
        let (source, mut copy) = (Source::library(file.path()).unwrap(), Vec::new());
        Source { patches, ..source }.write_to(&mut copy).unwrap().unwrap();
        assert_eq!(copy[size - 2..], [0, 1, 2, 0]);
    }
}
