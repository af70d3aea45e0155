//! Which profile covers a call, and which worker gets it. No I/O happens here.

use std::{cmp::Reverse, time::Duration};

use sendoff_store::error;

use super::Offer;
use crate::{
    Needs, Result,
    pool::needs::{Share, describe},
};

/// A batch is meant to take this long: much more than sending it, and little to wait behind.
const BATCH_TIME: Duration = Duration::from_millis(4);
const MAX_BATCH: usize = 512;

/// The smallest profile that covers `needs`. Among equals it is the one with the fewest labels,
/// then the shortest life, then the first.
pub(in crate::pool) fn cover(offers: &[Offer], needs: &Needs) -> Result<usize> {
    if needs.share.cpus == 0 {
        return Err(error::invalid("a call needs at least one CPU; leave `cpus` unset for 1"));
    }
    let covering = offers.iter().enumerate();
    let smallest = covering
        .filter(|(_, offer)| needs.are_met_by(offer.share, &offer.labels, offer.life))
        .min_by_key(|(_, offer)| {
            (offer.share, offer.labels.len(), offer.life.unwrap_or(Duration::MAX))
        });
    smallest.map(|(at, _)| at).ok_or_else(|| error::invalid(refusal(offers, needs)))
}

fn refusal(offers: &[Offer], needs: &Needs) -> String {
    if offers.is_empty() {
        return "the pool has no profiles; add a WorkerProfile, or [pool.profile.NAME] to sendoff.toml"
            .into();
    }
    let listed = offers.iter().map(|offer| {
        format!("{:?} has {}", offer.name, describe(offer.share, &offer.labels, offer.life))
    });
    let listed = listed.collect::<Vec<_>>().join("; ");
    match offers.iter().any(|offer| needs.are_met_by(offer.share, &offer.labels, None)) {
        true => format!(
            "a call that needs {needs} is longer than any worker for it lives ({listed}); \
             raise a profile's timeout, or submit it as a job"
        ),
        false => {
            format!("no profile covers a call that needs {needs} ({listed}); add one that does")
        }
    }
}

/// A worker that could run a call if it had nothing else to do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub whole: Share,
    pub free: Share,
    /// What the call would take of it.
    pub demand: Share,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    /// The candidate to run on, and how many such calls all candidates have room for.
    Run {
        at: usize,
        room: usize,
    },
    /// Younger calls must leave this candidate's resources to it, or it might wait for ever.
    Reserve(usize),
    Nowhere,
}

/// Fills small and busy workers first, so that large ones stay free and idle ones can leave.
pub(super) fn place(candidates: impl Iterator<Item = (usize, Candidate)> + Clone) -> Placement {
    let fitting = candidates.clone().filter(|(_, one)| one.free.holds(one.demand));
    let room = fitting.clone().map(|(_, one)| one.free.count_of(one.demand)).sum();
    match fitting.min_by_key(|(_, one)| (one.whole, one.free)) {
        Some((at, _)) => Placement::Run { at, room },
        None => candidates
            .min_by_key(|(_, one)| (one.demand.less(one.free), Reverse(one.free)))
            .map_or(Placement::Nowhere, |(at, _)| Placement::Reserve(at)),
    }
}

/// How many of the waiting calls to send at once, if recent ones took `pace` each.
pub(super) fn batch_size(waiting: usize, room: usize, pace: Duration) -> usize {
    let by_time = BATCH_TIME.as_nanos() / pace.as_nanos().max(1);
    waiting.div_ceil(room.max(1)).min(by_time as usize).clamp(1, MAX_BATCH)
}

#[cfg(test)]
mod tests {
    use sendoff_backend::BackendKind;

    use super::{Placement::*, *};
    use crate::{Memory, Options, WorkerProfile};

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn the_smallest_profile_that_covers_a_call() {
        let (new, life) = (WorkerProfile::new, |minutes| Options::new().timeout(MINUTE * minutes));
        let offers = [
            new("gpu").cpus(2).gpus(2).options(life(60)),
            new("wide").cpus(32).memory(Memory::gib(64)).options(life(10)),
            new("licensed").cpus(4).label("matlab").options(life(10)),
            new("long").cpus(4).options(life(600)),
            new("small").cpus(4).options(life(10)),
        ]
        .map(|profile| profile.offer(&Options::new(), BackendKind::Local).unwrap());
        let needs = Needs::new;
        for (needs, expected) in [
            (needs(), Ok("small")),
            (needs().cpus(4), Ok("small")),
            (needs().cpus(5), Ok("wide")),
            (needs().memory(Memory::mib(1)), Ok("wide")),
            (needs().gpus(1), Ok("gpu")),
            (needs().label("matlab"), Ok("licensed")),
            (needs().duration(MINUTE * 9), Ok("small")),
            (needs().duration(MINUTE * 10), Ok("long")),
            (needs().cpus(33), Err("no profile covers")),
            (needs().cpus(3).gpus(1), Err("no profile covers")),
            (needs().memory(Memory::gib(65)), Err("no profile covers")),
            (needs().label("matlab").label("other"), Err("no profile covers")),
            (needs().gpus(1).duration(MINUTE * 61), Err("longer than any worker")),
            (needs().duration(Duration::MAX), Err("longer than any worker")),
            (needs().cpus(0), Err("at least one CPU")),
        ] {
            match (cover(&offers, &needs), expected) {
                (Ok(at), Ok(name)) => assert_eq!(offers[at].name, name, "{needs}"),
                (Err(error), Err(words)) => assert!(error.to_string().contains(words), "{error}"),
                (found, _) => panic!("{needs}: {found:?}"),
            }
        }
        assert!(cover(&[], &needs()).unwrap_err().to_string().contains("no profiles"));
    }

    #[test]
    fn a_call_goes_to_the_smallest_and_fullest_worker_with_room() {
        let cpus = |cpus| Share { cpus, ..Share::default() };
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
            let candidates = workers.iter().map(|&(whole, free)| Candidate {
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
        for (waiting, room, pace, expected) in [
            (4, 4, micros(1), 1),
            (100, 4, micros(1), 25),
            (100_000, 4, micros(0), MAX_BATCH),
            (100_000, 4, micros(1000), 4),
            (100_000, 4, Duration::MAX, 1),
        ] {
            assert_eq!(batch_size(waiting, room, pace), expected, "{waiting} {room} {pace:?}");
        }
    }
}
