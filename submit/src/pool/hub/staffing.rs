//! How workers are asked for, arrive and go. No I/O happens here.

use std::{
    net::SocketAddr,
    time::{Duration, Instant, SystemTime},
};

use sendoff_backend::Span;
use sendoff_runner::pool::wire::{Hello, Order, Report};

use super::{
    Event,
    board::Board,
    jobs::{Chore, News},
    supply::Step,
    worker::{Batch, Class, Setback, Standing, Worker},
};
use crate::{
    Cause, Failure, JobId, Memory, PoolEvent, PoolEventKind, PoolStatus, ProfileStatus,
    WorkerStatus, pool::needs::describe,
};

impl Board {
    fn note(
        &mut self,
        event: PoolEventKind,
        profile: usize,
        job: Option<JobId>,
        why: Option<&str>,
    ) {
        let (profile, time) = (self.offers[profile].name.clone(), SystemTime::now());
        let event = PoolEvent { event, profile, job, time, reason: why.map(String::from) };
        self.events.push(Event::Happened(event.into()));
    }

    /// Asks for the workers that waiting calls need, and dismisses those that have drained.
    pub fn staff(&mut self, now: Instant) {
        for profile in 0..self.offers.len() {
            let is_wanted = self.queues.values().any(|queue| queue.profile == profile);
            let (offer, supply) = (&self.offers[profile], &mut self.supplies[profile]);
            match (supply.step(offer, is_wanted, now), supply.outstanding) {
                (Step::Ask, _) => {
                    self.last_ticket += 1;
                    supply.ask(self.last_ticket, now);
                    self.chores.push(Chore::Submit { ticket: self.last_ticket, profile });
                }
                (Step::Expire, Some(request)) => {
                    let limit = Span(offer.provision_timeout.unwrap_or_default());
                    let words =
                        format!("its job did not attach within provision_timeout ({limit})");
                    supply.fail(Failure::PendingTooLong, words.clone(), now);
                    self.chores.push(Chore::Cancel(request.ticket));
                    self.note(PoolEventKind::Expire, profile, request.job, Some(&words));
                }
                (Step::Withdraw, Some(request)) => {
                    supply.outstanding = None;
                    self.chores.push(Chore::Cancel(request.ticket));
                    self.note(PoolEventKind::Withdraw, profile, request.job, None);
                }
                (Step::GiveUp, _) => {
                    let Some((_, failure, words)) = supply.setback.clone() else { continue };
                    let (name, tries) = (&offer.name, supply.failed_tries);
                    let mut lines = format!("the pool asked for a {name:?} worker {tries} times");
                    lines
                        .extend((failure == Failure::PendingTooLong).then(|| format!("; {words}")));
                    self.fail_stranded(profile, &failure, &lines, now);
                }
                (Step::Full, _) => self.make_way(profile, now),
                _ => {}
            }
        }
        for (ticket, worker) in &mut self.workers {
            if worker.standing != Standing::Working
                && worker.batches.is_empty()
                && !worker.is_dismissed
            {
                worker.is_dismissed = true;
                self.orders.push((*ticket, Order::Dismiss));
            }
        }
    }

    /// The calls that wait for this profile, and that no attached worker suits.
    fn stranded(&self, profile: usize, now: Instant) -> impl Iterator<Item = &Class> {
        let is_stranded = move |class: &&Class| {
            !self.workers.values().any(|worker| worker.suits(&class.needs, &self.offers, now))
        };
        let waiting = self.queues.iter().filter(move |(_, queue)| queue.profile == profile);
        waiting.map(|(class, _)| class).filter(is_stranded)
    }

    fn fail_stranded(&mut self, profile: usize, failure: &Failure, lines: &str, now: Instant) {
        for class in self.stranded(profile, now).cloned().collect::<Vec<_>>() {
            for (_, entry) in self.queues.remove(&class).into_iter().flat_map(|queue| queue.calls) {
                self.fail(entry, failure.clone(), None, lines);
            }
        }
    }

    /// If a call is too long for what is left of a profile's workers, one gives up its place.
    fn make_way(&mut self, profile: usize, now: Instant) {
        let workers = self.workers.iter().filter(|(_, worker)| worker.profile == profile);
        if self.stranded(profile, now).next().is_some()
            && workers.clone().all(|(_, worker)| worker.standing == Standing::Working)
            && let Some((&ticket, _)) = workers.min_by_key(|(_, worker)| worker.calls())
        {
            self.drain(ticket, Standing::Draining("a call needs a fresh worker".into()));
        }
    }

    fn drain(&mut self, ticket: u64, standing: Standing) {
        let Some(worker) = self.workers.get_mut(&ticket) else { return };
        let was_working = worker.standing == Standing::Working;
        if was_working || matches!(standing, Standing::Stopping(_)) {
            worker.standing = standing;
        }
        if was_working {
            let (profile, job, why) = (worker.profile, worker.hello.job, reason(&worker.standing));
            self.note(PoolEventKind::Drain, profile, Some(job), why.as_deref());
        }
    }

    fn awaiting(&self, ticket: u64) -> Option<usize> {
        self.supplies.iter().position(|one| one.outstanding.is_some_and(|it| it.ticket == ticket))
    }

    pub fn hear_news(&mut self, news: News, now: Instant) {
        let (News::Queued(ticket, _) | News::Failed(ticket, ..)) = news;
        let Some(profile) = self.awaiting(ticket) else { return };
        match news {
            News::Queued(_, job) => self.note_queued(profile, job),
            News::Failed(_, job, words) => {
                let kind = if job.is_some() { PoolEventKind::Fail } else { PoolEventKind::Refuse };
                self.note(kind, profile, job, Some(&words));
                self.supplies[profile].fail(Failure::Launch { message: words.clone() }, words, now);
            }
        }
    }

    fn note_queued(&mut self, profile: usize, job: JobId) {
        let request = self.supplies[profile].outstanding.as_mut();
        if request.is_some_and(|request| request.job.replace(job).is_none()) {
            self.note(PoolEventKind::Queue, profile, Some(job), None);
        }
    }

    /// Takes a worker on, unless its request has been cancelled or answered.
    pub fn attach(&mut self, hello: Hello, now: Instant) -> bool {
        let (ticket, job) = (hello.ticket, hello.job);
        let Some(profile) = self.awaiting(ticket) else { return false };
        // It may be here before sbatch has returned.
        self.note_queued(profile, job);
        self.supplies[profile].arrive();
        self.chores.push(Chore::Attached(ticket));
        self.note(PoolEventKind::Attach, profile, Some(job), None);

        let (worker, offer) = (Worker::new(hello, profile, now), &self.offers[profile]);
        let has = describe(worker.whole, &offer.labels, worker.life(now));
        let message = format!(
            "a new worker of the profile {:?} has only {has}; give the profile more, or the call less",
            offer.name
        );
        self.workers.insert(ticket, worker);
        // Asking again would bring another like it, for ever.
        self.fail_stranded(profile, &Failure::Launch { message }, "", now);
        true
    }

    pub fn hear(&mut self, ticket: u64, report: Report) {
        match report {
            Report::Ended(call, outcome, micros) => {
                self.end(ticket, call, outcome, Duration::from_micros(micros));
            }
            Report::Returned(call) => self.take_back(ticket, call),
            Report::Draining(why) => self.drain(ticket, Standing::Draining(why)),
            Report::Stopping(cause) => self.drain(ticket, Standing::Stopping(cause)),
            Report::Hello(_) | Report::Beat => {}
        }
    }

    /// A worker's connection has ended. Its calls wait again.
    pub fn detach(&mut self, ticket: u64, cause: &str) {
        let Some(worker) = self.workers.get_mut(&ticket) else { return };
        let (profile, job, standing) = (worker.profile, worker.hello.job, worker.standing.clone());
        let has_left = worker.is_dismissed && matches!(standing, Standing::Draining(_));
        for Batch { class, mut calls, .. } in std::mem::take(&mut worker.batches) {
            if let Some(running) = calls.pop_front() {
                let setback = match standing {
                    Standing::Stopping(cause) => Setback::Interrupted(cause),
                    _ => Setback::WorkerDied,
                };
                self.set_back(ticket, class.clone(), running, setback, "");
            }
            calls.into_iter().for_each(|entry| _ = self.enqueue(&class, entry));
        }
        self.workers.remove(&ticket);
        self.supplies[profile].depart();
        self.chores.push(Chore::Detached(ticket));
        let why =
            reason(&standing).filter(|_| has_left || matches!(standing, Standing::Stopping(_)));
        let kind = if has_left { PoolEventKind::Leave } else { PoolEventKind::Lose };
        self.note(kind, profile, Some(job), Some(why.as_deref().unwrap_or(cause)));
    }

    pub fn status(&self, address: SocketAddr, rejected: u64) -> PoolStatus {
        let profiles =
            self.offers.iter().zip(&self.supplies).map(|(offer, supply)| ProfileStatus {
                name: offer.name.clone(),
                workers: supply.workers,
                is_outstanding: supply.outstanding.is_some(),
                request: supply.outstanding.and_then(|request| request.job),
                failed_tries: supply.failed_tries,
                refusal: supply.setback.as_ref().map(|(.., words)| words.clone()),
            });
        let workers = self.workers.values().map(|worker| WorkerStatus {
            job: worker.hello.job,
            profile: self.offers[worker.profile].name.clone(),
            node: worker.hello.node.clone(),
            cpus: worker.whole.cpus,
            gpus: worker.whole.gpus,
            memory: (worker.whole.memory > 0).then_some(Memory::bytes(worker.whole.memory)),
            running: worker.calls() as u64,
            is_draining: worker.standing != Standing::Working,
        });
        PoolStatus {
            address,
            waiting: self.queues.values().map(|queue| queue.calls.len() as u64).sum(),
            running: self.workers.values().map(|worker| worker.calls() as u64).sum(),
            profiles: profiles.collect(),
            workers: workers.collect(),
            rejected,
        }
    }
}

fn reason(standing: &Standing) -> Option<String> {
    match standing {
        Standing::Working => None,
        Standing::Draining(why) => Some(why.clone()),
        Standing::Stopping(Cause::TimeLimit) => Some("it reached its time limit".into()),
        Standing::Stopping(_) => Some("it was preempted, cancelled or signalled".into()),
    }
}
