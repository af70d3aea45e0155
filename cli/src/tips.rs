//! What to use instead of the flags of sbatch that sendoff lacks.

use clap::error::{ContextKind, ContextValue, ErrorKind};

const INSTEAD: &[(&str, &str)] = &[
    ("-n --ntasks", "give the ranks as --nodes and --ntasks-per-node"),
    ("-o --output -e --error", "the logs are in the job's folder, and `sendoff logs` prints them"),
    ("-d --dependency", "use --after or --after-any"),
    ("--wrap", "put the command last, as in -- sh -c 'LINE'"),
    ("--export", "a job has your environment, and --env adds to it"),
    ("--signal", "use --resumable, with --stop-signal and --warning-lead"),
    ("--requeue", "a job that is preempted is requeued anyway"),
];
const OTHERWISE: &str = "any other option of sbatch goes in as --sbatch NAME=VALUE";

/// Replaces clap's tip for an unknown flag of `submit` or `run`, which is to run it as the command.
pub fn improve(mut error: clap::Error) -> clap::Error {
    let text = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let (flag, usage) = (text(ContextKind::InvalidArg), text(ContextKind::Usage));
    if error.kind() != ErrorKind::UnknownArgument || !usage.contains("<COMMAND>...") {
        return error;
    }
    let known = INSTEAD.iter().find(|(flags, _)| flags.split(' ').any(|known| known == flag));
    if known.is_some() {
        error.remove(ContextKind::SuggestedArg);
    }
    let tip = known.map_or(OTHERWISE, |(_, tip)| tip);
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    error
}
