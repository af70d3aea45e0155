//! The policy alone, on any order of news.

use sendoff_store::Failure;
use sendoff_testing::{Rng, cases, pick};

use super::{Cause::*, *};

fn any_news(random: &mut Rng) -> News {
    let cause = pick(random, &[Preempted, TimeLimit, Cancelled, Requeued, NodeFailure, Signal]);
    let requeueing = AllocationState::Requeueing(pick(random, &[Preempted, Requeued, NodeFailure]));
    let verdict = pick(
        random,
        &[
            AllocationState::Running,
            AllocationState::Notice,
            requeueing,
            AllocationState::Ending(cause),
        ],
    );
    let (signal, answer) = (News::Signal(Some(verdict)), News::Answer(verdict));
    let others = [News::Banned, News::Recalled, News::Late, News::TimeUp, News::PeerStopped(cause)];
    let other = pick(random, &others);
    pick(random, &[signal, answer, News::Signal(None), other])
}

/// Calls `check` with the policy before a piece of news, the news, the policy after it, and the time.
fn after_each(mut check: impl FnMut(Policy, News, Policy, Instant)) {
    cases(2000, |random| {
        let (mut policy, mut now) = (Policy::new(random.bool(), random.bool()), Instant::now());
        for _ in 0..random.usize(1..10) {
            // A task turns out to be resumable when it first saves.
            policy.is_resumable |= random.u8(..10) == 0;
            now += Duration::from_secs(pick(random, &[0, 1, 30]));
            let (before, news) = (policy, any_news(random));
            policy.hear(news, now);
            check(before, news, policy, now);
        }
    });
}

fn crash() -> Ending {
    Ending::Failed(Failure::Signal { signal: 9 })
}

#[test]
fn nothing_undoes_a_cancel_and_nothing_else_is_one() {
    after_each(|before, news, after, _| {
        let cancel = AllocationState::Ending(Cancelled);
        let is_cancel = matches!(news, News::Banned | News::PeerStopped(Cancelled))
            || matches!(news, News::Signal(Some(said)) | News::Answer(said) if said == cancel);
        for own in [crash(), Ending::Interrupted(Yielded)] {
            assert_eq!(
                after.judge(own) == Ending::Interrupted(Cancelled),
                is_cancel || before.cause == Some(Cancelled),
                "{before:?} {news:?}"
            );
        }
    });
}

#[test]
fn a_result_stands_and_an_explained_stop_is_no_failure() {
    after_each(|before, news, after, _| {
        assert_eq!(after.judge(Ending::Completed), Ending::Completed);
        match after.cause {
            None => assert_eq!(after.judge(crash()), crash()),
            Some(Signal) => {}
            Some(cause) => assert_eq!(after.judge(crash()), Ending::Interrupted(cause)),
        }
        if before.cause.is_some_and(|cause| cause != Signal) && after.cause != Some(Cancelled) {
            assert_eq!(after.cause, before.cause, "{news:?}");
        }
    });
}

#[test]
fn a_failed_query_changes_no_verdict_and_kills_nothing() {
    after_each(|before, news, after, _| {
        if matches!(news, News::Signal(None)) {
            assert_eq!((after.verdict, after.doom), (before.verdict, before.doom));
            assert_eq!(after.cause, before.cause.or(Some(Signal)));
            assert_ne!(after.judge(crash()), crash());
        }
    });
}

#[test]
fn a_stopped_attempt_ends_but_not_before_it_has_had_its_time() {
    after_each(|before, news, after, now| {
        let scheduler_kills =
            matches!(after.verdict, AllocationState::Ending(_) | AllocationState::Requeueing(_));
        let must_end = scheduler_kills
            || matches!(news, News::Banned | News::Recalled | News::PeerStopped(_))
            || matches!(news, News::TimeUp) && after.cause != Some(Preempted);
        assert_eq!(after.doom.is_some(), must_end || before.doom.is_some(), "{before:?} {news:?}");
        if after.doom.is_some() {
            assert!(after.must_kill(now + TIME_TO_SAVE) || after.is_resumable && scheduler_kills);
        }
        assert!(before.doom.is_none_or(|doom| after.doom == Some(doom)), "an end is never put off");
        assert!(before.doom.is_some() || !after.must_kill(now));
    });
}
