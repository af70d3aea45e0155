//! What the tending thread makes of a site's Kafka records: reasons to look, and holds for the history.

use std::{collections::HashMap, sync::Arc};

use sendoff_backend::{Notifications, Queued};
use sendoff_store::Result;

use super::StoredJob;

/// One job's share of a feed.
pub(super) struct Listener {
    feed: Arc<dyn Notifications>,
    /// How many of the feed's records have been gone through.
    count: u64,
    /// The number of the last record that was acted on, by scheduler id.
    known: HashMap<String, u64>,
    was_healthy: bool,
    /// Whether something has happened that only the scheduler can confirm.
    pub has_question: bool,
}

impl Listener {
    pub fn of(core: &StoredJob, wake: fn()) -> Option<Self> {
        let feed = core.backend.subscribe(&core.spec.options, core.spec.owner, wake)?;
        let was_healthy = feed.is_healthy();
        Some(Self { feed, count: 0, known: HashMap::new(), was_healthy, has_question: false })
    }

    /// Whether a record will tell of the next change, unless it is lost.
    pub fn is_reliable(&self) -> bool {
        self.was_healthy && !self.has_question
    }

    pub fn has_news(&self) -> bool {
        self.feed.count() > self.count || self.feed.is_healthy() != self.was_healthy
    }

    pub fn listen<'a>(
        &mut self,
        core: &StoredJob,
        units: impl Iterator<Item = (u64, &'a Queued)>,
    ) -> Result<()> {
        let is_healthy = self.feed.is_healthy();
        // What happened while the brokers failed may never be told.
        self.has_question |= is_healthy && !self.was_healthy;
        (self.count, self.was_healthy) = (self.feed.count(), is_healthy);
        for (index, Queued { id, .. }) in units {
            let known = self.known.get(&id.id).copied().unwrap_or(0);
            let Some((latest, holds)) = self.feed.news(id, known) else { continue };
            self.known.insert(id.id.clone(), latest);
            crate::poller::changed();
            self.has_question |= !core.read_unit(index).is_ok_and(|view| view.is_finished());
            core.add_holds(index, &id.id, &holds)?;
        }
        Ok(())
    }
}
