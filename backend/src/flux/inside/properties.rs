//! Verdicts on random exceptions, with a listing that lags and an event log that may not answer.

use sendoff_testing::{cases, fuzz, pick};
use serde_json::json;

use super::*;
use crate::flux::eventlog::{REQUEUE, REQUEUE_HELD};

const INTERRUPTIONS: [&str; 5] = ["timeout", "preempt", "node-failure", REQUEUE, REQUEUE_HELD];
const CANCELS: [&str; 2] = ["cancel", "maintenance"];
const FAILURES: [&str; 2] = ["exec", "alloc-check"];

#[test]
fn a_cancel_is_never_taken_for_an_interruption() {
    cases(2000, |random| {
        let kinds = [&INTERRUPTIONS[..], &CANCELS, &FAILURES].concat();
        let raised: Vec<(&str, u8)> = (0..random.usize(..5))
            .map(|_| (pick(random, &kinds), pick(random, &[0, 0, 2])))
            .collect();
        let event = |(kind, severity): &(&str, u8)| {
            let context = json!({ "type": kind, "severity": severity });
            format!("{}\n", json!({ "name": "exception", "context": context }))
        };
        let log: String = raised.iter().map(event).collect();
        let fatal = || raised.iter().filter(|(_, severity)| *severity == 0).map(|(kind, _)| *kind);
        let (is_listed, was_signalled, log_fails) = (random.bool(), random.bool(), random.bool());

        let listed = fatal().next().filter(|_| is_listed);
        let end = judge(listed, false, was_signalled, |_| match log_fails {
            true => Err(unreadable("events")),
            false => Ok(eventlog::end(&log)),
        });
        let Ok(end) = end else { return assert!(log_fails) };
        if listed.is_none() && !was_signalled {
            assert_eq!(end, None);
        } else if fatal().any(|kind| CANCELS.contains(&kind)) {
            assert_eq!(end, Some(End::Cancelled), "{raised:?}");
        } else {
            assert_ne!(end, Some(End::Cancelled), "{raised:?}");
            assert_eq!(end.is_some(), fatal().any(|kind| INTERRUPTIONS.contains(&kind)));
        }
    });
}

#[test]
fn without_the_log_a_preemption_may_hide_a_cancel() {
    let without_log = |first| judge(Some(first), false, true, |_| Err(unreadable("events"))).ok();
    assert_eq!([without_log("preempt"), without_log("cancel")], [None, Some(Some(End::Cancelled))]);
}

#[test]
fn fuzz_the_resources() {
    fuzz(&[include_str!("../recorded/R.json")], hosts::tests::ALLOWANCE, |text| {
        assert_ne!(hosts_in(text), Some(Vec::new()));
    });
}

#[test]
fn fuzz_the_variables_of_a_rank() {
    fuzz(&[include_str!("../recorded/environment.txt")], 0, |env| {
        match super::tests::seated(env) {
            Ok(rank_info) => assert!(FluxId::parse(&rank_info.id.id).is_some()),
            Err(refusal) => assert!(refusal.to_string().contains("FLUX_"), "{refusal}"),
        }
    });
}
