//! The policy alone, on any order of event.

use sendoff_store::Failure;
use sendoff_testing::{Rng, cases, pick};

use super::{Cause::*, *};

fn any_news(random: &mut Rng) -> PolicyEvent {
    let cause = pick(random, &[Preempted, TimeLimit, Cancelled, Requeued, NodeFailure, Signal]);
    let requeueing = AllocationState::Requeueing(pick(random, &[Preempted, Requeued, NodeFailure]));
    let state = pick(
        random,
        &[
            AllocationState::Running,
            AllocationState::Notice,
            requeueing,
            AllocationState::Ending(cause),
        ],
    );
    let (signal, answer) = (PolicyEvent::Signal(Some(state)), PolicyEvent::Answer(state));
    let others = [
        PolicyEvent::Cancelled,
        PolicyEvent::RequeueRequested,
        PolicyEvent::Late,
        PolicyEvent::TimeUp,
        PolicyEvent::PeerStopped(cause),
    ];
    let other = pick(random, &others);
    pick(random, &[signal, answer, PolicyEvent::Signal(None), other])
}

/// Calls `check` with the policy before a piece of event, the event, the policy after it, and the time.
fn after_each(mut check: impl FnMut(Policy, PolicyEvent, Policy, Instant)) {
    cases(2000, |random| {
        let (mut policy, mut now) = (Policy::new(random.bool(), random.bool()), Instant::now());
        for _ in 0..random.usize(1..10) {
            // A task turns out to be resumable when it first saves.
            policy.is_resumable |= random.u8(..10) == 0;
            now += Duration::from_secs(pick(random, &[0, 1, 30]));
            let (before, event) = (policy, any_news(random));
            policy.apply(event, now);
            check(before, event, policy, now);
        }
    });
}

fn crash() -> Ending {
    Ending::Failed(Failure::Signal { signal: 9 })
}

#[test]
fn nothing_undoes_a_cancel_and_nothing_else_is_one() {
    after_each(|before, event, after, _| {
        let cancel = AllocationState::Ending(Cancelled);
        let is_cancel = matches!(
            event,
            PolicyEvent::Cancelled | PolicyEvent::PeerStopped(Cancelled)
        ) || matches!(event, PolicyEvent::Signal(Some(said)) | PolicyEvent::Answer(said) if said == cancel);
        for own in [crash(), Ending::Interrupted(Yielded)] {
            assert_eq!(
                after.judge(own) == Ending::Interrupted(Cancelled),
                is_cancel || before.cause == Some(Cancelled),
                "{before:?} {event:?}"
            );
        }
    });
}

#[test]
fn a_result_stands_and_an_explained_stop_is_no_failure() {
    after_each(|before, event, after, _| {
        assert_eq!(after.judge(Ending::Completed), Ending::Completed);
        match after.cause {
            None => assert_eq!(after.judge(crash()), crash()),
            Some(Signal) => {}
            Some(cause) => assert_eq!(after.judge(crash()), Ending::Interrupted(cause)),
        }
        if before.cause.is_some_and(|cause| cause != Signal) && after.cause != Some(Cancelled) {
            assert_eq!(after.cause, before.cause, "{event:?}");
        }
    });
}

#[test]
fn a_failed_query_changes_no_verdict_and_kills_nothing() {
    after_each(|before, event, after, _| {
        if matches!(event, PolicyEvent::Signal(None)) {
            assert_eq!((after.state, after.must_end), (before.state, before.must_end));
            assert_eq!(after.cause, before.cause.or(Some(Signal)));
            assert_ne!(after.judge(crash()), crash());
        }
    });
}

#[test]
fn a_stopped_attempt_ends_but_not_before_it_has_had_its_time() {
    after_each(|before, event, after, now| {
        let scheduler_kills =
            matches!(after.state, AllocationState::Ending(_) | AllocationState::Requeueing(_));
        let must_end = scheduler_kills
            || matches!(
                event,
                PolicyEvent::Cancelled
                    | PolicyEvent::RequeueRequested
                    | PolicyEvent::PeerStopped(_)
            )
            || matches!(event, PolicyEvent::TimeUp) && after.cause != Some(Preempted);
        assert_eq!(
            after.must_end.is_some(),
            must_end || before.must_end.is_some(),
            "{before:?} {event:?}"
        );
        if after.must_end.is_some() {
            assert!(after.must_kill(now + TIME_TO_SAVE) || after.is_resumable && scheduler_kills);
        }
        assert!(
            before.must_end.is_none_or(|must_end| after.must_end == Some(must_end)),
            "an end is never put off"
        );
        assert!(before.must_end.is_some() || !after.must_kill(now));
    });
}
