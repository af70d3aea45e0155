//! Units that wait for room in the queue. They can be held, updated and cancelled like any other.
//!
//! A control writes its record and then looks for a receipt, and a submitter does the reverse, so
//! one of the two tells the scheduler.

use std::{ops::Range, time::Duration};

use sendoff_backend::{Control, Settings};
use sendoff_store::{Result, unit::StopMarker};

use super::{Batch, StoredJob, UnitView, observe, view::Update};

fn units(batch: &Batch, positions: Range<u64>) -> impl Iterator<Item = u64> {
    positions.filter_map(|position| batch.units.get(position))
}

impl StoredJob {
    /// What a unit should be queued with now.
    fn wanted(&self, view: &UnitView) -> Result<Settings> {
        Ok(Settings { hold: self.was_held(view)?.then_some(true), ..self.settings(view)? })
    }

    /// How many units at the start of `positions` can share a submission, and with what settings.
    pub(super) fn alike(&self, batch: &Batch, positions: Range<u64>) -> Result<(u64, Settings)> {
        let (mut count, mut shared) = (0, None);
        for index in units(batch, positions) {
            let view = self.read_unit(index)?;
            if view.submission.batch == batch.name && !view.is_finished() {
                let own = self.wanted(&view)?;
                if shared.as_ref().is_some_and(|shared| *shared != own) {
                    break;
                }
                shared = Some(own);
            }
            count += 1;
        }
        Ok((count, shared.unwrap_or_else(|| batch.options.clone())))
    }

    /// Passes on the controls that came while a part was being submitted with `sent`.
    pub(super) fn catch_up(
        &self,
        batch: &Batch,
        positions: Range<u64>,
        sent: &Settings,
    ) -> Result<()> {
        let (mut unwanted, mut held, mut released) = (Vec::new(), Vec::new(), Vec::new());
        for index in units(batch, positions) {
            let view = self.read_unit(index)?;
            if view.submission.batch != batch.name || view.attempt()?.is_some() {
                continue;
            }
            if view.is_finished() || view.stop_marker().is_some() {
                unwanted.push(view);
                continue;
            }
            let wanted = self.wanted(&view)?;
            if wanted != (Settings { hold: wanted.hold, ..sent.clone() }) {
                for number in 1..=view.listing.last::<Update>() {
                    let update: Update = view.unit.read(number)?;
                    if update.submission == view.submission_number {
                        self.tell(&self.queued([&view])?, &Control::Update(update.options.into()))?;
                    }
                }
            }
            match (sent.is_held(), wanted.is_held()) {
                (false, true) => held.push(view),
                (true, false) => released.push(view),
                _ => {}
            }
        }
        [(unwanted, Control::Cancel), (held, Control::Hold), (released, Control::Release)]
            .iter()
            .try_for_each(|(views, control)| self.tell(&self.queued(views)?, control))
    }

    /// Whether any of these units has yet to finish, once the scheduler's word has been acted on.
    pub(super) fn are_any_unfinished(&self, batch: &Batch, positions: Range<u64>) -> Result<bool> {
        let seen = observe(units(batch, positions).map(|index| (self, index)), false)?;
        Ok(seen.iter().any(|seen| !seen.view.is_finished()))
    }

    /// A wait for room counts against `max_pending`.
    pub(super) fn expire_backlog(&self, batch: &Batch, first: u64, waited: Duration) -> Result<()> {
        match batch.options.max_pending.is_some_and(|limit| waited >= limit.0) {
            true => self
                .cancel_units(units(batch, first..batch.units.len()), StopMarker::PendingTooLong),
            false => Ok(()),
        }
    }
}
