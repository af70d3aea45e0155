//! Which worker gets a call, and how many calls go at once. No I/O happens here.

use std::{cmp::Reverse, time::Duration};

use crate::needs::Resources;

/// A batch should take this long: far longer than sending it, yet a short wait for its last call.
const BATCH_TIME: Duration = Duration::from_millis(4);
const MAX_BATCH: usize = 512;

/// The resources of a worker that is large enough for a call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capacity {
    pub whole: Resources,
    pub free: Resources,
    /// What the call would take from this worker.
    pub demand: Resources,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    /// The candidate to run on, and how many such calls all candidates have room for.
    Run {
        at: usize,
        room: usize,
    },
    /// The call waits for this candidate. Younger calls must leave it room, or it might starve.
    Reserve(usize),
    Nowhere,
}

/// Fills small and busy workers first, so that large ones stay free and idle ones can leave.
pub(super) fn place(candidates: impl Iterator<Item = (usize, Capacity)> + Clone) -> Placement {
    let fitting = candidates.clone().filter(|(_, one)| one.free.holds(one.demand));
    let room = fitting.clone().map(|(_, one)| one.free.count_of(one.demand)).sum();
    match fitting.min_by_key(|(_, one)| (one.whole, one.free)) {
        Some((at, _)) => Placement::Run { at, room },
        None => candidates
            .min_by_key(|(_, one)| (one.demand.less(one.free), Reverse(one.free)))
            .map_or(Placement::Nowhere, |(at, _)| Placement::Reserve(at)),
    }
}

/// How many of the waiting calls to send at once, if recent ones took `call_time` each.
pub(super) fn batch_size(waiting: usize, room: usize, call_time: Duration) -> usize {
    let by_time = BATCH_TIME.as_nanos() / call_time.as_nanos().max(1);
    waiting.div_ceil(room.max(1)).min(by_time as usize).clamp(1, MAX_BATCH)
}

#[cfg(test)]
mod tests {
    use super::{Placement::*, *};

    #[test]
    fn a_call_goes_to_the_smallest_and_fullest_worker_with_room() {
        let cpus = |cpus| Resources { cpus, ..Resources::default() };
        // Each worker's CPUs and how many are free; the call's CPUs.
        let table: [(&[_], _, _); 6] = [
            (&[], 1, Nowhere),
            (&[(8, 8), (4, 4)], 1, Run { at: 1, room: 12 }),
            (&[(4, 4), (4, 2)], 2, Run { at: 1, room: 3 }),
            (&[(4, 1), (8, 3)], 3, Run { at: 1, room: 1 }),
            (&[(4, 1), (4, 3), (4, 2)], 4, Reserve(1)),
            (&[(4, 0), (4, 0)], 1, Reserve(0)),
        ];
        for (workers, demand, expected) in table {
            let candidates = workers.iter().map(|&(whole, free)| Capacity {
                whole: cpus(whole),
                free: cpus(free),
                demand: cpus(demand),
            });
            assert_eq!(place(candidates.enumerate()), expected, "{workers:?} {demand}");
        }
    }

    #[test]
    fn only_quick_calls_that_would_wait_anyway_share_a_batch() {
        let micros = Duration::from_micros;
        for (waiting, room, call_time, expected) in [
            (4, 4, micros(1), 1),
            (100, 4, micros(1), 25),
            (100_000, 4, micros(0), MAX_BATCH),
            (100_000, 4, micros(1000), 4),
            (100_000, 4, Duration::MAX, 1),
        ] {
            assert_eq!(
                batch_size(waiting, room, call_time),
                expected,
                "{waiting} {room} {call_time:?}"
            );
        }
    }
}
