//! A job's logs, and where its files are.

use std::{fs::File, ops::Range, os::unix::fs::FileExt, path::PathBuf};

use sendoff_store::{Result, error::Doing, files, unit::Stream};
use serde_bytes::ByteBuf;

use super::StoredJob;
use crate::Paths;

const CHUNK_BYTES: u64 = 1 << 20;

impl StoredJob {
    /// The parts of files that make up an item's log, in order.
    pub(super) fn log_parts(
        &self,
        item: u64,
        stream: Stream,
        rank: u32,
    ) -> Result<Vec<(PathBuf, Range<u64>)>> {
        match (self.is_packed(), rank) {
            (true, 0) => self.packed().printed(item, stream),
            (true, _) => Ok(Vec::new()),
            (false, _) => Ok(vec![(self.item(item).log(stream, rank), 0..u64::MAX)]),
        }
    }

    pub fn read_log(
        &self,
        item: u64,
        stream: Stream,
        rank: u32,
        mut offset: u64,
    ) -> Result<ByteBuf> {
        for (path, part) in self.log_parts(item, stream, rank)? {
            let Some(file) = files::if_present(File::open(&path), &path)? else { continue };
            let length = part
                .end
                .min(file.metadata().doing("read", &path)?.len())
                .saturating_sub(part.start);
            if offset < length {
                let mut bytes = vec![0; CHUNK_BYTES.min(length - offset) as usize];
                return file
                    .read_exact_at(&mut bytes, part.start + offset)
                    .doing("read", &path)
                    .map(|()| bytes.into());
            }
            offset -= length;
        }
        Ok(ByteBuf::new())
    }

    pub fn paths(&self, item: u64) -> Result<Paths> {
        let (own, generation) = self.latest_checkpoints(item)?;
        let log = |stream| -> Result<PathBuf> {
            Ok(self
                .log_parts(item, stream, 0)?
                .pop()
                .map_or_else(|| own.log(stream, 0), |(path, _)| path))
        };
        let place = self
            .unit_of(item)?
            .map(|unit| self.scheduler_job(&self.read_unit(unit)?))
            .transpose()?
            .flatten();
        Ok(Paths {
            dir: own.dir().to_owned(),
            stdout: log(Stream::Stdout)?,
            stderr: log(Stream::Stderr)?,
            work: own.work_dir(generation),
            checkpoints: own.checkpoints(generation).dir().to_owned(),
            script: place.as_ref().map(|place| place.queued.script.to_path_buf()),
            scheduler_log: place.map(|place| self.scheduler_log(&place.queued.id.id)),
        })
    }
}
