//! The version of the folder's format, and how a binary file states it.

use std::path::Path;

use crate::{Result, err, error};

/// The format of every binary file, and of each job that a build of that format reads rightly.
pub const VERSION: u32 = 1;
/// The format of a job that reuses other jobs' items, or whose inputs are another job's results.
pub const LATEST: u32 = 2;
const MAGIC: &[u8; 8] = b"SENDOFF\0";
pub(crate) const PREAMBLE_BYTES: usize = 12;

pub(crate) fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

pub(crate) fn check_preamble(bytes: &[u8], path: &Path) -> Result<()> {
    match bytes.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk) {
        Some(version) => check(u32::from_le_bytes(*version), path),
        None => Err(error::damaged(path, "it does not start as sendoff's files do")),
    }
}

/// Refuses a format that this build does not know.
pub fn check(version: u32, path: &Path) -> Result<()> {
    match version {
        0 => Err(error::damaged(path, "its format is 0")),
        1..=LATEST => Ok(()),
        _ => Err(err!(
            Data,
            "{} has format {version}, and this sendoff reads up to format {LATEST}; upgrade sendoff",
            path.display()
        )),
    }
}

pub(crate) fn checksum(parts: &[&[u8]]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize().to_le_bytes()
}
