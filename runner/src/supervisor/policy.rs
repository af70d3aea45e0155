//! Why an attempt is being stopped, and how long its task has. No I/O happens here.

#[cfg(test)]
pub(super) mod model;
#[cfg(test)]
mod properties;

use std::time::{Duration, Instant};

use sendoff_backend::AllocationState;
use sendoff_store::{Cause, Ending};

/// What a closure that cannot save gets between being told and being killed.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);
/// What a resumable task gets where no scheduler will kill it.
const PAST_THE_LIMIT: Duration = Duration::from_secs(5);
const TIME_TO_SAVE: Duration = Duration::from_secs(60);
const CANCEL_LAG: Duration = Duration::from_secs(1);
/// A scheduler that says that it is ending a job, and has not done so after this, never will.
const LONGEST_KILL_WAIT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug)]
pub(super) enum PolicyEvent {
    /// A stop signal, and what the scheduler then said, if it answered.
    Signal(Option<AllocationState>),
    /// What the scheduler said when it was asked for another reason.
    Answer(AllocationState),
    /// The folder says that the run is cancelled.
    Cancelled,
    /// The folder says that the user wants a requeue, which the scheduler has refused.
    RequeueRequested,
    /// The time limit is near.
    Late,
    /// The scheduler has sent the stop signal for that reason, as the job asked it to.
    Warned,
    TimeUp,
    /// Another rank has stopped, so this attempt cannot complete.
    PeerStopped(Cause),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Policy {
    pub is_resumable: bool,
    /// A worker stops taking items when time is short, whether or not they can save.
    is_worker: bool,
    /// A command has as long after SIGTERM as it has under the scheduler alone, which is `kill_wait`.
    pub is_command: bool,
    pub kill_wait: Duration,
    cause: Option<Cause>,
    state: AllocationState,
    /// A signal came, and the scheduler has not answered since.
    is_unexplained: bool,
    /// Since when the attempt cannot run to its end, and how long a resumable task then has.
    must_end: Option<(Instant, Duration)>,
}

impl Policy {
    pub fn new(is_resumable: bool, is_worker: bool) -> Self {
        let state = AllocationState::Running;
        let (is_command, kill_wait, cause, is_unexplained, must_end) = Default::default();
        Self {
            is_resumable,
            is_worker,
            is_command,
            kill_wait,
            cause,
            state,
            is_unexplained,
            must_end,
        }
    }

    pub fn cause(&self) -> Option<Cause> {
        self.cause
    }

    pub fn state(&self) -> AllocationState {
        self.state
    }

    pub fn apply(&mut self, event: PolicyEvent, now: Instant) {
        let (cause, patience) = match event {
            PolicyEvent::Signal(None) => {
                self.is_unexplained = true;
                (Cause::Signal, None)
            }
            PolicyEvent::Signal(Some(state)) | PolicyEvent::Answer(state) => {
                (self.state, self.is_unexplained) = (state, state == AllocationState::Undecided);
                match state {
                    AllocationState::Running if matches!(event, PolicyEvent::Answer(_)) => return,
                    AllocationState::Running => (Cause::Signal, None),
                    AllocationState::Undecided => (Cause::Signal, Some(TIME_TO_SAVE)),
                    AllocationState::Notice => (Cause::Preempted, None),
                    AllocationState::Requeueing(cause) | AllocationState::Ending(cause) => {
                        (cause, Some(TIME_TO_SAVE))
                    }
                }
            }
            PolicyEvent::Cancelled => (Cause::Cancelled, Some(TIME_TO_SAVE)),
            PolicyEvent::RequeueRequested => (Cause::Requeued, Some(TIME_TO_SAVE)),
            PolicyEvent::Late if self.is_resumable || self.is_worker => (Cause::TimeLimit, None),
            PolicyEvent::Late => return,
            PolicyEvent::Warned => (Cause::TimeLimit, None),
            // In the grace time the scheduler's end is the preemption's, and it sees to that itself.
            PolicyEvent::TimeUp if self.cause == Some(Cause::Preempted) => return,
            PolicyEvent::TimeUp => (Cause::TimeLimit, Some(PAST_THE_LIMIT)),
            PolicyEvent::PeerStopped(cause) => (cause, Some(TIME_TO_SAVE)),
        };
        if cause == Cause::Cancelled || matches!(self.cause, None | Some(Cause::Signal)) {
            self.cause = Some(cause);
        }
        self.must_end = self.must_end.or(patience.map(|patience| (now, patience)));
    }

    /// True if only a watcher can name the cause of this ending, so that it must not be recorded.
    pub fn is_undecided(&self, ending: &Ending) -> bool {
        self.state == AllocationState::Undecided && *ending == Ending::Interrupted(Cause::Signal)
    }

    /// The attempt's ending if it is being cut short, so that a command's exit code proves nothing.
    pub fn cut_short(&self) -> Option<Ending> {
        let cause = self.must_end.and(self.cause)?;
        matches!(cause, Cause::Cancelled | Cause::TimeLimit).then_some(Ending::Interrupted(cause))
    }

    /// Whether the scheduler has not begun to end the job, so that its signals are up to the supervisor.
    fn is_left_running(&self) -> bool {
        matches!(self.state, AllocationState::Running | AllocationState::Notice)
    }

    /// Whether a command has to get SIGTERM, if it has not just had one.
    pub fn must_terminate(&self, now: Instant) -> bool {
        // A cancel shows in the folder a moment before the scheduler's own signal comes.
        let awaits_a_signal = self.cause == Some(Cause::Cancelled) && self.is_left_running();
        self.must_end.is_some_and(|(since, _)| !awaits_a_signal || now >= since + CANCEL_LAG)
    }

    /// Whether `kill_wait` is about to matter. Learning it costs a query.
    pub fn needs_kill_wait(&self, now: Instant) -> bool {
        let is_late = self.must_end.is_some_and(|(since, _)| now >= since + TIME_TO_EXIT);
        self.is_command && self.kill_wait.is_zero() && self.is_left_running() && is_late
    }

    pub fn must_kill(&self, now: Instant) -> bool {
        let Some((since, to_save)) = self.must_end else { return false };
        let patience = match (self.is_resumable, self.is_left_running()) {
            (true, true) => to_save.max(self.kill_wait),
            // The scheduler will kill it, and until then every second may complete the save.
            (true, false) => return false,
            (false, false) if self.is_command => LONGEST_KILL_WAIT,
            (false, _) => TIME_TO_EXIT.max(self.kill_wait),
        };
        now.saturating_duration_since(since) >= patience
    }

    /// What the attempt's ending is, given the task's own.
    pub fn judge(&self, own: Ending) -> Ending {
        match (own, self.cause) {
            (own @ Ending::Completed, _) | (own, None) => own,
            // Nothing was stopping the job, and a task that cannot resume was simply killed.
            (own @ Ending::Failed(_), Some(Cause::Signal))
                if !self.is_resumable && !self.is_worker && !self.is_unexplained =>
            {
                own
            }
            (_, Some(cause)) => Ending::Interrupted(cause),
        }
    }
}

#[cfg(test)]
mod tests {
    use sendoff_store::Failure;

    use super::{
        AllocationState::{Notice, Requeueing, Running},
        Cause::{Cancelled, Preempted, Requeued, TimeLimit},
        PolicyEvent::{Answer, Late, TimeUp},
        *,
    };

    fn after(is_resumable: bool, event: &[PolicyEvent]) -> (Option<Cause>, bool) {
        let (mut policy, now) = (Policy::new(is_resumable, false), Instant::now());
        event.iter().for_each(|event| policy.apply(*event, now));
        assert_eq!(policy.judge(Ending::Completed), Ending::Completed);
        let cause = match policy.judge(Ending::Failed(Failure::Signal { signal: 15 })) {
            Ending::Interrupted(cause) => Some(cause),
            _ => None,
        };
        (cause, policy.must_kill(now + Duration::from_secs(10)))
    }

    #[test]
    fn every_row_of_the_table() {
        let signal = |state| PolicyEvent::Signal(Some(state));
        let ending = AllocationState::Ending;
        // The event; then for a resumable task and for another, what a crash counts as and whether it is killed.
        let table: [(&[PolicyEvent], _, _); 10] = [
            (&[signal(Notice)], (Some(Preempted), false), (Some(Preempted), false)),
            (&[signal(Notice), TimeUp], (Some(Preempted), false), (Some(Preempted), false)),
            (
                &[signal(Notice), signal(ending(Preempted))],
                (Some(Preempted), false),
                (Some(Preempted), true),
            ),
            (
                &[signal(Notice), signal(ending(Cancelled))],
                (Some(Cancelled), false),
                (Some(Cancelled), true),
            ),
            (&[signal(Requeueing(Requeued))], (Some(Requeued), false), (Some(Requeued), true)),
            (&[Late], (Some(TimeLimit), false), (None, false)),
            (&[Late, TimeUp], (Some(TimeLimit), true), (Some(TimeLimit), true)),
            (&[signal(Running)], (Some(Cause::Signal), false), (None, false)),
            (
                &[PolicyEvent::Signal(None)],
                (Some(Cause::Signal), false),
                (Some(Cause::Signal), false),
            ),
            (&[Answer(Running)], (None, false), (None, false)),
        ];
        for (event, resumable, other) in table {
            assert_eq!((after(true, event), after(false, event)), (resumable, other), "{event:?}");
        }
    }
}
