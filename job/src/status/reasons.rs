//! What a job said of its own failure, and what its runner warns of.

use std::io::Read;

use sendoff_store::{Failure, Result, Stream, error_line, files};

use crate::{StoredJob, reconcile::Observation};

const MAX_WARNING_BYTES: u64 = 2048;
/// The warnings of a packed map are looked for among this many of its first items.
const PACKED_ITEMS_LISTED: u64 = 10_000;
/// Of those that have a folder, this many are read.
const PACKED_ITEMS_READ: usize = 20;

impl StoredJob {
    /// The stream that an item's errors last went to, which a restart may have changed.
    pub(super) fn error_stream(&self, item: u64) -> Result<Stream> {
        Ok(match self.storage.unit_of(item)? {
            Some(unit) => self.settings(&self.read_unit(unit)?)?.error_stream(),
            None => self.spec.options.error_stream(),
        })
    }

    /// The line of an item's log that explains an exit code or a signal. Other failures explain themselves.
    pub(super) fn error_line(&self, item: u64, failure: &Failure) -> Option<String> {
        if !matches!(failure, Failure::Exit { .. } | Failure::Signal { .. }) {
            return None;
        }
        let (log, part) = self.storage.failed_log(item, self.error_stream(item).ok()?).ok()??;
        error_line::read(&log, part)
    }

    /// The warning of an item, or the first of the whole array's. `units` are those that run it.
    pub(super) fn warning(&self, item: Option<u64>, units: &[Observation]) -> Option<String> {
        let has_started = |unit: &Observation| unit.view.attempts() > 0;
        if !units.iter().any(has_started) {
            return None;
        }
        let named = |item| Some(format!("{}: {}", self.item_id(item), self.read_warning(item)?));
        let mut listed = units.iter().filter(|unit| unit.view.listing.has_warning());
        match (item, self.is_packed()) {
            (Some(item), true) => self.read_warning(item),
            (Some(item), false) => listed.next().and_then(|_| self.read_warning(item)),
            (None, false) => listed.find_map(|unit| named(unit.view.index)),
            (None, true) => {
                let items = self.paths.items_with_folders(self.spec.len.min(PACKED_ITEMS_LISTED));
                let mut items = Vec::from_iter(items.ok()?);
                items.sort_unstable();
                items.into_iter().take(PACKED_ITEMS_READ).find_map(named)
            }
        }
    }

    fn read_warning(&self, item: u64) -> Option<String> {
        let (file, mut bytes) = (files::open(&self.item(item).warning()).ok()??, Vec::new());
        file.take(MAX_WARNING_BYTES).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim().to_owned()).filter(|text| !text.is_empty())
    }
}
