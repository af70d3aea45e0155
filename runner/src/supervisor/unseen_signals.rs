//! Whether a command that has exited may have been signalled, though its parent was not.
//!
//! The signal may still be on its way. And without srun, the scheduler's notices go only to the
//! steps that the command has started.

use std::time::{Duration, Instant};

use sendoff_backend::{AllocationState, slurm};
use sendoff_store::tail;

use super::{
    policy::PolicyEvent,
    state::{Supervisor, TICK},
};

/// How long a finished script waits for a silent scheduler, in which time a preemption would end it.
const PATIENCE: Duration = Duration::from_secs(60);
const ASK_EVERY: Duration = Duration::from_secs(5);
/// sbatch's manual says that `--signal` may come this much too early.
const EARLY: Duration = Duration::from_secs(60);

impl Supervisor<'_> {
    pub fn may_have_signalled_the_command(&mut self) -> bool {
        let state = self.await_state();
        self.handle_signals();
        match state {
            _ if self.done.signalled => true,
            Some(AllocationState::Notice) if self.setup.is_batch_step => {
                self.allocation.may_have_had_steps()
            }
            Some(AllocationState::Running) if self.has_a_warned_step() => {
                self.handle(PolicyEvent::Warned);
                true
            }
            Some(state) => state != AllocationState::Running,
            None if self.has_a_stopped_step() => true,
            None => {
                if self.setup.is_batch_step {
                    self.log("the scheduler does not say whether it stopped a step, so the exit code counts");
                }
                false
            }
        }
    }

    fn await_state(&mut self) -> Option<AllocationState> {
        let began = Instant::now();
        loop {
            let state = self.ask();
            state.into_iter().for_each(|state| self.handle(PolicyEvent::Answer(state)));
            if state.is_some() || !self.setup.is_batch_step || began.elapsed() >= PATIENCE {
                return state;
            }
            let asked = Instant::now();
            while asked.elapsed() < ASK_EVERY {
                self.sleep(TICK);
                self.handle_signals();
                if self.done.signalled {
                    return None;
                }
            }
        }
    }

    /// The time until the stop signal is due, if the job has asked the scheduler for one before its limit.
    fn time_to_the_warning(&self) -> Option<Duration> {
        let (signal, lead) = self.setup.settings.scheduler_warning()?;
        let is_a_stop = self.setup.settings.is_a_stop(signal.number());
        Some(self.clock.left(Instant::now()).filter(|_| is_a_stop)?.saturating_sub(lead))
    }

    pub fn may_have_been_warned(&self) -> bool {
        self.time_to_the_warning().is_some_and(|time| time <= EARLY)
    }

    fn has_a_warned_step(&self) -> bool {
        let is_due = self.time_to_the_warning() == Some(Duration::ZERO);
        let is_for_steps = self
            .setup
            .settings
            .by_name("signal")
            .is_some_and(|it| !it.contains("B:") && !it.contains("BR:"));
        self.may_have_been_warned()
            && is_for_steps
            && (self.has_a_stopped_step() || is_due && self.allocation.may_have_had_steps())
    }

    fn has_a_stopped_step(&self) -> bool {
        let errors = tail::last_bytes(&self.error_log(), self.log_start..u64::MAX, 1 << 20);
        errors.is_some_and(|errors| {
            self.setup.is_batch_step && slurm::tells_of_a_stopped_step(&errors)
        })
    }
}
