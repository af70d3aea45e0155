//! What `doctor` says of a queue on either scheduler.

use crate::{Finding, Settings, Span, finding};

/// With fewer seconds, a large checkpoint may not be written in time.
const AMPLE_GRACE: u64 = 30;

/// The findings on a queue's time limit, and on the time to save for a job that is `stopped` in it.
pub(crate) fn queue_findings(
    name: &str,
    limit: Option<Span>,
    (stopped, grace): (&str, Span),
    settings: &Settings,
) -> [Finding; 2] {
    let found = limit.map_or(format!("the queue {name} has no time limit"), |limit| {
        format!("jobs in the queue {name} may run for {limit}")
    });
    let limits = match limit.zip(settings.timeout) {
        Some((limit, asked)) if asked > limit => {
            finding::problem("limits", found, "shorten timeout; a resumable job goes on past it")
        }
        _ => finding::ok("limits", found),
    };
    let found = format!("a job that is {stopped} has {grace} to save");
    let preemption = match grace.0.as_secs() {
        ..AMPLE_GRACE => finding::warning(
            "preemption",
            found,
            "save often; a closure has checkpoint_interval for that",
        ),
        _ => finding::ok("preemption", found),
    };
    [limits, preemption]
}
