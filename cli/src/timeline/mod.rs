//! Jobs' events as lanes of spans and marks, which `svg` draws.

mod svg;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::SystemTime};

use sendoff::{Event, EventKind, JobId, State};

pub use self::svg::draw;

/// What a lane was doing. An attempt is named by how it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Queued,
    Held,
    Running,
    Completed,
    Interrupted,
    Cancelled,
    Failed,
}

impl Phase {
    fn is_attempt(self) -> bool {
        !matches!(self, Self::Queued | Self::Held)
    }

    fn of(state: State) -> Self {
        match state {
            State::Held => Self::Held,
            State::Completed => Self::Completed,
            State::Failed => Self::Failed,
            State::Cancelled => Self::Cancelled,
            State::Running | State::Suspended => Self::Running,
            _ => Self::Queued,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Mark {
    Checkpoint,
    Interruption,
    Failure,
}

#[derive(Debug)]
struct Span {
    phase: Phase,
    from: SystemTime,
    to: SystemTime,
    reason: Option<String>,
}

/// One scheduler job through all its attempts: a job, an item or a worker.
#[derive(Debug)]
pub struct Lane {
    label: String,
    spans: Vec<Span>,
    marks: Vec<(Mark, SystemTime)>,
}

/// Which lanes a job has from its submission on, before they have any event of their own.
#[derive(Clone, Copy)]
pub enum Shape {
    Single,
    Items(u64),
    Workers(u64),
}

/// The lanes of one job or array. What has not ended is drawn up to `now`.
pub fn lanes(id: JobId, name: &str, shape: Shape, events: &[Event], now: SystemTime) -> Vec<Lane> {
    let Some((queue, rest)) = events.split_first() else { return Vec::new() };
    let count = match shape {
        Shape::Single => 1,
        Shape::Items(count) | Shape::Workers(count) => count,
    };
    let mut stories: BTreeMap<u64, Vec<&Event>> = (0..count).map(|n| (n, vec![queue])).collect();
    for event in rest {
        let number = match shape {
            Shape::Single => Some(0),
            Shape::Items(_) => event.job.index(),
            Shape::Workers(_) => event.worker,
        };
        match number {
            Some(number) => stories.entry(number).or_default().push(event),
            None => stories.values_mut().for_each(|story| story.push(event)),
        }
    }
    let label = |number| match shape {
        Shape::Single => format!("{id} {name}").trim_end().to_owned(),
        Shape::Items(_) => id.item(number).to_string(),
        Shape::Workers(_) => format!("{id} worker {number}"),
    };
    stories.into_iter().map(|(number, story)| Lane::new(label(number), &story, now)).collect()
}

impl Lane {
    fn new(label: String, story: &[&Event], now: SystemTime) -> Self {
        let mut lane = Self { label, spans: Vec::new(), marks: Vec::new() };
        let (mut open, mut time, mut was_warned) = (None::<Span>, SystemTime::UNIX_EPOCH, false);
        for event in story {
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
                    let phase = Phase::of(event.state);
                    let phase = if phase.is_attempt() { phase } else { Phase::Interrupted };
                    if let Some(span) = open.as_mut().filter(|span| span.phase.is_attempt()) {
                        (span.phase, span.reason) = (phase, event.reason.clone());
                    }
                    match phase {
                        Phase::Failed => lane.marks.push((Mark::Failure, time)),
                        // A node that dies gives no notice.
                        Phase::Interrupted if !was_warned => {
                            lane.marks.push((Mark::Interruption, time))
                        }
                        _ => {}
                    }
                    None
                }
                _ if event.state.is_finished() => None,
                _ => Some(Phase::of(event.state)),
            };
            was_warned = false;
            lane.spans.extend(open.map(|span| Span { to: time, ..span }));
            let reason = event.reason.clone();
            open = next.map(|phase| Span { phase, from: time, to: time.max(now), reason });
        }
        lane.spans.extend(open);
        lane
    }
}
