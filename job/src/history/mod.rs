//! A job's events, derived from its records. Each record is written once, so no event is doubled.

mod story;

use std::{collections::VecDeque, time::SystemTime};

use sendoff_backend::{HELD_BY_USER, Phase};
use sendoff_store::Result;
use story::{Story, Told, waiting};

use super::StoredJob;
use crate::{Event, EventKind, Observation, State, observe};

impl StoredJob {
    pub fn events(&self, item: Option<u64>) -> Result<Vec<Event>> {
        let (spec, is_packed) = (&self.spec, self.is_packed());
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
        let units: Vec<u64> = match item {
            Some(item) => self.unit_of(item)?.into_iter().collect(),
            None => (0..self.unit_count()?).collect(),
        };
        let look = |fresh| observe(units.iter().map(|unit| (self, *unit)), fresh);
        let mut seen = look(false)?;
        if seen.len() > 1 && seen.iter().any(has_outrun_its_listing) {
            // The rest of the array may have been released with it.
            seen = look(true)?;
        }

        let mut stories = Vec::new();
        for Observation { view, .. } in &seen {
            let job = if is_packed { spec.id } else { self.item_id(view.index) };
            let first = Event { job, worker: is_packed.then_some(view.index), ..queue.clone() };
            stories.push(Story::tell(self, view, first)?);
        }
        let mut events = vec![queue.clone()];
        if item.is_none() && self.is_array() {
            let of_array = |event| Event { job: spec.id, worker: None, ..event };
            let shared = std::iter::from_fn(|| take_shared(&mut stories)).map(of_array);
            let shared = shared.map(|event| Told { event, is_alone: false }).collect();
            stories.insert(0, shared);
        }
        events.extend(merge(stories, queue.time));
        Ok(events)
    }
}

fn has_outrun_its_listing(seen: &Observation) -> bool {
    let is_held = seen.status().is_some_and(|status| status.phase == Phase::Held);
    is_held && seen.is_running().unwrap_or(false)
}

/// Takes out the next hold, release or cancel that befell every unit before it had started.
fn take_shared(stories: &mut [VecDeque<Told>]) -> Option<Event> {
    let next = |story: &VecDeque<Told>| story.iter().position(|told| !told.is_alone);
    let places: Vec<usize> = stories.iter().map(next).collect::<Option<_>>()?;
    let heads = || stories.iter().zip(&places).map(|(story, at)| &story[*at].event);
    let shared = match heads().next()? {
        Event { event: EventKind::Hold | EventKind::Release, .. } => {
            heads().min_by_key(|head| head.time)?
        }
        Event { state: State::Cancelled, .. } => heads().max_by_key(|head| head.time)?,
        _ => return None,
    };
    let is_alike = |head: &Event| (head.event, head.state) == (shared.event, shared.state);
    let mut shared = heads().all(is_alike).then(|| shared.clone())?;
    for (story, at) in stories.iter_mut().zip(places) {
        story.remove(at);
        // An item may start before its release has been recorded.
        shared.time = story.get(at).map_or(shared.time, |next| next.event.time.min(shared.time));
    }
    Some(shared)
}

/// Merges by time. A clock that is behind does not reorder one story's events.
fn merge(stories: Vec<VecDeque<Told>>, submitted: SystemTime) -> impl Iterator<Item = Event> {
    let mut dated = Vec::new();
    for story in stories {
        let mut latest = submitted;
        for Told { event, .. } in story {
            latest = latest.max(event.time);
            dated.push((latest, event));
        }
    }
    dated.sort_by_key(|(time, _)| *time);
    dated.into_iter().map(|(_, event)| event)
}
