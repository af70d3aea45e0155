//! The environment variables that a job gives its commands.

pub const JOB_ID: &str = "SENDOFF_JOB_ID";
pub const INDEX: &str = "SENDOFF_INDEX";
pub const ATTEMPT: &str = "SENDOFF_ATTEMPT";
pub const DIR: &str = "SENDOFF_DIR";
pub const RESULT: &str = "SENDOFF_RESULT";
pub const PROGRESS: &str = "SENDOFF_PROGRESS";
pub const METRICS: &str = "SENDOFF_METRICS";
/// In a map over results, the file that holds the parent's result, and the parent's own folder.
pub const INPUT: &str = "SENDOFF_INPUT";
pub const INPUT_DIR: &str = "SENDOFF_INPUT_DIR";
pub const SNAPSHOT: &str = "SENDOFF_SNAPSHOT";
pub const RANK: &str = "SENDOFF_RANK";
pub const WORLD_SIZE: &str = "SENDOFF_WORLD_SIZE";
pub const COMPONENT: &str = "SENDOFF_COMPONENT";
pub const SLOT: &str = "SENDOFF_SLOT";
pub const CPUS: &str = "SENDOFF_CPUS";
/// The `NAME=VALUE` of each count of threads that sendoff has set, with spaces between.
pub const THREADS: &str = "SENDOFF_THREADS";
/// The user's own `BASH_ENV`, where a command has sendoff's.
pub const BASH_ENV: &str = "SENDOFF_BASH_ENV";
/// The folder at the start of a shielded script's `PATH`, which holds its stand-in for srun.
pub const SHIMS: &str = "SENDOFF_SHIMS";
/// For a prolog, the file that takes the variables it hands on.
pub const ENV: &str = "SENDOFF_ENV";
/// For an epilog, how the task ended.
pub const ENDING: &str = "SENDOFF_ENDING";
/// For a Python function: the job's own copy of the command, and its rank as JSON.
pub const PYTHON_COMMAND: &str = "SENDOFF_PYTHON_COMMAND";
pub const PYTHON_RANK: &str = "SENDOFF_PYTHON_RANK";

/// What torch.distributed reads.
pub const TORCH: [&str; 7] = [
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
];

/// Whether a job that is submitted from another must not inherit the variable.
pub fn is_set_by_jobs(name: &str) -> bool {
    let own =
        [JOB_ID, INDEX, ATTEMPT, DIR, RESULT, PROGRESS, RANK, WORLD_SIZE, COMPONENT, ENV, ENDING];
    own.contains(&name)
        || [SLOT, CPUS, THREADS, SHIMS, METRICS, INPUT, INPUT_DIR].contains(&name)
        || TORCH.contains(&name)
        || name.starts_with("SLURM_ARRAY_")
}

/// Whether this process has the variable from a surrounding job's defaults, and not from its user.
pub fn is_default(name: &str) -> bool {
    let (Ok(value), Ok(defaults)) = (std::env::var(name), std::env::var(THREADS)) else {
        return false;
    };
    defaults.split(' ').any(|entry| entry.split_once('=') == Some((name, &value)))
}
