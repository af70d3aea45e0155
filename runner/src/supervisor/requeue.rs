//! Having the job queued again, by the steps that `conclusion::requeue_action` gives.

use std::time::Instant;

use sendoff_backend::{AllocationState, Requeue};
use sendoff_job::NextStep;
use sendoff_store::{Cause, Ending, Entry, Result, StopMarker, bail, notice::log_error};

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

    pub fn rescue_if_ending(&mut self) {
        if let Some(cause) = self.policy.cause().filter(|_| needs_rescue(self.policy.state()))
            && self.is_leader()
            && !self.done.requeue
            && self.next_step(&Ending::Interrupted(cause)).is_ok_and(|next| next == NextStep::Again)
        {
            log_if_failed(self.requeue());
        }
    }

    /// Has the job queued again, once. It gives false if the job turns out to be cancelled.
    pub fn requeue(&mut self) -> Result<bool> {
        if !std::mem::replace(&mut self.done.requeue, true) {
            let hold = self.look().and_then(|view| self.job.is_to_be_held(&view)).unwrap_or(false);
            self.queue_again(hold)?;
            match self.policy.cause() {
                Some(Cause::Cancelled) => self.mark_cancelled()?,
                cause => {
                    // Whoever requeued it from outside may have held it too.
                    let held =
                        hold || cause == Some(Cause::Requeued) && self.allocation.holds_successor();
                    self.record(Entry::Requeue { held });
                }
            }
        }
        Ok(self.policy.cause() != Some(Cause::Cancelled))
    }

    pub fn mark_cancelled(&self) -> Result<()> {
        self.unit.mark_stopped(self.setup.attempt.run, StopMarker::Cancelled)
    }

    fn current_state(&mut self) -> Option<AllocationState> {
        self.ask().inspect(|&state| self.policy.apply(PolicyEvent::Answer(state), Instant::now()))
    }

    fn queue_again(&mut self, hold: bool) -> Result<()> {
        let mut requests_left = REQUESTS;
        loop {
            match requeue_action(self.current_state(), self.policy.cause(), requests_left > 0) {
                RequeueAction::Nothing | RequeueAction::StayCancelled => return Ok(()),
                RequeueAction::AskScheduler(how) => {
                    match self.allocation.requeue(how, hold).inspect_err(log_error) {
                        Ok(true) if how == Requeue::Rescue => return Ok(()),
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
        let view = self.look()?;
        if view.submission_number == self.setup.attempt.submission {
            let behind = vec![self.setup.rank.id.clone()];
            self.job.resubmit(&view, behind, hold || self.allocation.holds_successor())?;
        }
        // A cancel of this scheduler job in the meantime was meant for its successor too.
        self.current_state();
        Ok(())
    }
}
