//! The decisions that end an attempt, as pure functions: which rank's ending counts, and how the job
//! is queued again. `ranks.rs`, `requeue.rs` and `attempt.rs` gather the facts and carry them out.

use std::time::Duration;

use sendoff_backend::AllocationState;
use sendoff_store::{Cause, Ending, Failure};

use super::policy::Policy;

/// How long rank 0 waits for the others once one has stopped.
pub(super) const WAIT_FOR_RANKS: Duration = Duration::from_secs(75);

/// How long a rank holds its failure back, so that another rank's that caused it is recorded first.
///
/// `may_be_secondary` is true if the task lost a connection, or panicked after another rank did.
pub(super) fn failure_delay(ending: &Ending, may_be_secondary: bool) -> Duration {
    use Failure::{Exit, Panic, Signal, Task};
    Duration::from_millis(match ending {
        Ending::Failed(Task { .. } | Panic { .. }) if may_be_secondary => 1500,
        // These are how a program that does not handle a closed connection ends.
        Ending::Failed(Panic { .. } | Exit { code: 1 } | Signal { signal: 13 }) => 400,
        // A library may have turned the loss of a crashed rank into an error of its own.
        Ending::Failed(Task { .. }) => 200,
        _ => 0,
    })
}

/// Whether a rank offers its ending as that of the whole attempt.
pub(super) fn is_own_cause(ending: &Ending, delay: Duration, policy: &Policy) -> bool {
    // When a rank's supervisor is killed, the scheduler signals the rest, and alone knows why.
    let is_secondary = !delay.is_zero() && policy.cause() == Some(Cause::Signal);
    *ending != Ending::Completed && !is_secondary && !policy.is_undecided(ending)
}

/// What rank 0 knows of all ranks, once its own task has ended.
pub(super) struct RankFacts {
    pub have_all_results: bool,
    pub have_all_ended: bool,
    /// The first ending without a result.
    pub first_exit: Option<Ending>,
    /// The time since there have been all results or such an ending.
    pub waited: Duration,
    pub epilog_allowance: Duration,
}

/// The ending of the whole attempt, or `None` to wait longer.
pub(super) fn joint_ending(facts: RankFacts, policy: &Policy) -> Option<Ending> {
    let has_waited = |more: Duration| {
        facts.have_all_ended || facts.waited >= facts.epilog_allowance.saturating_add(more)
    };
    if facts.have_all_results && has_waited(Duration::ZERO) {
        return Some(Ending::Completed);
    }
    match facts.first_exit.filter(|_| has_waited(WAIT_FOR_RANKS))? {
        // A failure that came before any interruption stands.
        failed @ Ending::Failed(_) => Some(failed),
        interrupted => Some(policy.judge(interrupted)),
    }
}

/// True if the scheduler is ending the job for a reason that it may go on after. Its SIGKILL may then
/// come before the task has saved, so the job is queued again at once.
pub(super) fn needs_rescue(state: AllocationState) -> bool {
    use {AllocationState::*, Cause::*};
    matches!(state, Ending(Preempted | TimeLimit | Requeued) | Requeueing(_))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RequeueAction {
    /// The scheduler will run the job again.
    Nothing,
    StayCancelled,
    AskScheduler,
    /// Queue a new scheduler job, since this one is ending or the scheduler will not requeue it.
    SubmitSuccessor,
    /// It may be cancelled, so only a watcher, which sees the state that it ends in, can decide.
    LeaveToWatcher,
}

/// The next step in queueing a job again. `answer` must be the scheduler's word as of now, since a
/// successor on an older one could revive a cancelled job.
pub(super) fn requeue_action(
    answer: Option<AllocationState>,
    cause: Option<Cause>,
    may_ask: bool,
) -> RequeueAction {
    use {AllocationState::*, RequeueAction::*};
    match answer {
        _ if cause == Some(Cause::Cancelled) => StayCancelled,
        Some(Requeueing(_)) => Nothing,
        Some(Undecided) => LeaveToWatcher,
        Some(Running | Notice) | None if may_ask => AskScheduler,
        Some(_) => SubmitSuccessor,
        None => LeaveToWatcher,
    }
}

/// Rank 0's exit code, once its run has this outcome.
pub(super) fn exit_code(failure: Option<&Failure>) -> i32 {
    match failure {
        None => 0,
        Some(&Failure::Exit { code: code @ 1..=255 }) => code,
        Some(&Failure::Signal { signal: signal @ 1..=127 }) => 128 + signal,
        Some(_) => 1,
    }
}

#[cfg(test)]
mod tests {
    use AllocationState::{Notice, Requeueing, Running, Undecided};
    use RequeueAction::*;

    use super::*;

    #[test]
    fn a_crash_is_blamed_first_and_a_lost_connection_last_whatever_the_words() {
        let delay = |failure, is_lost| failure_delay(&Ending::Failed(failure), is_lost);
        let error = |words: &str| Failure::Task { chain: vec![words.into()] };
        let in_order = [
            delay(Failure::Signal { signal: 6 }, false),
            delay(error("the geofence is empty"), false),
            delay(Failure::Exit { code: 1 }, false),
            delay(error("my peer has left"), true),
        ];
        assert!(in_order.is_sorted_by(|earlier, later| earlier < later), "{in_order:?}");
        assert_eq!(delay(error("connection reset"), false), delay(error("bad input"), false));
    }

    #[test]
    fn a_job_that_may_be_cancelled_is_never_forced_back_into_the_queue() {
        let preempted = AllocationState::Ending(Cause::Preempted);
        for may_ask in [true, false] {
            for answer in [Running, Notice, Undecided, preempted, Requeueing(Cause::Requeued)] {
                assert_eq!(
                    requeue_action(Some(answer), Some(Cause::Cancelled), may_ask),
                    StayCancelled
                );
            }
            assert_eq!(
                requeue_action(Some(Undecided), Some(Cause::Signal), may_ask),
                LeaveToWatcher
            );
        }
        let after = |answer, may_ask| requeue_action(answer, Some(Cause::Preempted), may_ask);
        assert_eq!(after(None, true), AskScheduler);
        assert_eq!(after(None, false), LeaveToWatcher);
        assert_eq!(after(Some(preempted), true), SubmitSuccessor);
        assert_eq!(after(Some(preempted), false), SubmitSuccessor);
    }

    #[test]
    fn rank_0_waits_for_the_others_but_not_for_ever() {
        let failed = Ending::Failed(Failure::Exit { code: 3 });
        let after = |have_all_results, have_all_ended, first_exit: Option<&Ending>, seconds| {
            let (waited, epilog_allowance) =
                (Duration::from_secs(seconds), Duration::from_secs(10));
            let facts = RankFacts {
                have_all_results,
                have_all_ended,
                first_exit: first_exit.cloned(),
                waited,
                epilog_allowance,
            };
            joint_ending(facts, &Policy::new(true, false))
        };
        assert_eq!(after(false, false, None, 1000), None);
        assert_eq!(after(true, false, None, 9), None);
        assert_eq!(after(true, false, None, 10), Some(Ending::Completed));
        assert_eq!(after(true, true, Some(&failed), 0), Some(Ending::Completed));
        assert_eq!(after(false, false, Some(&failed), 84), None);
        assert_eq!(after(false, false, Some(&failed), 85), Some(failed.clone()));
        assert_eq!(after(false, true, Some(&failed), 0), Some(failed));
    }
}
