//! The queue's decisions, with no file or process.

use std::time::Duration;

use sendoff_store::{Cause, Process, Result};

use super::{
    control, inside,
    queue::{LocalId, Queue, QueueEntry, RunningJob, Stop},
    report::{self, History},
};
use crate::{AllocationState, Control, End, Phase, Settings};

const NOW: i64 = 1000;

/// A job on a machine with four CPUs.
fn job(cpus: u32) -> QueueEntry {
    QueueEntry { cpus, ranks: 1, of: 4, ..QueueEntry::default() }
}

fn array(slots: u64) -> QueueEntry {
    QueueEntry { array: true, last: slots - 1, ..job(1) }
}

fn queue(entries: Vec<QueueEntry>) -> Queue {
    let entries: Vec<_> =
        (1..).zip(entries).map(|(id, entry)| QueueEntry { id, ..entry }).collect();
    Queue { last_id: entries.len() as u64, entries, ..Queue::default() }
}

/// Starts what fits, and names it.
fn dispatch(queue: &mut Queue) -> String {
    let mut started = Vec::new();
    while let Some(at) = queue.next(NOW) {
        started.push(queue.entries[at].name().to_string());
        queue.start(at, RunningJob::new(Process::current(), 0));
    }
    assert!(queue.is_sound());
    started.join(" ")
}

fn apply(queue: &mut Queue, names: &str, control: Control) -> Result<()> {
    let jobs: Vec<_> = names.split(' ').map(|name| (LocalId::parse(name).unwrap(), 0)).collect();
    control::apply(queue, &jobs, &control, NOW).map(|_| assert!(queue.is_sound()))
}

fn phase(queue: &Queue, name: &str) -> Option<Phase> {
    let name = LocalId::parse(name).unwrap();
    let ended = || History::new(queue.ended.clone()).status(name, 0);
    report::queued(queue, &queue.running(), name, 0, NOW).or_else(ended).map(|status| status.phase)
}

#[test]
fn what_starts() {
    let after = |id, slot| QueueEntry { after: vec![LocalId(id, slot)], ..job(1) };
    let table = [
        (vec![job(2), job(2), job(1)], "1 2"),
        (vec![job(3), job(2), job(1)], "1"),
        (vec![job(99), job(1)], "1"),
        (vec![QueueEntry { ranks: 2, ..job(2) }, job(1)], "1"),
        (vec![array(1 << 40), job(1)], "1_0 1_1 1_2 1_3"),
        (vec![QueueEntry { max_running: Some(2), ..array(9) }, job(1)], "1_0 1_1 2"),
        (vec![QueueEntry { held: true, ..job(4) }, job(1)], "2"),
        (
            vec![
                QueueEntry { begin: Some(NOW + 1), ..job(4) },
                QueueEntry { begin: Some(NOW), ..job(1) },
            ],
            "2",
        ),
        (vec![job(1), after(1, None), job(1)], "1 3"),
        (vec![array(2), after(1, Some(1)), after(1, Some(2))], "1_0 1_1 3"),
        (vec![after(0, None), after(2, None), after(77, None)], "1 2 3"),
    ];
    for (entries, started) in table {
        assert_eq!(dispatch(&mut queue(entries.clone())), started, "{entries:?}");
    }
}

#[test]
fn lent_cpus_are_free() {
    let mut queue = queue(vec![job(4), job(4), job(1)]);
    assert_eq!(dispatch(&mut queue), "1");
    queue.entries[0].run.as_mut().unwrap().lenders.push(Process::current());
    assert_eq!(dispatch(&mut queue), "2");
}

#[test]
fn how_a_running_job_ends() {
    let (requeued, cancelled) =
        (AllocationState::Requeueing(Cause::Requeued), AllocationState::Ending(Cause::Cancelled));
    let table = [
        ("", AllocationState::Running, Phase::Ended(End::Exited(3))),
        ("hold", AllocationState::Running, Phase::Ended(End::Exited(3))),
        ("requeue", requeued, Phase::Pending),
        ("hold own", requeued, Phase::Held),
        ("requeue cancel", cancelled, Phase::Ended(End::Cancelled)),
        ("cancel requeue own limit", cancelled, Phase::Ended(End::Cancelled)),
        ("limit requeue", AllocationState::Ending(Cause::TimeLimit), Phase::Ended(End::TimedOut)),
        ("limit own", requeued, Phase::Pending),
    ];
    for (steps, state, end) in table {
        let mut queue = queue(vec![QueueEntry { limit_ms: Some(900), ..job(1) }]);
        dispatch(&mut queue);
        for step in steps.split_whitespace() {
            match step {
                "hold" => apply(&mut queue, "1", Control::Hold).unwrap(),
                "cancel" => apply(&mut queue, "1", Control::Cancel).unwrap(),
                "requeue" => apply(&mut queue, "1", Control::Requeue { hold: false }).unwrap(),
                "own" => assert!(inside::requeue(&mut queue.entries[0], false)),
                _ => queue.entries[0].run.as_mut().unwrap().stop_for(Stop::TimeLimit),
            }
        }
        let status = inside::status_of(queue.entries.first(), 200);
        assert_eq!(
            (status.state, status.left),
            (state, Some(Duration::from_millis(700))),
            "{steps}"
        );
        assert_eq!(phase(&queue, "1"), Some(Phase::Active), "{steps}");
        queue.finish(0, End::Exited(3));
        assert_eq!(phase(&queue, "1"), Some(end), "{steps}");
        assert!(queue.entries.iter().all(|entry| entry.restarts == 1));
    }
}

#[test]
fn controls_split_an_array_and_join_it_again() {
    let mut queue = queue(vec![array(1_000_000)]);
    apply(&mut queue, "1_7 1_1 1_2", Control::Hold).unwrap();
    assert_eq!(queue.entries.len(), 5);
    assert_eq!(
        ["1_0", "1_2"].map(|name| phase(&queue, name).unwrap()),
        [Phase::Pending, Phase::Held]
    );
    apply(&mut queue, "1", Control::Release).unwrap();
    assert_eq!(queue.entries.len(), 1);
    apply(&mut queue, "1_1", Control::Cancel).unwrap();
    assert_eq!(dispatch(&mut queue), "1_0 1_2 1_3 1_4");
    apply(&mut queue, "1_9 1", Control::Cancel).unwrap();
    assert_eq!((queue.entries.len(), queue.ended.len()), (4, 2));
    let cancelled = Some(Phase::Ended(End::Cancelled));
    let phases = ["1", "1_1", "1_999999", "1_1000000"].map(|name| phase(&queue, name));
    assert_eq!(phases, [Some(Phase::Active), cancelled, cancelled, None]);
}

#[test]
fn a_stranger_with_the_same_id_is_left_alone() {
    let mut queue = queue(vec![QueueEntry { tag: 5, ..job(1) }]);
    apply(&mut queue, "1", Control::Cancel).unwrap();
    assert_eq!((queue.entries.len(), phase(&queue, "1")), (1, None));
}

#[test]
fn refusals() {
    let mut queue = queue(vec![QueueEntry { no_requeue: true, ..job(2) }, job(4)]);
    dispatch(&mut queue);
    let cpus = Control::Update(Box::new(Settings { cpus: Some(2), ..Settings::default() }));
    let nodes = Control::Update(Box::new(Settings { nodes: Some(2), ..Settings::default() }));
    let table = [
        ("1", Control::Requeue { hold: false }, "no-requeue"),
        ("1", cpus.clone(), "no longer pending"),
        ("2", nodes, "nodes cannot be changed"),
        ("2", Control::Signal(10), "not running"),
    ];
    for (name, control, words) in table {
        let error = apply(&mut queue.clone(), name, control).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    assert!(!inside::requeue(&mut queue.entries[0], false));
    apply(&mut queue, "2", cpus).unwrap();
    assert_eq!(dispatch(&mut queue), "2");
}
