//! Slurm's words for states and for reasons to wait. The local back end shows the same ones.

use crate::{End, Phase, Status};

/// The reason for a user's hold, which a job's history gives on every back end.
pub const HELD_BY_USER: &str = "JobHeldUser";
pub const BEGIN_TIME: &str = "BeginTime";
pub const DEPENDENCY: &str = "Dependency";
pub const ARRAY_LIMIT: &str = "JobArrayTaskLimit";
pub const RESOURCES: &str = "Resources";
/// The state of a job that is being stopped.
pub const STOPPING: &str = "COMPLETING";

/// What Slurm would show for a job in this phase.
pub fn status(phase: Phase, reason: Option<&str>, restarts: Option<u32>) -> Status {
    let state = match phase {
        Phase::Pending | Phase::Held => "PENDING",
        Phase::Active | Phase::Suspended => "RUNNING",
        Phase::Ended(End::Exited(0)) => "COMPLETED",
        Phase::Ended(End::Cancelled) => "CANCELLED",
        Phase::Ended(End::TimedOut) => "TIMEOUT",
        Phase::Ended(End::NodeFailure) => "NODE_FAIL",
        Phase::Ended(End::NeverStarted) => "BOOT_FAIL",
        Phase::Ended(_) => "FAILED",
    };
    Status { phase, state: state.into(), reason: reason.map(Into::into), restarts }
}

/// The start of a reason, in lower case and with only its letters, and what it means.
const MEANINGS: &[(&str, &str)] = &[
    ("resources", "waiting for CPUs, memory or GPUs to come free"),
    ("priority", "jobs of higher priority are ahead of it"),
    ("dependencyneversatisfied", "a job that it needs can no longer succeed"),
    ("dependency", "waiting for another job to end"),
    ("begintime", "its start time has not come; `begin` sets one, and so does a requeue"),
    ("jobhelduser", "held by its owner; `sendoff release` lets it start"),
    ("jobheldadmin", "held by an administrator, who must release it"),
    ("jobholdmaxrequeue", "held after too many requeues; `sendoff release` lets it start"),
    ("jobrequeuedinheldstate", "requeued with a hold; `sendoff release` lets it start"),
    ("launchfailed", "held because a node failed to start it; `sendoff release` tries again"),
    ("prolog", "a node's prolog is being run, or has failed"),
    ("reservationdeleted", "its reservation is gone; give it another with `sendoff update`"),
    ("reservation", "waiting for its reservation"),
    ("licenses", "waiting for a licence"),
    ("jobarraytasklimit", "as many of its items as allowed are running"),
    ("reqnodenotavail", "a node that it needs is down, drained or reserved"),
    ("nodesrequiredforjobare", "the nodes that it needs are down, drained or kept for other jobs"),
    ("nodedown", "a node that it needs is down"),
    ("partitiondown", "its partition is down"),
    ("partitioninactive", "its partition starts no jobs"),
    (
        "partitiontimelimit",
        "it asks for more time than its partition allows; lower that with `sendoff update`",
    ),
    ("partitionnodelimit", "its partition does not allow that number of nodes"),
    ("partitionconfig", "it asks for more than its partition allows"),
    ("badconstraints", "no node has the features that it asks for"),
    ("invalidaccount", "its account is not valid"),
    ("accountnotallowed", "its partition does not take its account"),
    ("invalidqos", "its quality of service is not valid"),
    ("qosnotallowed", "its partition does not take its quality of service"),
    ("qos", "a limit of its quality of service is in the way"),
    ("assoc", "a limit of its user or account is in the way"),
    ("max", "a limit of the site is in the way"),
    ("cleaning", "its last attempt is being cleaned up"),
];

/// The reasons that last until the job or the site is changed, in the same form.
const LASTING: &str = "partitionconfig partitiontimelimit partitionnodelimit partitiondown partitioninactive \
    badconstraints accountnotallowed invalidqos qosnotallowed dependencyneversatisfied";

fn letters(reason: &str) -> String {
    reason.to_lowercase().chars().filter(char::is_ascii_alphabetic).collect()
}

/// Whether a job that waits for this reason will not start, however idle the cluster becomes.
pub fn is_lasting(reason: &str) -> bool {
    let letters = letters(reason);
    let is_a_limit_of_one_job =
        letters.contains("max") && (letters.contains("perjob") || letters.contains("pernode"));
    is_a_limit_of_one_job || LASTING.split_whitespace().any(|start| letters.starts_with(start))
}

/// Explains a reason, and keeps Slurm's own word, since that is what a site's help desk knows.
///
/// An unknown reason is passed on as it is, and one that says nothing gives `None`.
pub fn explain_reason(reason: &str) -> Option<String> {
    let letters = letters(reason);
    match MEANINGS.iter().find(|(start, _)| letters.starts_with(start)) {
        Some((_, meaning)) => Some(format!("{meaning} ({reason})")),
        None => (!["", "none"].contains(&letters.as_str())).then(|| reason.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_some_reasons_last() {
        let lasting = ["PartitionConfig", "QOSMaxWallDurationPerJobLimit", "AssocMaxCpuPerNode"];
        let passing = ["Resources", "QOSMaxJobsPerUserLimit", "Dependency", "None"];
        assert_eq!((lasting.map(is_lasting), passing.map(is_lasting)), ([true; 3], [false; 4]));
    }

    #[test]
    fn a_reason_is_put_in_words_or_passed_on() {
        for (reason, start) in [
            ("ReqNodeNotAvail, UnavailableNodes:n[1-2]", "a node that it needs is down, drained"),
            ("QOSMaxJobsPerUserLimit", "a limit of its quality"),
            ("launch failed requeued held", "held because a node failed"),
            ("NeverSeenBefore", "NeverSeenBefore"),
        ] {
            let words = explain_reason(reason).unwrap();
            assert!(words.starts_with(start) && words.contains(reason), "{words}");
        }
        assert_eq!(explain_reason("None"), None);
    }

    #[test]
    fn no_meaning_hides_a_later_one() {
        for (at, (later, _)) in MEANINGS.iter().enumerate() {
            assert!(!MEANINGS[..at].iter().any(|(start, _)| later.starts_with(start)), "{later}");
        }
    }
}
