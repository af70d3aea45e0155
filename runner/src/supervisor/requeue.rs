//! Having the job queued again, by the steps that `conclusion::requeue_action` gives.

use std::path::PathBuf;

use sendoff_backend::AllocationState;
use sendoff_job::{NextStep, Successor};
use sendoff_store::{Cause, Ending, Entry, Result, StopMarker, bail, files, notice::log_error};

use super::{
    conclusion::{RequeueAction, needs_rescue, requeue_action},
    policy::PolicyEvent,
    state::{Supervisor, log_if_failed},
};

/// A job can pass from its grace time to its end between a question and the request that follows.
const REQUESTS: u32 = 3;

impl Supervisor<'_> {
    /// What follows if this attempt ends in this way.
    pub fn next_step(&self, ending: &Ending) -> Result<NextStep> {
        self.job.next_step(&self.look()?, self.setup.attempt.number, ending)
    }

    /// Leaves word for other jobs of the folder, in case this supervisor is killed too soon.
    pub fn mark_interrupted(&mut self) {
        if self.is_leader()
            && self.forced.is_none()
            && !std::mem::replace(&mut self.done.marked_interrupted, true)
        {
            log_if_failed(files::touch(&self.interrupted_marker()));
        }
    }

    pub fn unmark_interrupted(&self) {
        if self.done.marked_interrupted {
            log_if_failed(files::remove(&self.interrupted_marker()));
        }
    }

    fn interrupted_marker(&self) -> PathBuf {
        self.job.folder.interrupted_marker(self.job.spec.id, self.setup.unit)
    }

    pub fn rescue_if_ending(&mut self) {
        let is_stranded = matches!(
            self.policy.state(),
            AllocationState::Ending(Cause::Preempted | Cause::TimeLimit)
        );
        if is_stranded && self.is_leader() && !std::mem::replace(&mut self.done.stranded, true) {
            self.record(Entry::Stranded);
        }
        if let Some(cause) = self.policy.cause().filter(|_| needs_rescue(self.policy.state()))
            && self.is_leader()
            && !self.done.requeue
            && self.next_step(&Ending::Interrupted(cause)).is_ok_and(|next| next == NextStep::Again)
        {
            log_if_failed(self.requeue(&Ending::Interrupted(cause)));
        }
    }

    /// Has the job queued again, once. It gives false if the job turns out to be cancelled.
    pub fn requeue(&mut self, ending: &Ending) -> Result<bool> {
        if !std::mem::replace(&mut self.done.requeue, true) {
            let hold = self.look().and_then(|view| self.job.is_to_be_held(&view)).unwrap_or(false);
            self.mark_interrupted();
            // The scheduler would requeue it with the limits and the dependencies that it has.
            let is_the_same =
                !self.done.left_to_wait && self.setup.settings.growth_after(ending).is_none();
            self.queue_again(hold, is_the_same)?;
            match self.policy.cause() {
                Some(Cause::Cancelled) => self.mark_cancelled()?,
                cause => {
                    // Whoever requeued it from outside may have held it too.
                    let held =
                        hold || cause == Some(Cause::Requeued) && self.allocation.holds_successor();
                    self.record(Entry::Requeue { held });
                }
            }
            // A successor that the scheduler has not yet accepted still needs someone to see to it.
            if self
                .look()
                .and_then(|view| self.job.scheduler_job(&view))
                .is_ok_and(|job| job.is_some())
            {
                self.unmark_interrupted();
            }
        }
        Ok(self.policy.cause() != Some(Cause::Cancelled))
    }

    pub fn mark_cancelled(&self) -> Result<()> {
        self.unit.mark_stopped(self.setup.attempt.run, StopMarker::Cancelled)
    }

    fn current_state(&mut self) -> Option<AllocationState> {
        let (state, now) = (self.ask(), self.now());
        state.inspect(|&state| self.policy.apply(PolicyEvent::Answer(state), now))
    }

    fn queue_again(&mut self, hold: bool, is_the_same: bool) -> Result<()> {
        let mut requests_left = if is_the_same { REQUESTS } else { 0 };
        loop {
            // A requeue that the scheduler has begun is not taken back, so it need not be asked again.
            let known = Some(self.policy.state())
                .filter(|state| matches!(state, AllocationState::Requeueing(_)));
            let state = known.or_else(|| self.current_state());
            match requeue_action(state, self.policy.cause(), requests_left > 0) {
                RequeueAction::Nothing | RequeueAction::StayCancelled => return Ok(()),
                RequeueAction::AskScheduler => {
                    match self.allocation.requeue(hold).inspect_err(log_error) {
                        Ok(false) => requests_left = 0,
                        _ => requests_left -= 1,
                    }
                }
                RequeueAction::SubmitSuccessor => return self.submit_successor(hold),
                RequeueAction::LeaveToWatcher => {
                    self.done.requeue = false;
                    let why = "the scheduler does not say whether the job is cancelled";
                    bail!(Unreachable, "{why}, so a watcher will decide");
                }
            }
        }
    }

    fn submit_successor(&mut self, hold: bool) -> Result<()> {
        let hold = hold || self.allocation.holds_successor();
        if self.done.left_to_wait {
            // Its slots have ended, so the successor may overlap this job, and can be unblocked.
            self.job.resubmit(vec![Successor { view: self.look()?, behind: None, hold }])?;
            log_if_failed(self.job.unblock_if_ready(self.setup.unit));
        } else {
            self.job.queue_successor(self.setup.unit, self.setup.attempt.number, hold)?;
        }
        // A cancel of this scheduler job in the meantime was meant for its successor too.
        self.current_state();
        Ok(())
    }
}
