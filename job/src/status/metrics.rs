//! Reading what one of a job's own items has reported.

use std::os::unix::fs::FileExt;

use sendoff_store::{Attachment, IoContext, Metrics, Result, files, metrics, tail};
use serde_bytes::ByteBuf;

use crate::{StoredJob, UnitView};

const PAGE_BYTES: u64 = 4 << 20;

impl StoredJob {
    /// Up to a few megabytes of an item's lines of metrics, from `offset` on.
    pub fn read_metrics(&self, item: u64, offset: u64) -> Result<ByteBuf> {
        let path = self.item(item).metrics(self.storage.checkpoint_generation(item)?);
        let Some(file) = files::open(&path)? else {
            let attached = self.storage.attachment(item, Attachment::Metrics)?.unwrap_or_default();
            return Ok(attached.get(offset as usize..).unwrap_or_default().to_vec().into());
        };
        let left = file.metadata().doing("read", &path)?.len().saturating_sub(offset);
        let mut bytes = vec![0; left.min(PAGE_BYTES) as usize];
        // An attempt that has just resumed may have cut the file short.
        let read = file.read_at(&mut bytes, offset).doing("read", &path)?;
        bytes.truncate(read);
        Ok(bytes.into())
    }

    /// `unit` is the one that runs the item, if that has been decided.
    pub(super) fn latest_metrics(&self, item: u64, unit: Option<&UnitView>) -> Option<Metrics> {
        let generation = match self.is_packed() {
            true => unit.and(self.storage.checkpoint_generation(item).ok())?,
            false => {
                unit.filter(|it| it.listing.has_metrics(it.submission.generation))?
                    .submission
                    .generation
            }
        };
        let (path, most) = (self.item(item).metrics(generation), metrics::MAX_RECORD_BYTES as u64);
        let attached = || self.storage.attachment(item, Attachment::Metrics).ok()?;
        let text =
            tail::last_bytes(&path, 0..u64::MAX, most).map(String::into_bytes).or_else(attached)?;
        Some(metrics::latest(&text)).filter(|latest| !latest.is_empty())
    }
}
