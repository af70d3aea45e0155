//! Why Flux ends a job. Only its event log has every exception; a listing shows the first.

use serde::Deserialize;

use crate::End;

/// The exceptions by which sendoff has a running job followed by a new one.
pub(super) const REQUEUE: &str = "sendoff-requeue";
pub(super) const REQUEUE_HELD: &str = "sendoff-requeue-held";

#[derive(Deserialize)]
struct LoggedEvent {
    name: String,
    context: Exception,
}

#[derive(Deserialize)]
struct Exception {
    #[serde(rename = "type")]
    kind: String,
    severity: u8,
}

/// What a fatal exception of this type means, unless it is a failure of the job's own.
pub(super) fn meaning(kind: &str) -> Option<End> {
    Some(match kind {
        "cancel" => End::Cancelled,
        "timeout" => End::TimedOut,
        "preempt" => End::Preempted,
        "node-failure" | "scheduler-restart" => End::NodeFailure,
        REQUEUE => End::Requeued { hold: false },
        REQUEUE_HELD => End::Requeued { hold: true },
        "exec" | "alloc" | "alloc-check" | "dependency" | "prolog" | "epilog" => return None,
        // Someone has ended the job for a reason of their own, and it must stay down.
        _ => End::Cancelled,
    })
}

pub(super) fn has_started(log: &str) -> bool {
    let name = |line| {
        serde_json::from_str::<serde_json::Value>(line).map(|mut event| event["name"].take())
    };
    log.lines().any(|line| name(line).is_ok_and(|name| name == "start"))
}

/// The end that the exceptions in a JSON event log make: the first one's, unless a cancel follows.
pub(super) fn end(log: &str) -> Option<End> {
    let events = log.lines().filter_map(|line| serde_json::from_str::<LoggedEvent>(line).ok());
    let fatal = events.filter(|event| event.name == "exception" && event.context.severity == 0);
    let ends = fatal.filter_map(|event| meaning(&event.context.kind));
    ends.reduce(|first, later| match (first, later) {
        (_, End::Cancelled) | (End::Requeued { .. }, End::Requeued { hold: true }) => later,
        _ => first,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cancel_outranks_what_came_before() {
        let log = include_str!("recorded/preempted-then-cancelled.jsonl");
        let before = |sign| end(log.split(sign).next().unwrap());
        assert_eq!(before(r#""preempt""#), None, "an exception that is not fatal ends nothing");
        assert_eq!(before(r#""cancel""#), Some(End::Preempted));
        assert_eq!(end(log), Some(End::Cancelled));
        assert_eq!(end(&log.replace("cancel", "timeout")), Some(End::Preempted));
        assert_eq!(end(&log.replace("cancel", "maintenance")), Some(End::Cancelled));
        let held = log.replace("preempt", REQUEUE).replace("cancel", REQUEUE_HELD);
        assert_eq!(end(&held), Some(End::Requeued { hold: true }));
    }

    #[test]
    fn fuzz_the_event_log() {
        let log = include_str!("recorded/preempted-then-cancelled.jsonl");
        let cancel = log.lines().find(|line| line.contains(r#""cancel""#)).unwrap();
        sendoff_testing::fuzz(&[log], 0, |damaged| {
            assert_eq!(end(&format!("{damaged}\n{cancel}\n{damaged}")), Some(End::Cancelled));
        });
    }
}
