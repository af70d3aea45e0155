//! Jobs' events as lanes of spans and marks.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::SystemTime};

use sendoff::{Event, EventKind, JobId, State};

/// What a lane was doing. An attempt is named by how it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Queued,
    Held,
    Running,
    Completed,
    Interrupted,
    Cancelled,
    Failed,
}

impl Activity {
    pub fn is_attempt(self) -> bool {
        !matches!(self, Self::Queued | Self::Held)
    }

    fn of(state: State) -> Self {
        match state {
            State::Held => Self::Held,
            State::Completed => Self::Completed,
            State::Failed => Self::Failed,
            State::Cancelled | State::Pruned => Self::Cancelled,
            State::Running | State::Suspended => Self::Running,
            _ => Self::Queued,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Checkpoint,
    Interruption,
    Failure,
}

#[derive(Debug)]
pub struct Period {
    pub phase: Activity,
    pub from: SystemTime,
    pub to: SystemTime,
    pub reason: Option<String>,
}

/// One scheduler job through all its attempts: a job, an item or a worker.
#[derive(Debug)]
pub struct Lane {
    pub label: String,
    pub spans: Vec<Period>,
    pub marks: Vec<(Mark, SystemTime)>,
}

/// Which lanes a job has from its submission on, before they have any event of their own.
#[derive(Clone, Copy)]
pub enum LaneKind {
    Single,
    Items(u64),
    Workers(u64),
}

/// The lanes of one job or array. What has not ended is drawn up to `now`.
pub fn lanes(
    id: JobId,
    name: &str,
    shape: LaneKind,
    events: &[Event],
    now: SystemTime,
) -> Vec<Lane> {
    let Some((queue, rest)) = events.split_first() else { return Vec::new() };
    let count = match shape {
        LaneKind::Single => 1,
        LaneKind::Items(count) | LaneKind::Workers(count) => count,
    };
    let mut by_lane: BTreeMap<u64, Vec<&Event>> = (0..count).map(|n| (n, vec![queue])).collect();
    for event in rest {
        let number = match shape {
            LaneKind::Single => Some(0),
            LaneKind::Items(_) => event.job.index(),
            LaneKind::Workers(_) => event.worker,
        };
        match number {
            Some(number) => by_lane.entry(number).or_default().push(event),
            None => by_lane.values_mut().for_each(|events| events.push(event)),
        }
    }
    let label = |number| match shape {
        LaneKind::Single => format!("{id} {name}").trim_end().to_owned(),
        LaneKind::Items(_) => id.item(number).to_string(),
        LaneKind::Workers(_) => format!("{id} worker {number}"),
    };
    by_lane.into_iter().map(|(number, events)| Lane::new(label(number), &events, now)).collect()
}

impl Lane {
    fn new(label: String, events: &[&Event], now: SystemTime) -> Self {
        let mut lane = Self { label, spans: Vec::new(), marks: Vec::new() };
        let (mut open, mut time, mut was_warned) = (None::<Period>, SystemTime::UNIX_EPOCH, false);
        for event in events {
            // The order is right even where two hosts' clocks differ.
            time = time.max(event.time);
            let next = match event.event {
                EventKind::Checkpoint => {
                    lane.marks.push((Mark::Checkpoint, time));
                    continue;
                }
                EventKind::Interrupt => {
                    lane.marks.push((Mark::Interruption, time));
                    was_warned = true;
                    continue;
                }
                EventKind::Finish => {
                    let phase = Activity::of(event.state);
                    let phase = if phase.is_attempt() { phase } else { Activity::Interrupted };
                    if let Some(span) = open.as_mut().filter(|span| span.phase.is_attempt()) {
                        (span.phase, span.reason) = (phase, event.reason.clone());
                    }
                    match phase {
                        Activity::Failed => lane.marks.push((Mark::Failure, time)),
                        // A node that dies gives no notice.
                        Activity::Interrupted if !was_warned => {
                            lane.marks.push((Mark::Interruption, time))
                        }
                        _ => {}
                    }
                    None
                }
                _ if event.state.is_finished() => None,
                _ => Some(Activity::of(event.state)),
            };
            was_warned = false;
            lane.spans.extend(open.map(|span| Period { to: time, ..span }));
            let reason = event.reason.clone();
            open = next.map(|phase| Period { phase, from: time, to: time.max(now), reason });
        }
        lane.spans.extend(open);
        lane
    }
}
