//! What each control does to the queue.

use std::{collections::HashMap, ops::Range};

use sendoff_store::{Error, ErrorKind, Process, Result, Selection, error};

use super::{
    queue::{LocalId, Queue, QueueEntry, Stop},
    request,
};
use crate::{Control, End};

/// Applies `control` to the jobs, each given with its tag, and gives the monitors that must be told.
/// After an error the queue must be thrown away.
pub fn apply(
    queue: &mut Queue,
    jobs: &[(LocalId, u64)],
    control: &Control,
    now: i64,
) -> Result<Vec<Process>> {
    let mut jobs = jobs.to_vec();
    jobs.sort_by_key(|(name, _)| name.1);
    let mut chosen: HashMap<(u64, u64), Selection> = HashMap::new();
    for (name, tag) in &jobs {
        chosen.entry((name.0, *tag)).or_default().extend(name.slots());
    }
    let chosen: HashMap<_, Vec<_>> =
        chosen.into_iter().map(|(job, slots)| (job, slots.spans().collect())).collect();

    let (mut monitors, mut updated) = (Vec::new(), false);
    for entry in std::mem::take(&mut queue.entries) {
        let spans = chosen.get(&(entry.id, entry.tag)).map_or(&[][..], Vec::as_slice);
        for (mut part, is_chosen) in split(entry, spans) {
            if is_chosen {
                if part.run.is_none() && matches!(control, Control::Cancel) {
                    queue.ended.push(part.ended(End::Cancelled));
                    continue;
                }
                change(&mut part, control, now)?;
                updated |= part.run.is_none();
                monitors.extend(part.run.as_ref().map(|run| run.monitor.clone()));
            }
            push_merged(&mut queue.entries, part);
        }
    }
    match (control, jobs.first()) {
        (Control::Signal(_), Some((name, _))) if monitors.is_empty() => {
            Err(refused(format!("local job {name} is not running, so it cannot be sent a signal")))
        }
        (Control::Update(_), Some((name, _))) if !updated => Err(refused(format!(
            "local job {name} is no longer pending; restart it with the new options"
        ))),
        _ => Ok(monitors),
    }
}

fn refused(message: String) -> Error {
    error::new(ErrorKind::Refused, message)
}

fn change(entry: &mut QueueEntry, control: &Control, now: i64) -> Result<()> {
    let name = entry.name();
    match (control, &mut entry.run) {
        (Control::Hold, _) | (Control::Requeue { hold: true }, None) => entry.held = true,
        (Control::Release, _) => entry.held = false,
        (Control::Unblock, None) => entry.after.clear(),
        (Control::Cancel, Some(run)) => run.stop_for(Stop::Cancel),
        (Control::Requeue { .. }, Some(_)) if entry.no_requeue => {
            return Err(refused(format!(
                "local job {name} has the option no-requeue; cancel and restart it instead"
            )));
        }
        (Control::Requeue { hold }, Some(run)) if run.stop != Some(Stop::TimeLimit) => {
            run.stop_for(Stop::Requeue);
            entry.held |= hold;
        }
        (Control::Signal(signal), Some(run)) => run.signals.push(*signal),
        (Control::Update(settings), None) => request::update(entry, settings, now)?,
        _ => {}
    }
    Ok(())
}

/// Cuts an entry at the edges of the sorted `spans`, and says of each part whether it is in one.
fn split(entry: QueueEntry, spans: &[Range<u64>]) -> Vec<(QueueEntry, bool)> {
    let (mut from, end) = (entry.first, entry.last + 1);
    let mut parts = Vec::new();
    let mut cut = |until: u64, is_chosen| {
        if from < until {
            parts.push((QueueEntry { first: from, last: until - 1, ..entry.clone() }, is_chosen));
            from = until;
        }
    };
    let skipped = spans.partition_point(|span| span.end <= entry.first);
    for span in spans[skipped..].iter().take_while(|span| span.start < end) {
        cut(span.start, false);
        cut(span.end.min(end), true);
    }
    cut(end, false);
    parts
}

fn push_merged(entries: &mut Vec<QueueEntry>, entry: QueueEntry) {
    let continues = |before: &QueueEntry| {
        (before.id, before.last + 1) == (entry.id, entry.first)
            && entry.run.is_none()
            && *before == QueueEntry { first: before.first, last: before.last, ..entry.clone() }
    };
    match entries.last_mut() {
        Some(before) if continues(before) => before.last = entry.last,
        _ => entries.push(entry),
    }
}
