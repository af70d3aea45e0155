//! Supervising a worker: a process per slot, each fed with ranges and replaced if it crashes.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use nix::sys::signal::Signal;
use sendoff_backend::tree;
use sendoff_store::{
    Cause, Claim, Ending, Entry, FailedAttempt, Failure, PackedReader, Result, Stat,
};

use super::{
    claims::{Claims, HeldRange},
    state::{Supervisor, TICK, log_if_failed},
};
use crate::{FromTask, wire::ToTask};

/// How often idle slots look for ranges that others have left.
const SEARCH_EVERY: Duration = Duration::from_secs(5);
const SEARCH_A_SERVER_EVERY: Duration = Duration::from_secs(30);
/// A slot may begin an item on a listing that is a moment older than the item's cancel.
const SLOTS_LAG: Duration = Duration::from_secs(1);
/// What an item that is cancelled alone gets to save and end.
const ITEM_GRACE: Duration = Duration::from_secs(5);
/// How long a worker waits for its items' parents, before it gives its place up and queues again.
const WAIT_FOR_PARENTS: Duration = Duration::from_secs(5);
const LOOK_AT_PARENTS_EVERY: Duration = Duration::from_millis(500);

#[derive(Default)]
struct SlotState {
    /// It has loaded the task and waits for a range.
    is_idle: bool,
    /// Its process has been given the range.
    is_working: bool,
    held: Option<HeldRange>,
    /// Since when it has been told to stop, because its item is cancelled.
    cancelled: Option<Instant>,
    has_left: bool,
}

struct Worker<'a, 'job> {
    supervisor: &'a mut Supervisor<'job>,
    claims: Claims<'job>,
    slots: Vec<SlotState>,
    searched: Instant,
    /// The items that are cancelled, and until when the slots are watched for them.
    cancelled: (BTreeSet<u64>, Instant),
    has_progressed: bool,
    /// Since when it has had nothing to do but wait for parents.
    waiting_since: Option<Instant>,
    /// True once an item needs a worker with more memory. The other slots are then stopping.
    is_outgrown: bool,
}

pub(super) fn run(supervisor: &mut Supervisor) -> Result<Ending> {
    let setup = &supervisor.setup;
    let node = setup.attempt.hosts.first().cloned().unwrap_or_default();
    let (attempt, parents) = (setup.attempt.number, setup.attempt.parents.clone());
    let claim = Claim { worker: setup.unit, attempt, node, parents, time: Timestamp::now() };
    let mut claims = Claims::new(supervisor.job, claim, setup.settings.clone())?;
    claims.find_abandoned()?;
    let count = claims.run.ends.len().min(setup.settings.slots.unwrap_or(1) as usize);
    for slot in 0..count {
        supervisor.processes.push(supervisor.start_process(slot)?);
    }
    let slots = (0..count).map(|_| SlotState::default()).collect();
    let (searched, cancelled) = (Instant::now(), (BTreeSet::new(), Instant::now()));
    Worker {
        supervisor,
        claims,
        slots,
        searched,
        cancelled,
        has_progressed: false,
        waiting_since: None,
        is_outgrown: false,
    }
    .run()
}

impl Worker<'_, '_> {
    fn run(&mut self) -> Result<Ending> {
        let mut looked = self.supervisor.looks.last;
        loop {
            for (at, message) in self.supervisor.step(TICK) {
                match message {
                    FromTask::Idle => self.on_idle(at)?,
                    // The scheduler is not asked for each of many items.
                    FromTask::AskIfSignalled => {
                        let was_signalled = self.supervisor.done.signalled;
                        self.supervisor.processes[at].send(&ToTask::Answered(was_signalled))
                    }
                    _ => {}
                }
            }
            // The worker that takes its ranges over records what became of their items.
            if let Some(failure) = self.supervisor.forced.take() {
                return Ok(Ending::Failed(failure));
            }
            for at in 0..self.slots.len() {
                let ending = self.supervisor.processes[at].ending();
                let Some(ending) = ending.filter(|_| !self.slots[at].has_left) else { continue };
                if let Some(fatal) = self.on_exit(at, ending)? {
                    return Ok(fatal);
                }
            }
            if let Some(cause) = self.supervisor.policy.cause() {
                if self.slots.iter().all(|slot| slot.has_left) {
                    let mut reader = PackedReader::new(self.supervisor.job.dir());
                    if reader.is_finished(&self.claims.run)? {
                        return Ok(self.retire());
                    }
                    return Ok(Ending::Interrupted(cause));
                }
                continue;
            }
            if self.is_outgrown {
                if self.slots.iter().all(|slot| slot.has_left) {
                    return Ok(Ending::Failed(Failure::OutOfMemory));
                }
                continue;
            }
            let has_looked = std::mem::replace(&mut looked, self.supervisor.looks.last) != looked;
            self.stop_cancelled_items(has_looked)?;
            if self.waiting_since.is_some() && self.searched.elapsed() < LOOK_AT_PARENTS_EVERY {
                continue;
            }
            if self.hand_out()? {
                self.waiting_since = None;
            } else if !self.claims.is_any_waiting {
                return Ok(self.retire());
            } else if self.waiting_since.get_or_insert_with(Instant::now).elapsed()
                >= WAIT_FOR_PARENTS
            {
                // A parent that has died unseen gets its outcome or its successor.
                log_if_failed(self.supervisor.job.observe_input_array());
                self.supervisor.done.left_to_wait = true;
                return Ok(Ending::Interrupted(Cause::Requeued));
            }
        }
    }

    fn retire(&self) -> Ending {
        log_if_failed(self.supervisor.job.dismiss_workers(&self.claims.run));
        Ending::Completed
    }

    fn progress(&mut self) {
        if !std::mem::replace(&mut self.has_progressed, true) {
            self.supervisor.record(Entry::Progress);
        }
    }

    fn on_idle(&mut self, at: usize) -> Result<()> {
        let slot = &mut self.slots[at];
        slot.is_idle = true;
        if std::mem::take(&mut slot.is_working)
            && let Some(finished) = slot.held.take()
        {
            // The slot gets on with the next range while this one is synced.
            if self.supervisor.policy.cause().is_none() && !self.is_outgrown {
                self.assign_range(at)?;
            }
            self.progress();
            self.claims.release(finished)?;
        }
        Ok(())
    }

    fn assign_range(&mut self, at: usize) -> Result<()> {
        let slot = &mut self.slots[at];
        if slot.is_idle && slot.cancelled.is_none() {
            let pause = if self.supervisor.job.folder.is_shared() {
                SEARCH_A_SERVER_EVERY
            } else {
                SEARCH_EVERY
            };
            if self.searched.elapsed() >= pause {
                self.claims.find_abandoned()?;
                self.searched = Instant::now();
            }
            slot.held =
                slot.held.map_or_else(|| self.claims.claim_next(), |held| Ok(Some(held)))?;
            if let Some(HeldRange { range, number, ready }) = slot.held {
                (slot.is_idle, slot.is_working) = (false, true);
                self.supervisor.processes[at].send(&ToTask::Range(range, number, ready));
            }
        }
        Ok(())
    }

    /// Gives idle slots work, and says whether the worker has any left.
    fn hand_out(&mut self) -> Result<bool> {
        // Before it leaves, it searches for released ranges, and then for holders that died unseen.
        for effort in if self.waiting_since.is_some() { 1..2 } else { 0..3 } {
            if effort == 2 && !self.claims.busy_workers.is_empty() {
                let holders = self.claims.busy_workers.iter().copied();
                log_if_failed(self.supervisor.job.observe(holders, true));
            }
            if effort > 0 {
                self.claims.find_abandoned()?;
                self.searched = Instant::now();
            }
            (0..self.slots.len()).try_for_each(|at| self.assign_range(at))?;
            // A slot that was told to stop takes no range, but the one that replaces it will.
            if self.slots.iter().any(|slot| !slot.is_idle || slot.cancelled.is_some()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Sees to a slot whose process has ended. Returns the worker's ending if it cannot go on.
    fn on_exit(&mut self, at: usize, ending: Ending) -> Result<Option<Ending>> {
        self.supervisor.processes[at].kill();
        self.kill_orphans();
        let was_terminated = ending == Ending::Failed(Failure::Signal { signal: 15 });
        if was_terminated || !matches!(ending, Ending::Failed(_)) {
            // The scheduler's signal may have reached the slot before it reaches the supervisor.
            let is_explained = |worker: &Self| {
                worker.supervisor.policy.cause().is_some()
                    || worker.slots[at].cancelled.is_some()
                    || worker.is_outgrown
            };
            let began = Instant::now();
            while !is_explained(self) && began.elapsed() < 2 * TICK {
                self.supervisor.signals.wakeup.sleep(Vec::new(), TICK);
                self.supervisor.handle_signals();
            }
        }
        let (slot, cause) = (std::mem::take(&mut self.slots[at]), self.supervisor.policy.cause());
        let was_at_an_item = slot.is_working && ending != Ending::Completed;
        let failed_attempt = match (&ending, cause) {
            (Ending::Failed(Failure::Launch { .. }), None) => return Ok(Some(ending)),
            (Ending::Failed(failure), None) if !slot.is_working && !slot.is_idle => {
                let message = format!("a slot ended before its first item: {failure}");
                return Ok(Some(Ending::Failed(Failure::Launch { message })));
            }
            _ if !was_at_an_item => None,
            // The next slot finds the marker, if it is for this item, and records it.
            _ if slot.cancelled.is_some() => Some(FailedAttempt::Interrupted(Cause::Signal)),
            (_, Some(Cause::Cancelled)) => Some(FailedAttempt::Interrupted(Cause::Signal)),
            (_, Some(cause)) => Some(FailedAttempt::Interrupted(cause)),
            (Ending::Failed(failure), None) => Some(FailedAttempt::Failed(failure.clone())),
            (_, None) if self.is_outgrown => Some(FailedAttempt::Interrupted(Cause::Requeued)),
            (_, None) => Some(FailedAttempt::Interrupted(Cause::Yielded)),
        };
        if let Some((held, failed_attempt)) = slot.held.zip(failed_attempt) {
            self.claims.charge(held, failed_attempt)?;
        }
        if slot.is_working {
            self.progress();
        }
        if was_at_an_item
            && cause.is_none()
            && self.supervisor.setup.settings.growth_after(&ending).is_some()
        {
            self.is_outgrown = true;
            self.supervisor.tell_all(ToTask::Stop);
        }
        if cause.is_some() || self.is_outgrown {
            self.slots[at].has_left = true;
            slot.held.map_or(Ok(()), |held| self.claims.release(held))?;
        } else {
            self.slots[at].held = slot.held;
            self.supervisor.processes[at] = self.supervisor.start_process(at)?;
        }
        Ok(None)
    }

    /// Kills what a dead slot left behind: all that is under the supervisor but under no living slot.
    fn kill_orphans(&self) {
        let living = self.supervisor.processes.iter().filter(|process| process.status.is_none());
        let living: Vec<u32> = living.map(|process| process.pid).collect();
        for pid in tree::descendants() {
            let ancestors = std::iter::successors(Some(pid), |pid| Some(Stat::of(*pid)?.parent));
            if !ancestors.take(256).any(|ancestor| living.contains(&ancestor)) {
                tree::send(pid, Signal::SIGKILL);
            }
        }
    }

    fn stop_cancelled_items(&mut self, has_looked: bool) -> Result<()> {
        if has_looked
            && let listed = self.claims.dir.cancelled()?
            && listed != self.cancelled.0
        {
            self.cancelled = (listed, Instant::now() + SLOTS_LAG);
        }
        let (cancelled, watched_until) = &self.cancelled;
        let is_watching = Instant::now() < *watched_until || has_looked && !cancelled.is_empty();
        for (slot, process) in self.slots.iter_mut().zip(&mut self.supervisor.processes) {
            let is_running = slot.is_working && slot.cancelled.is_none();
            if slot.cancelled.is_some_and(|since| since.elapsed() >= ITEM_GRACE) {
                process.kill();
            } else if let Some(held) = slot.held.filter(|_| is_running && is_watching)
                && self.claims.current_item(held)?.is_some_and(|item| cancelled.contains(&item))
            {
                slot.cancelled = Some(Instant::now());
                process.send(&ToTask::Stop);
                process.send(&ToTask::CutShort);
            }
        }
        Ok(())
    }
}
