//! The supervisor's loop: it turns signals, the clock and the folder into events for the policy, and
//! does what the policy then says.

use std::time::{Duration, Instant};

use sendoff_backend::{AllocationState, Warning, tree};
use sendoff_store::{Cause, Ending, Entry, Failure};
use signal_hook::consts::SIGTERM;

use super::{
    clock::TimeStage,
    link::Audience,
    policy::PolicyEvent,
    state::{Supervisor, TICK, log_if_failed},
};
use crate::{FromTask, TaskProcess, memory, wire::ToTask};

const MEASURE_MEMORY_EVERY: Duration = Duration::from_millis(500);

impl Supervisor<'_> {
    /// Waits for something to happen and sees to it. It returns the processes' messages, each with
    /// its process's position.
    pub fn step(&mut self, timeout: Duration) -> Vec<(usize, FromTask)> {
        self.sleep(if self.looks.is_called_for { timeout.min(TICK / 5) } else { timeout });
        let mut messages = Vec::new();
        for (at, process) in self.processes.iter_mut().enumerate() {
            messages.extend(process.receive().into_iter().map(|message| (at, message)));
        }
        let is_resumable = |(_, message): &(_, FromTask)| matches!(message, FromTask::Resumable);
        if !self.policy.is_resumable && messages.iter().any(is_resumable) {
            self.policy.is_resumable = true;
            log_if_failed(self.unit.mark_resumable());
        }
        if messages.iter().any(|(_, message)| matches!(message, FromTask::Voted)) {
            self.tell_ranks(Audience::All);
        }
        self.handle_signals();
        if self.clock.needs_query(Instant::now(), self.first_heeded_stage()) {
            self.ask_and_handle();
        }
        match self.clock.stage() {
            TimeStage::Early => {}
            TimeStage::Late => self.handle(PolicyEvent::Late),
            TimeStage::Up => self.handle(PolicyEvent::TimeUp),
        }
        if self.is_look_due() {
            log_if_failed(self.check_folder());
        }
        if self.memory_checked.is_none_or(|at| at.elapsed() >= MEASURE_MEMORY_EVERY) {
            self.memory_checked = Some(Instant::now());
            self.check_memory();
            self.write_usage_if_due();
        }
        self.cut_short_if_due();
        if self.policy.needs_kill_wait(self.now()) {
            self.policy.kill_wait = self.allocation.kill_wait().max(TICK);
        }
        let has_peer_failed = matches!(self.looks.first_exit, Some(Ending::Failed(_)));
        if has_peer_failed || self.forced.is_some() || self.policy.must_kill(self.now()) {
            self.kill();
        }
        messages
    }

    pub fn ask_and_handle(&mut self) {
        if let Some(state) = self.ask() {
            self.handle(PolicyEvent::Answer(state));
        }
    }

    pub fn handle_signals(&mut self) {
        self.signals.take_for_the_task().into_iter().for_each(|signal| self.pass_on(signal));
        let warning = self.allocation.take_warning();
        if warning == Some(Warning::Suspension) && self.policy.is_resumable {
            self.handle(PolicyEvent::Answer(AllocationState::Notice));
        }
        let by_warning = (warning == Some(Warning::Kill)).then_some(SIGTERM);
        let Some(signal) = self.signals.take_stop().or(by_warning) else { return };
        self.done.signalled = true;
        self.tell_to_stop();
        self.mark_interrupted();
        self.allocation.note_stop_signal();
        let state = self.ask();
        // A user sent it. A resumable task has just been told, and twice could break its save.
        if state == Some(AllocationState::Running)
            && self.allocation.signals_only_the_supervisor()
            && (!self.policy.is_resumable || self.has_a_batch_command())
        {
            self.pass_on(signal);
        }
        if state == Some(AllocationState::Running) && self.may_have_been_warned() {
            self.handle(PolicyEvent::Warned);
        }
        self.handle(PolicyEvent::Signal(state));
        // A cancel writes its marker before it has the job signalled.
        self.looks.last = None;
    }

    fn has_a_batch_command(&self) -> bool {
        self.setup.is_batch_step && self.policy.is_command
    }

    fn pass_on(&mut self, signal: i32) {
        match self.has_a_batch_command() {
            true => self.tell_all(ToTask::PassOn(signal)),
            false => tree::signal_all(signal),
        }
    }

    fn cut_short_if_due(&mut self) {
        if self.policy.must_terminate(self.now())
            && !std::mem::replace(&mut self.done.cut_short, true)
        {
            self.tell_all(ToTask::CutShort);
        }
    }

    fn tell_to_stop(&mut self) {
        if !std::mem::replace(&mut self.done.stop, true) {
            self.tell_all(ToTask::Stop);
        }
    }

    /// Kills the largest process, as the kernel would, so that a worker's other items go on.
    fn check_memory(&mut self) {
        let allowance =
            memory::allowance(&self.setup.settings.component_of(self.setup.rank.rank).1);
        // One that is on its way out may be about to free enough.
        let is_leaving = |process: &TaskProcess| process.is_over_memory && process.status.is_none();
        // A scheduler may kill the supervisor too, and nobody would then ask for more.
        let may_grow =
            self.setup.settings.growth_after(&Ending::Failed(Failure::OutOfMemory)).is_some();
        if (self.allocation.leaves_memory_unwatched() || may_grow)
            && !self.processes.is_empty()
            && !self.processes.iter().any(is_leaving)
            && allowance.is_some_and(|allowance| tree::resident_bytes() > allowance)
            && let largest =
                tree::largest_of(&Vec::from_iter(self.processes.iter().map(|it| it.pid)))
            && let Some(process) = self.processes.iter_mut().find(|it| Some(it.pid) == largest)
        {
            process.is_over_memory = true;
            process.kill();
        }
    }

    pub fn handle(&mut self, event: PolicyEvent) {
        self.policy.apply(event, self.now());
        let (Some(cause), attempt) = (self.policy.cause(), self.setup.attempt.number) else {
            return;
        };
        self.tell_to_stop();
        self.cut_short_if_due();
        if self.policy.is_undecided(&Ending::Interrupted(cause)) {
            if !std::mem::replace(&mut self.done.logged_undecided, true) {
                self.log(format!("attempt {attempt} was interrupted by a cancel or a preemption"));
            }
        } else if self.done.recorded_cause.replace(cause) != Some(cause) {
            let is_cancelled = self.policy.state() == AllocationState::Ending(Cause::Cancelled);
            if is_cancelled && self.is_leader() {
                // If the supervisor is killed before the outcome, this still keeps the job down.
                log_if_failed(self.mark_cancelled());
            }
            self.record(Entry::Interrupt { cause });
            self.log(format!("attempt {attempt} was interrupted: {cause}"));
        }
        self.rescue_if_ending();
    }
}
