//! Supervising a worker: a process per slot, each fed with ranges and replaced if it crashes.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use sendoff_backend::tree;
use sendoff_store::{
    Cause, Failure, Result,
    journal::{Ending, Entry},
    packed::{Claim, FailedAttempt, PackedReader},
    process::Stat,
};

use super::{
    LOOK_EVERY, Supervisor, TICK,
    claims::{Claims, Held},
    complain,
    process::TaskProcess,
};
use crate::child::wire::Order;

/// How often idle slots look for ranges that others have left.
const SWEEP_EVERY: Duration = Duration::from_secs(5);
/// What an item that is cancelled alone gets to save and end.
const ITEM_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Slot {
    /// It has loaded the task and waits for a range.
    is_idle: bool,
    /// Its process has been given the range.
    is_working: bool,
    held: Option<Held>,
    /// Since when it has been told to stop, because its item is cancelled.
    cancelled: Option<Instant>,
    has_left: bool,
}

struct Worker<'a, 'job> {
    supervisor: &'a mut Supervisor<'job>,
    claims: Claims<'job>,
    slots: Vec<Slot>,
    swept: Instant,
    has_progressed: bool,
}

pub(super) fn run(supervisor: &mut Supervisor) -> Result<Ending> {
    let brief = &supervisor.brief;
    let node = brief.attempt.hosts.first().cloned().unwrap_or_default();
    let claim =
        Claim { worker: brief.unit, attempt: brief.attempt.number, node, time: Timestamp::now() };
    let mut claims = Claims::new(supervisor.job, claim, brief.settings.clone())?;
    claims.sweep()?;
    let count = claims.pass.ends.len().min(brief.settings.slots.unwrap_or(1) as usize);
    for _ in 0..count {
        supervisor.processes.push(supervisor.start_process()?);
    }
    let slots = (0..count).map(|_| Slot::default()).collect();
    Worker { supervisor, claims, slots, swept: Instant::now(), has_progressed: false }.run()
}

/// Frees memory as the kernel would, so that the other slots' items go on.
pub(super) fn kill_greediest(processes: &mut [TaskProcess]) {
    let pid = |process: &TaskProcess| process.pid.as_raw() as u32;
    let greediest = tree::greediest_of(&processes.iter().map(pid).collect::<Vec<_>>());
    // One that is on its way out may be about to free enough.
    let is_leaving = |process: &TaskProcess| process.is_over_memory && process.status.is_none();
    if !processes.iter().any(is_leaving)
        && let Some(process) = processes.iter_mut().find(|process| Some(pid(process)) == greediest)
    {
        process.is_over_memory = true;
        process.kill();
    }
}

impl Worker<'_, '_> {
    fn run(&mut self) -> Result<Ending> {
        let mut looked = Instant::now();
        loop {
            for at in self.supervisor.step(TICK) {
                self.on_idle(at)?;
            }
            let forced = self.supervisor.forced.take();
            for at in 0..self.slots.len() {
                if forced.is_some() {
                    // The processes have been killed; what they were at is charged once they are gone.
                    while self.supervisor.processes[at].status.is_none() {
                        self.supervisor.step(TICK);
                    }
                }
                if let Some(ending) =
                    self.supervisor.processes[at].ending().filter(|_| !self.slots[at].has_left)
                    && let Some(fatal) =
                        self.on_exit(at, forced.clone().map_or(ending, Ending::Failed))?
                {
                    return Ok(fatal);
                }
            }
            if let Some(cause) = self.supervisor.policy.cause() {
                if self.slots.iter().all(|slot| slot.has_left) {
                    let is_finished = PackedReader::new(self.supervisor.job.dir())
                        .is_finished(&self.claims.pass)?;
                    return Ok(if is_finished {
                        self.retire()
                    } else {
                        Ending::Interrupted(cause)
                    });
                }
                continue;
            }
            if looked.elapsed() >= LOOK_EVERY {
                looked = Instant::now();
                self.stop_cancelled_items()?;
            }
            if !self.hand_out()? {
                return Ok(self.retire());
            }
        }
    }

    fn retire(&self) -> Ending {
        complain(self.supervisor.job.dismiss_workers(&self.claims.pass));
        Ending::Completed
    }

    fn progress(&mut self) {
        if !std::mem::replace(&mut self.has_progressed, true) {
            self.supervisor.note(Entry::Progress);
        }
    }

    fn on_idle(&mut self, at: usize) -> Result<()> {
        let slot = &mut self.slots[at];
        slot.is_idle = true;
        if std::mem::take(&mut slot.is_working)
            && let Some(finished) = slot.held.take()
        {
            // The slot gets on with the next range while this one is synced.
            if self.supervisor.policy.cause().is_none() {
                self.feed(at)?;
            }
            self.progress();
            self.claims.release(finished)?;
        }
        Ok(())
    }

    fn feed(&mut self, at: usize) -> Result<()> {
        let slot = &mut self.slots[at];
        if slot.is_idle && slot.cancelled.is_none() {
            slot.held = slot.held.map_or_else(|| self.claims.take(), |held| Ok(Some(held)))?;
            if let Some(Held { range, take }) = slot.held {
                (slot.is_idle, slot.is_working) = (false, true);
                self.supervisor.processes[at].order(Order::Range { range, take });
            }
        }
        Ok(())
    }

    /// Gives idle slots work, and says whether the worker has any left.
    fn hand_out(&mut self) -> Result<bool> {
        let is_busy = |slots: &[Slot]| slots.iter().any(|slot| !slot.is_idle);
        if self.swept.elapsed() >= SWEEP_EVERY {
            self.swept = Instant::now();
            self.claims.sweep()?;
        }
        // Before leaving: are ranges left that were let go of, or whose holders have died unseen?
        for last_resort in 0..3 {
            if last_resort == 2 && !self.claims.busy_workers.is_empty() {
                let job = self.supervisor.job;
                complain(job.observe(self.claims.busy_workers.iter().copied(), true).map(drop));
            }
            if last_resort > 0 {
                self.claims.sweep()?;
            }
            (0..self.slots.len()).try_for_each(|at| self.feed(at))?;
            if is_busy(&self.slots) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Sees to a slot whose process has ended. Returns the worker's ending if it cannot go on.
    fn on_exit(&mut self, at: usize, ending: Ending) -> Result<Option<Ending>> {
        self.supervisor.processes[at].kill();
        self.kill_orphans();
        if matches!(
            ending,
            Ending::Completed
                | Ending::Interrupted(_)
                | Ending::Failed(Failure::Signal { signal: 15 })
        ) {
            // The scheduler's signal may have reached the slot before it reaches the supervisor.
            let is_explained = |worker: &Self| {
                worker.supervisor.policy.cause().is_some() || worker.slots[at].cancelled.is_some()
            };
            let began = Instant::now();
            while !is_explained(self) && began.elapsed() < 2 * TICK {
                self.supervisor.signals.sleep(Vec::new(), TICK);
                self.supervisor.hear_signals();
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
            (_, None) => Some(FailedAttempt::Interrupted(Cause::Yielded)),
        };
        if let Some((held, failed_attempt)) = slot.held.zip(failed_attempt) {
            self.claims.charge(held, failed_attempt)?;
        }
        if slot.is_working {
            self.progress();
        }
        if cause.is_some() {
            self.slots[at].has_left = true;
            slot.held.map_or(Ok(()), |held| self.claims.release(held))?;
        } else {
            self.slots[at].held = slot.held;
            self.supervisor.processes[at] = self.supervisor.start_process()?;
        }
        Ok(None)
    }

    /// Kills what a dead slot left behind: all that is under the supervisor but under no living slot.
    fn kill_orphans(&self) {
        let living = self.supervisor.processes.iter().filter(|process| process.status.is_none());
        let living: Vec<u32> = living.map(|process| process.pid.as_raw() as u32).collect();
        for pid in tree::descendants() {
            let mut ancestors =
                std::iter::successors(Some(pid), |pid| Stat::of(*pid).map(|stat| stat.parent))
                    .take(256);
            if !ancestors.any(|ancestor| living.contains(&ancestor)) {
                let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
            }
        }
    }

    fn stop_cancelled_items(&mut self) -> Result<()> {
        let banned = self.claims.dir.cancelled()?;
        for (slot, process) in self.slots.iter_mut().zip(&self.supervisor.processes) {
            match (slot.cancelled, slot.held.filter(|_| slot.is_working && !banned.is_empty())) {
                (Some(since), _) if since.elapsed() >= ITEM_GRACE => process.kill(),
                (None, Some(held))
                    if self
                        .claims
                        .current_item(held)?
                        .is_some_and(|item| banned.contains(&item)) =>
                {
                    slot.cancelled = Some(Instant::now());
                    [Order::Stop, Order::CutShort]
                        .into_iter()
                        .for_each(|order| process.order(order));
                }
                _ => {}
            }
        }
        Ok(())
    }
}
