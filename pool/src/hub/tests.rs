//! The hub's state against simulated workers, in simulated time.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    time::Duration,
};

use sendoff_backend::Options;
use sendoff_store::{Cause, Error, Failure, SentError};

use super::*;
use crate::{
    Blob, Needs, ProfileSpec,
    wire::{CallOutcome, FromWorker, Hello, ToWorker},
};

const CPUS: u32 = 4;

/// A hub's state, and workers that attach as soon as they are asked for.
struct Simulation {
    state: HubState,
    now: Instant,
    /// Each worker's batches, as it was told them.
    batches: BTreeMap<u64, Vec<VecDeque<u64>>>,
    defined: HashSet<(u64, u64)>,
    finished: HashMap<u64, Option<Failure>>,
}

impl Simulation {
    fn new(max_workers: u32, options: Options) -> Self {
        let spec =
            ProfileSpec { max_workers, options: options.cpus(CPUS), ..ProfileSpec::new("p") };
        let profile = spec.resolve(&Options::new(), BackendKind::Local).unwrap();
        let (batches, defined, finished) = Default::default();
        Self {
            state: HubState::new(vec![profile]),
            now: Instant::now(),
            batches,
            defined,
            finished,
        }
    }

    fn submit(&mut self, call: u64, map: Option<u64>, needs: Needs) {
        self.state.submit(call, map, Blob::default(), needs, self.now);
    }

    fn turn(&mut self) {
        self.state.dispatch(self.now);
        self.state.provision(self.now);
        for (worker_id, order) in std::mem::take(&mut self.state.outgoing) {
            match (order, self.batches.get_mut(&worker_id)) {
                (ToWorker::Define(map, _), _) => assert!(self.defined.insert((worker_id, map))),
                (ToWorker::Dismiss, _) => self.lose(worker_id),
                (ToWorker::Run(_, calls), Some(batches)) => {
                    for call in &calls {
                        assert!(!self.finished.contains_key(&call.id), "{} is revived", call.id);
                        assert!(
                            call.map.is_none_or(|map| self.defined.contains(&(worker_id, map)))
                        );
                    }
                    batches.push(calls.iter().map(|call| call.id).collect());
                }
                _ => {}
            }
        }
        for action in std::mem::take(&mut self.state.job_actions) {
            let JobAction::Submit(worker_id, _) = action else { continue };
            let (job, (node, log)) = (sendoff_store::id::generate(), Default::default());
            let time_left = self.state.profiles[0].time_limit;
            let hello = Hello {
                worker_id,
                job,
                node,
                log,
                whole: crate::needs::Resources { cpus: CPUS, gpus: 0, memory: 0 },
                time_left,
            };
            assert!(self.state.attach(hello.clone(), self.now));
            assert!(!self.state.attach(hello, self.now), "an id is good once");
            self.batches.insert(worker_id, Vec::new());
        }
        for event in self.state.events.drain(..) {
            if let HubEvent::Finished(call, outcome) = event {
                let failure = |sent: Box<SentError>| Error::from(*sent).failure().unwrap().clone();
                assert!(self.finished.insert(call, outcome.err().map(failure)).is_none());
            }
        }
        assert!(self.batches.len() <= self.state.profiles[0].spec.max_workers as usize);
        for worker in self.state.workers.values() {
            assert!(worker.batches.iter().map(|batch| batch.share.cpus).sum::<u32>() <= CPUS);
        }
    }

    /// Each worker's id, with the call that runs in each of its batches.
    fn running(&self) -> Vec<(u64, u64)> {
        let heads = |(worker_id, batches): (&u64, &Vec<VecDeque<u64>>)| {
            batches.iter().map(|batch| (*worker_id, batch[0])).collect::<Vec<_>>()
        };
        self.batches.iter().flat_map(heads).collect()
    }

    fn complete(&mut self, worker_id: u64, call: u64, hands_back: bool) {
        let batches = self.batches.get_mut(&worker_id).unwrap();
        let batch = batches.iter_mut().find(|batch| batch[0] == call).unwrap();
        if hands_back && let Some(next) = batch.split_off(1).front() {
            self.state.on_message(worker_id, FromWorker::Returned(*next));
        }
        batch.pop_front();
        batches.retain(|batch| !batch.is_empty());
        self.state
            .on_message(worker_id, FromWorker::Ended(call, CallOutcome::Value(Blob::default()), 1));
    }

    fn lose(&mut self, worker_id: u64) {
        self.batches.remove(&worker_id);
        self.state.detach(worker_id, "gone");
    }
}

#[test]
fn whatever_happens_each_call_finishes_once() {
    const CALLS: u64 = 150;
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pool = Simulation::new(3, Options::new());
        pool.state.define(0, Blob::default());
        for call in 1..=CALLS {
            pool.submit(call, random.bool().then_some(0), Needs::new().cpus(random.u32(1..=CPUS)));
        }
        pool.state.release(0);
        for _ in 0..5000 {
            pool.turn();
            let Some((worker_id, call)) = random.choice(pool.running()) else { continue };
            match random.u32(..40) {
                0 => pool.lose(worker_id),
                1 => pool.state.on_message(worker_id, FromWorker::Stopping(Cause::Signal)),
                2 => pool.state.on_message(worker_id, FromWorker::Draining(String::new())),
                3 | 4 => pool.state.cancel(vec![call, random.u64(1..=CALLS)]),
                chance => pool.complete(worker_id, call, chance < 10),
            }
        }
        assert_eq!(pool.finished.len() as u64, CALLS, "seed {seed}");
        assert!(pool.state.queues.is_empty() && pool.state.maps.is_empty(), "seed {seed}");
    }
}

#[test]
fn a_call_that_keeps_having_its_worker_stopped_fails_alone() {
    let mut pool = Simulation::new(1, Options::new());
    let (bystander, culprit) = (1, 2);
    [bystander, culprit].into_iter().for_each(|call| pool.submit(call, None, Needs::new()));
    for _ in 0..200 {
        pool.turn();
        match pool.running()[..] {
            [(worker_id, call)] if call == bystander => pool.complete(worker_id, call, false),
            [(worker_id, _), ..] => {
                pool.state.on_message(worker_id, FromWorker::Stopping(Cause::Signal));
                pool.lose(worker_id);
            }
            [] => {}
        }
    }
    assert_eq!(pool.finished, [(bystander, None), (culprit, Some(Failure::Preempted))].into());
}

#[test]
fn a_long_call_gets_a_fresh_worker_even_when_the_pool_is_full() {
    let minutes = |count: u64| Duration::from_secs(60 * count);
    let life = Options::new().timeout(minutes(60));
    let mut pool = Simulation::new(1, life);
    pool.submit(1, None, Needs::new());
    (0..2).for_each(|_| pool.turn());

    pool.now += minutes(40);
    pool.submit(2, None, Needs::new().duration(minutes(30)));
    (0..5).for_each(|_| pool.turn());
    assert_eq!(pool.running(), [(1, 1)]);
    pool.complete(1, 1, false);
    (0..5).for_each(|_| pool.turn());
    assert_eq!(pool.running(), [(2, 2)]);
}

#[test]
fn a_call_fails_once_three_workers_have_died_under_it() {
    let (mut pool, mut deaths) = (Simulation::new(1, Options::new()), 0);
    pool.submit(1, None, Needs::new());
    for _ in 0..50 {
        pool.turn();
        if let [(worker_id, _)] = pool.running()[..] {
            pool.lose(worker_id);
            deaths += 1;
        }
    }
    assert!(matches!((deaths, &pool.finished[&1]), (3, Some(Failure::Lost { .. }))));
}
