//! What to use instead of the flags of sbatch that sendoff lacks, or takes only with a script.

use clap::error::{ContextKind, ContextValue, ErrorKind};

const INSTEAD: &[(&str, &str)] = &[
    ("--ntasks", "give the ranks as --nodes and --ntasks-per-node"),
    ("--dependency", "use --after or --after-any"),
    ("--wrap", "put the command last, as in -- sh -c 'LINE'"),
    ("--export", "a job has your environment, and --env adds to it"),
    ("--signal", "use --resumable, with --stop-signal and --warning-lead"),
    ("--parsable", "only the id is printed anyway"),
    ("--wait", "use `sendoff run`"),
    ("--requeue", "a job that is preempted is requeued anyway"),
];
const OTHERWISE: &str = "any other option of sbatch goes in as --sbatch NAME=VALUE";

pub fn instead_of(flag: &str) -> Option<&'static str> {
    INSTEAD.iter().find(|(known, _)| *known == flag).map(|(_, tip)| *tip)
}

/// Replaces clap's tip for an unknown flag of `submit` or `run`, which is to run it as the command.
pub fn improve(mut error: clap::Error) -> clap::Error {
    let text = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let (flag, usage) = (text(ContextKind::InvalidArg), text(ContextKind::Usage));
    if error.kind() != ErrorKind::UnknownArgument || !usage.contains("COMMAND") {
        return error;
    }
    let known = instead_of(&flag);
    if known.is_some() {
        error.remove(ContextKind::SuggestedArg);
    }
    let tip = known.unwrap_or(OTHERWISE);
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    error
}
