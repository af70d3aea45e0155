//! The board against simulated workers, in simulated time.

use sendoff_backend::BackendKind;
use sendoff_runner::pool::wire::{Hello, Report};

use super::*;
use crate::{Cause, Options, WorkerProfile};

const CPUS: u32 = 4;

/// A board, and workers that attach as soon as they are asked for.
struct Simulation {
    board: Board,
    now: Instant,
    /// Each worker's batches, as it was told them.
    batches: BTreeMap<u64, Vec<VecDeque<u64>>>,
    defined: HashSet<(u64, u64)>,
    finished: HashMap<u64, Option<Failure>>,
}

impl Simulation {
    fn new(profile: WorkerProfile) -> Self {
        let offer = profile.cpus(CPUS).offer(&Options::new(), BackendKind::Local).unwrap();
        let (batches, defined, finished) = Default::default();
        Self { board: Board::new(vec![offer]), now: Instant::now(), batches, defined, finished }
    }

    fn submit(&mut self, call: u64, map: Option<u64>, needs: Needs) {
        self.board.submit(call, map, Blob::default(), needs, self.now);
    }

    fn turn(&mut self) {
        self.board.dispatch(self.now);
        self.board.staff(self.now);
        for (ticket, order) in std::mem::take(&mut self.board.orders) {
            match (order, self.batches.get_mut(&ticket)) {
                (Order::Define(map, _), _) => assert!(self.defined.insert((ticket, map))),
                (Order::Dismiss, _) => self.lose(ticket),
                (Order::Run { calls, .. }, Some(batches)) => {
                    for call in &calls {
                        assert!(!self.finished.contains_key(&call.id), "{} is revived", call.id);
                        assert!(call.map.is_none_or(|map| self.defined.contains(&(ticket, map))));
                    }
                    batches.push(calls.iter().map(|call| call.id).collect());
                }
                _ => {}
            }
        }
        for chore in std::mem::take(&mut self.board.chores) {
            let Chore::Submit { ticket, .. } = chore else { continue };
            let (job, (node, log)) = (sendoff_store::id::generate(), Default::default());
            let time_left = self.board.offers[0].life;
            let hello = Hello { ticket, job, node, log, cpus: CPUS, gpus: 0, memory: 0, time_left };
            assert!(self.board.attach(hello.clone(), self.now));
            assert!(!self.board.attach(hello, self.now), "a ticket is good once");
            self.batches.insert(ticket, Vec::new());
        }
        for event in self.board.events.drain(..) {
            if let Event::Finished(call, outcome) = event {
                assert!(self.finished.insert(call, outcome.err().map(|fault| fault.0)).is_none());
            }
        }
        assert!(self.batches.len() <= self.board.offers[0].max_workers as usize);
        for worker in self.board.workers.values() {
            assert!(worker.batches.iter().map(|batch| batch.share.cpus).sum::<u32>() <= CPUS);
        }
    }

    /// Each worker's ticket, with the call that runs in each of its batches.
    fn running(&self) -> Vec<(u64, u64)> {
        let heads = |(ticket, batches): (&u64, &Vec<VecDeque<u64>>)| {
            batches.iter().map(|batch| (*ticket, batch[0])).collect::<Vec<_>>()
        };
        self.batches.iter().flat_map(heads).collect()
    }

    fn complete(&mut self, ticket: u64, call: u64, hands_back: bool) {
        let batches = self.batches.get_mut(&ticket).unwrap();
        let batch = batches.iter_mut().find(|batch| batch[0] == call).unwrap();
        if hands_back && let Some(next) = batch.split_off(1).front() {
            self.board.hear(ticket, Report::Returned(*next));
        }
        batch.pop_front();
        batches.retain(|batch| !batch.is_empty());
        self.board.hear(ticket, Report::Ended(call, Outcome::Value(Blob::default()), 1));
    }

    fn lose(&mut self, ticket: u64) {
        self.batches.remove(&ticket);
        self.board.detach(ticket, "gone");
    }
}

#[test]
fn whatever_happens_each_call_finishes_once() {
    const CALLS: u64 = 150;
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pool = Simulation::new(WorkerProfile::new("p").max_workers(3));
        pool.board.define(0, Blob::default());
        for call in 1..=CALLS {
            pool.submit(call, random.bool().then_some(0), Needs::new().cpus(random.u32(1..=CPUS)));
        }
        pool.board.release(0);
        for _ in 0..5000 {
            pool.turn();
            let Some((ticket, call)) = random.choice(pool.running()) else { continue };
            match random.u32(..40) {
                0 => pool.lose(ticket),
                1 => pool.board.hear(ticket, Report::Stopping(Cause::Signal)),
                2 => pool.board.hear(ticket, Report::Draining(String::new())),
                3 | 4 => pool.board.cancel(vec![call, random.u64(1..=CALLS)]),
                chance => pool.complete(ticket, call, chance < 10),
            }
        }
        assert_eq!(pool.finished.len() as u64, CALLS, "seed {seed}");
        assert!(pool.board.queues.is_empty() && pool.board.maps.is_empty(), "seed {seed}");
    }
}

#[test]
fn a_call_that_keeps_having_its_worker_stopped_fails_alone() {
    let mut pool = Simulation::new(WorkerProfile::new("p").max_workers(1));
    let (bystander, culprit) = (1, 2);
    [bystander, culprit].into_iter().for_each(|call| pool.submit(call, None, Needs::new()));
    for _ in 0..200 {
        pool.turn();
        match pool.running()[..] {
            [(ticket, call)] if call == bystander => pool.complete(ticket, call, false),
            [(ticket, _), ..] => {
                pool.board.hear(ticket, Report::Stopping(Cause::Signal));
                pool.lose(ticket);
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
    let mut pool = Simulation::new(WorkerProfile::new("p").max_workers(1).options(life));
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
