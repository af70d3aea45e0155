//! The events of a job or an item: those of its units, merged.

use std::{cell::OnceCell, collections::VecDeque, time::SystemTime};

use sendoff_backend::{HELD_BY_USER, Phase};
use sendoff_store::{Failure, Result};

use super::unit_events::{UnitEvent, UnitHistory, waiting};
use crate::{Event, EventKind, State, StoredJob, reconcile::Observation};

impl StoredJob {
    /// A reused item has the events of its origin. An array has those of the items that it computes.
    pub fn events(&self, item: Option<u64>) -> Result<Vec<Event>> {
        match self.named_item(item).map(|item| self.origin(item)).transpose()? {
            Some((origin, theirs)) => origin.own_events(Some(theirs)),
            None => self.own_events(None),
        }
    }

    fn own_events(&self, item: Option<u64>) -> Result<Vec<Event>> {
        let spec = &self.spec;
        let queue = Event {
            event: EventKind::Queue,
            job: spec.id,
            worker: None,
            time: spec.submitted.into(),
            run: 1,
            attempt: 0,
            state: waiting(spec.options.is_held()),
            reason: spec.options.is_held().then(|| HELD_BY_USER.into()),
            cause: None,
        };
        let units = self.units_of(item)?;
        let mut seen = self.observe(units.iter(), false)?;
        if seen.len() > 1 && seen.iter().any(is_listing_outdated) {
            // The rest of the array may have been released with it.
            seen = self.observe(units.iter(), true)?;
        }

        let (mut histories, pruned) = (Vec::new(), OnceCell::new());
        for Observation { view, .. } in &seen {
            let own_item = self.storage.item_of(view.index);
            let worker = own_item.is_none().then_some(view.index);
            let first = Event { job: self.id(own_item), worker, ..queue.clone() };
            let mut history = UnitHistory::read(self, view, first)?;
            if let Some(last) = history
                .back_mut()
                .filter(|last| last.event.state.may_be_pruned() && view.is_finished())
                && let Some(item) = own_item
                && pruned
                    .get_or_init(|| self.paths.marked_pruned().unwrap_or_default())
                    .contains(&item)
            {
                (last.event.state, last.event.reason) =
                    (State::Pruned, Some(Failure::Pruned.to_string()));
            }
            histories.push(history);
        }
        let mut events = vec![queue.clone()];
        if item.is_none() && self.is_array() {
            let of_array = |event| Event { job: spec.id, worker: None, ..event };
            let shared = std::iter::from_fn(|| take_shared(&mut histories)).map(of_array);
            let shared = shared.map(|event| UnitEvent { event, is_alone: false }).collect();
            histories.insert(0, shared);
        }
        events.extend(merge(histories, queue.time));
        Ok(events)
    }
}

/// True if the unit runs though the listing, which must be older, has it as held.
fn is_listing_outdated(seen: &Observation) -> bool {
    let is_held = seen.status().is_some_and(|status| status.phase == Phase::Held);
    is_held && seen.is_running().unwrap_or(false)
}

/// Takes out the next hold, release or cancel that happened to every unit before it had started.
fn take_shared(histories: &mut [VecDeque<UnitEvent>]) -> Option<Event> {
    let next = |history: &VecDeque<UnitEvent>| history.iter().position(|entry| !entry.is_alone);
    let positions: Vec<usize> = histories.iter().map(next).collect::<Option<_>>()?;
    let heads = || histories.iter().zip(&positions).map(|(history, at)| &history[*at].event);
    let shared = match heads().next()? {
        Event { event: EventKind::Hold | EventKind::Release, .. } => {
            heads().min_by_key(|head| head.time)?
        }
        Event { state: State::Cancelled, .. } => heads().max_by_key(|head| head.time)?,
        _ => return None,
    };
    let is_alike = |head: &Event| (head.event, head.state) == (shared.event, shared.state);
    let mut shared = heads().all(is_alike).then(|| shared.clone())?;
    for (history, at) in histories.iter_mut().zip(positions) {
        history.remove(at);
        // An item may start before its release has been recorded.
        shared.time = history.get(at).map_or(shared.time, |next| next.event.time.min(shared.time));
    }
    Some(shared)
}

/// Merges by time. A clock that is behind does not reorder one history's events.
fn merge(histories: Vec<VecDeque<UnitEvent>>, submitted: SystemTime) -> Vec<Event> {
    let mut dated = Vec::new();
    for history in histories {
        let mut latest = submitted;
        for UnitEvent { event, .. } in history {
            latest = latest.max(event.time);
            dated.push((latest, event));
        }
    }
    dated.sort_by_key(|(time, _)| *time);
    dated.into_iter().map(|(_, event)| event).collect()
}
