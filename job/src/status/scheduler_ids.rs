//! The scheduler's ids for a job, and finding a job by one of them.

use sendoff_store::{Result, unit::Attempt};

use crate::StoredJob;

impl StoredJob {
    /// The id of the scheduler job that runs an item now.
    pub fn scheduler_id(&self, item: u64) -> Result<Option<String>> {
        let Some(unit) = self.storage.unit_of(item)? else { return Ok(None) };
        Ok(self.queued(&self.read_unit(unit)?)?.map(|queued| queued.id.id))
    }

    /// The ids that the scheduler gave when the job was first submitted.
    pub(super) fn first_scheduler_ids(&self) -> Result<Vec<String>> {
        Ok(self
            .first_parts()?
            .iter()
            .flat_map(|part| part.receipt.all())
            .map(|id| id.id.clone())
            .collect())
    }

    /// `Some` if the scheduler has had this job under that id, with the item if the id was that item's alone.
    pub fn known_to_scheduler_as(&self, id: &str) -> Result<Option<Option<u64>>> {
        let firsts = self.first_scheduler_ids()?;
        let is_first = firsts.iter().any(|first| first == id);
        if self.is_array() && is_first && firsts.len() as u64 != self.spec.len {
            return Ok(Some(None));
        }
        // The receipts are cheaper to search than the folders of all units.
        let is_on_a_receipt = self.first_parts()?.iter().any(|part| {
            (0..).map_while(|slot| self.id_in_part(part, slot)).any(|element| element.id == id)
        });
        if !self.is_array() || is_on_a_receipt || !self.paths.later_batches()?.is_empty() {
            for unit in 0..self.storage.unit_count()? {
                let view = self.read_unit(unit)?;
                if self.queued(&view)?.is_some_and(|queued| queued.id.id == id)
                    || view.all::<Attempt>()?.iter().any(|attempt| attempt.scheduler_id == id)
                {
                    return Ok(Some(self.storage.item_of(unit)));
                }
            }
        }
        Ok(is_first.then_some(None))
    }
}
