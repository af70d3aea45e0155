//! A job's logs, and where its files are.

use std::{ops::Range, os::unix::fs::FileExt, path::PathBuf};

use sendoff_store::{IoContext, Result, Stream, files};
use serde_bytes::ByteBuf;

use crate::{Paths, StoredJob};

const CHUNK_BYTES: u64 = 1 << 20;

impl StoredJob {
    /// Up to a megabyte of an item's log, from `offset` on.
    pub fn read_log(
        &self,
        item: u64,
        stream: Stream,
        rank: u32,
        mut offset: u64,
    ) -> Result<ByteBuf> {
        for (path, part) in self.storage.log_parts(item, stream, rank)? {
            let Some(file) = files::open(&path)? else { continue };
            let end = part.end.min(file.metadata().doing("read", &path)?.len());
            let length = end.saturating_sub(part.start);
            if offset < length {
                let mut bytes = vec![0; CHUNK_BYTES.min(length - offset) as usize];
                file.read_exact_at(&mut bytes, part.start + offset).doing("read", &path)?;
                return Ok(bytes.into());
            }
            offset -= length;
        }
        Ok(ByteBuf::new())
    }

    pub fn log_length(&self, item: u64, stream: Stream, rank: u32) -> Result<u64> {
        let length = |(path, part): (PathBuf, Range<u64>)| {
            Ok(files::length(&path)?.min(part.end).saturating_sub(part.start))
        };
        self.storage.log_parts(item, stream, rank)?.into_iter().map(length).sum()
    }

    pub fn paths(&self, item: u64) -> Result<Paths> {
        let (own, generation) = self.latest_checkpoints(item)?;
        let log = |stream| -> Result<PathBuf> {
            let last = self.storage.log_parts(item, stream, 0)?.pop();
            Ok(last.map_or_else(|| own.log(stream, 0), |(path, _)| path))
        };
        let queued = self.queued_for(item)?;
        if self.is_array()
            && !self.is_packed()
            && self.spec.owner == nix::unistd::getuid().as_raw()
            && self.has_finished(Some(item))?
        {
            own.restore_empty(generation);
        }
        Ok(Paths {
            dir: own.dir().to_owned(),
            stdout: log(Stream::Stdout)?,
            stderr: log(Stream::Stderr)?,
            work: own.work_dir(generation),
            checkpoints: own.checkpoints(generation).dir().to_owned(),
            script: queued.as_ref().map(|queued| queued.script.to_path_buf()),
            scheduler_log: queued.map(|queued| self.scheduler_log(&queued.id.id)),
        })
    }
}
