//! How workers are asked for, arrive and go. No I/O happens here.

use std::{
    net::SocketAddr,
    time::{Duration, Instant, SystemTime},
};

use sendoff_backend::{Memory, Span};
use sendoff_store::{Cause, Ending, Failure, JobId};

use super::{
    attached::{AttachedWorker, CallBatch, CallClass, WorkerPhase},
    inbox::JobUpdate,
    jobs::{JobAction, JobStage, TIME_TO_END},
    state::HubState,
    supply::SupplyStep,
};
use crate::{
    HubEvent, PoolEvent, PoolEventKind, PoolStatus, ProfileSpec, ProfileStatus, WorkerStatus,
    needs::describe,
    wire::{FailureDetail, FromWorker, Hello, ToWorker},
};

impl HubState {
    fn record_event(
        &mut self,
        event: PoolEventKind,
        profile: usize,
        job: Option<JobId>,
        why: Option<&str>,
    ) {
        let (profile, time) = (self.profiles[profile].spec.name.clone(), SystemTime::now());
        let event = PoolEvent { event, profile, job, time, reason: why.map(String::from) };
        self.events.push(HubEvent::Happened(event.into()));
    }

    fn set_stage(&mut self, worker_id: u64, stage: JobStage) {
        self.job_actions.push(JobAction::SetStage(worker_id, stage));
    }

    /// Asks for the workers that waiting calls need, and dismisses those that have drained.
    pub fn provision(&mut self, now: Instant) {
        for profile in 0..self.profiles.len() {
            let is_wanted = self.queues.values().any(|queue| queue.profile == profile);
            let (resolved, supply) = (&self.profiles[profile], &mut self.supplies[profile]);
            match (supply.step(&resolved.spec, is_wanted, now), supply.outstanding) {
                (SupplyStep::Ask, _) => {
                    self.last_worker_id += 1;
                    supply.ask(self.last_worker_id, now);
                    self.job_actions.push(JobAction::Submit(self.last_worker_id, profile));
                }
                (SupplyStep::Expire, Some(request)) => {
                    let limit = Span(resolved.spec.provision_timeout.unwrap_or_default());
                    let message =
                        format!("its job did not attach within provision_timeout ({limit})");
                    supply.fail(Failure::PendingTooLong, message.clone(), now);
                    self.set_stage(request.worker_id, JobStage::Unwanted(now));
                    self.record_event(PoolEventKind::Expire, profile, request.job, Some(&message));
                }
                (SupplyStep::Withdraw, Some(request)) => {
                    supply.outstanding = None;
                    self.set_stage(request.worker_id, JobStage::Unwanted(now));
                    self.record_event(PoolEventKind::Withdraw, profile, request.job, None);
                }
                (SupplyStep::GiveUp, _) => {
                    let Some((_, failure, message)) = supply.last_failure.clone() else { continue };
                    let (name, tries) = (&resolved.spec.name, supply.failed_tries);
                    let mut lines = format!("the pool asked for a {name:?} worker {tries} times");
                    let has_expired = failure == Failure::PendingTooLong;
                    lines.extend(has_expired.then(|| format!("; {message}")));
                    self.fail_unserved(profile, &failure, &lines, now);
                }
                (SupplyStep::Full, _) => self.drain_for_fresh_worker(profile, now),
                _ => {}
            }
        }
        for (worker_id, worker) in &mut self.workers {
            let has_drained = worker.phase != WorkerPhase::Working && worker.batches.is_empty();
            if has_drained && !std::mem::replace(&mut worker.is_dismissed, true) {
                self.outgoing.push((*worker_id, ToWorker::Dismiss));
            }
        }
    }

    /// The calls that wait for this profile, and that no attached worker suits.
    fn unserved(&self, profile: usize, now: Instant) -> impl Iterator<Item = &CallClass> {
        let is_unserved = move |class: &&CallClass| {
            !self.workers.values().any(|worker| worker.suits(&class.needs, &self.profiles, now))
        };
        let waiting = self.queues.iter().filter(move |(_, queue)| queue.profile == profile);
        waiting.map(|(class, _)| class).filter(is_unserved)
    }

    fn fail_unserved(&mut self, profile: usize, failure: &Failure, lines: &str, now: Instant) {
        for class in self.unserved(profile, now).cloned().collect::<Vec<_>>() {
            for (_, entry) in self.queues.remove(&class).into_iter().flat_map(|queue| queue.calls) {
                self.fail(
                    entry,
                    failure.clone(),
                    None,
                    FailureDetail { lines: lines.into(), typed: None },
                );
            }
        }
    }

    /// If no worker of a full profile has time enough for a call, drains one to make room for another.
    fn drain_for_fresh_worker(&mut self, profile: usize, now: Instant) {
        let workers = self.workers.iter().filter(|(_, worker)| worker.profile == profile);
        if self.unserved(profile, now).next().is_some()
            && workers.clone().all(|(_, worker)| worker.phase == WorkerPhase::Working)
            && let Some((&worker_id, _)) = workers.min_by_key(|(_, worker)| worker.calls())
        {
            self.drain(worker_id, WorkerPhase::Draining("a call needs a fresh worker".into()));
        }
    }

    fn drain(&mut self, worker_id: u64, phase: WorkerPhase) {
        let Some(worker) = self.workers.get_mut(&worker_id) else { return };
        let was_working = worker.phase == WorkerPhase::Working;
        if was_working || matches!(phase, WorkerPhase::Stopping(_)) {
            worker.phase = phase;
        }
        if was_working {
            let (profile, job, why) = (worker.profile, worker.hello.job, reason(&worker.phase));
            self.record_event(PoolEventKind::Drain, profile, Some(job), why.as_deref());
        }
    }

    /// The profile whose outstanding request is for this worker.
    fn awaiting(&self, worker_id: u64) -> Option<usize> {
        let mut requests = self.supplies.iter().map(|supply| supply.outstanding);
        requests.position(|request| request.is_some_and(|it| it.worker_id == worker_id))
    }

    pub fn on_job_update(&mut self, worker_id: u64, update: JobUpdate, now: Instant) {
        let Some(profile) = self.awaiting(worker_id) else { return };
        match update {
            JobUpdate::Queued(job) => self.record_queued(profile, job),
            JobUpdate::Failed(job, message) => {
                let kind = if job.is_some() { PoolEventKind::Fail } else { PoolEventKind::Refuse };
                self.record_event(kind, profile, job, Some(&message));
                let failure = Failure::Launch { message: message.clone() };
                self.supplies[profile].fail(failure, message, now);
            }
        }
    }

    fn record_queued(&mut self, profile: usize, job: JobId) {
        let request = self.supplies[profile].outstanding.as_mut();
        if request.is_some_and(|request| request.job.replace(job).is_none()) {
            self.record_event(PoolEventKind::Queue, profile, Some(job), None);
        }
    }

    /// Accepts a worker, unless its request has been cancelled or answered.
    pub fn attach(&mut self, hello: Hello, now: Instant) -> bool {
        let (worker_id, job) = (hello.worker_id, hello.job);
        let Some(profile) = self.awaiting(worker_id) else { return false };
        // A worker may attach before its submission has returned.
        self.record_queued(profile, job);
        self.supplies[profile].arrive();
        self.set_stage(worker_id, JobStage::Attached);
        self.record_event(PoolEventKind::Attach, profile, Some(job), None);

        let ProfileSpec { name, labels, .. } = &self.profiles[profile].spec;
        let has = describe(hello.whole, labels, hello.time_left);
        let message = format!(
            "a new worker of the profile {name:?} has only {has}; give the profile more, or the call less"
        );
        self.workers.insert(worker_id, AttachedWorker::new(hello, profile, now));
        // Calls that even a new worker does not suit must fail, or the pool would ask for ever.
        self.fail_unserved(profile, &Failure::Launch { message }, "", now);
        true
    }

    pub fn on_message(&mut self, worker_id: u64, report: FromWorker) {
        match report {
            FromWorker::Ended(call, outcome, micros) => {
                self.end(worker_id, call, outcome, Duration::from_micros(micros));
            }
            FromWorker::Returned(call) => self.take_back(worker_id, call),
            FromWorker::Draining(why) => self.drain(worker_id, WorkerPhase::Draining(why)),
            FromWorker::Stopping(cause) => self.drain(worker_id, WorkerPhase::Stopping(cause)),
            FromWorker::Hello(_) | FromWorker::Heartbeat => {}
        }
    }

    /// A worker's connection has ended. Its calls wait again.
    pub fn detach(&mut self, worker_id: u64, cause: &str) {
        let Some(worker) = self.workers.get_mut(&worker_id) else { return };
        let (profile, job, phase) = (worker.profile, worker.hello.job, worker.phase.clone());
        let has_left = worker.is_dismissed && matches!(phase, WorkerPhase::Draining(_));
        let stop = if let WorkerPhase::Stopping(stop) = phase { stop } else { Cause::NodeFailure };
        for CallBatch { class, mut calls, .. } in std::mem::take(&mut worker.batches) {
            if let Some(call) = calls.pop_front() {
                self.retry_or_fail(
                    worker_id,
                    class.clone(),
                    call,
                    Ending::Interrupted(stop),
                    Default::default(),
                );
            }
            calls.into_iter().for_each(|entry| _ = self.enqueue(&class, entry));
        }
        self.workers.remove(&worker_id);
        self.supplies[profile].depart();
        self.set_stage(worker_id, JobStage::Unwanted(Instant::now() + TIME_TO_END));
        let why = reason(&phase).filter(|_| has_left || matches!(phase, WorkerPhase::Stopping(_)));
        let kind = if has_left { PoolEventKind::Leave } else { PoolEventKind::Lose };
        self.record_event(kind, profile, Some(job), Some(why.as_deref().unwrap_or(cause)));
    }

    pub fn status(&self, address: SocketAddr, rejected: u64) -> PoolStatus {
        let profiles =
            self.profiles.iter().zip(&self.supplies).map(|(resolved, supply)| ProfileStatus {
                name: resolved.spec.name.clone(),
                workers: supply.workers,
                is_outstanding: supply.outstanding.is_some(),
                request: supply.outstanding.and_then(|request| request.job),
                failed_tries: supply.failed_tries,
                refusal: supply.last_failure.as_ref().map(|(.., message)| message.clone()),
            });
        let workers = self.workers.values().map(|worker| WorkerStatus {
            job: worker.hello.job,
            profile: self.profiles[worker.profile].spec.name.clone(),
            node: worker.hello.node.clone(),
            cpus: worker.hello.whole.cpus,
            gpus: worker.hello.whole.gpus,
            memory: Some(worker.hello.whole.memory).filter(|bytes| *bytes > 0).map(Memory::bytes),
            running: worker.calls() as u64,
            is_draining: worker.phase != WorkerPhase::Working,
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

fn reason(phase: &WorkerPhase) -> Option<String> {
    match phase {
        WorkerPhase::Working => None,
        WorkerPhase::Draining(why) => Some(why.clone()),
        WorkerPhase::Stopping(Cause::TimeLimit) => Some("it reached its time limit".into()),
        WorkerPhase::Stopping(_) => Some("it was preempted, cancelled or signalled".into()),
    }
}
