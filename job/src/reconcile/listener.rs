//! What the poller makes of a scheduler's notifications: reasons to ask, and holds for the history.

use std::{collections::HashMap, sync::Arc};

use sendoff_backend::{Notifications, Queued};
use sendoff_store::warn;

use super::round::TrackedUnit;
use crate::StoredJob;

/// Follows the notifications about one job.
pub(super) struct NotificationListener {
    source: Arc<dyn Notifications>,
    /// How many of the source's notifications have been gone through.
    count: u64,
    /// The number of the last one that was acted on, by scheduler id.
    known: HashMap<String, u64>,
    was_healthy: bool,
    /// True if something has happened that only a fresh query can confirm.
    pub needs_query: bool,
}

impl NotificationListener {
    pub fn of(job: &StoredJob, wake: fn()) -> Option<Self> {
        let source = job.backend.subscribe(&job.spec.options, job.spec.owner, wake)?;
        let was_healthy = source.is_healthy();
        Some(Self { source, count: 0, known: HashMap::new(), was_healthy, needs_query: false })
    }

    /// Whether a notification will tell of the next change, unless it is lost.
    pub fn is_reliable(&self) -> bool {
        self.was_healthy && !self.needs_query
    }

    pub fn has_unread(&self) -> bool {
        self.source.count() > self.count || self.source.is_healthy() != self.was_healthy
    }

    /// Acts on what has come, and says whether any of it was about these units. Notifications
    /// decide nothing, so an error here fails no wait.
    pub fn read(&mut self, job: &StoredJob, units: &[TrackedUnit]) -> bool {
        let (is_healthy, mut has_news) = (self.source.is_healthy(), false);
        // What happened while the source was down may never be told.
        self.needs_query |= is_healthy && !self.was_healthy;
        (self.count, self.was_healthy) = (self.source.count(), is_healthy);
        for unit in units {
            let (index, Some(Queued { id, .. })) = (unit.index, &unit.queued) else { continue };
            let known = self.known.get(&id.id).copied().unwrap_or(0);
            let Some((latest, holds)) = self.source.news(id, known) else { continue };
            self.known.insert(id.id.clone(), latest);
            has_news = true;
            self.needs_query |= !job.read_unit(index).is_ok_and(|view| view.is_finished());
            if let Err(error) = job.add_holds(index, &id.id, &holds) {
                warn!("job {}: a hold may be missing from its history: {error}", job.spec.id);
            }
        }
        has_news
    }
}
