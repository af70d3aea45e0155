//! Which variables reach a job: none of a job that submitted it, and all that its options set.

use std::ffi::OsString;

use sendoff_store::{Result, error};

/// What a user or a site sets, and a job does not.
const SLURM_CLIENT: &[&str] = &[
    "SLURM_ACCOUNT",
    "SLURM_CLUSTERS",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_DIR",
    "SLURM_HOME",
    "SLURM_JWT",
    "SLURM_MPI_TYPE",
    "SLURM_ROOT",
    "SLURM_SACK_SOCKET",
    "SLURM_TIME_FORMAT",
];
const SLURM_JOB: &[&str] = &["SLURM_", "SLURMD_", "SRUN_", "SBATCH_MEM_BIND", "SBATCH_CPU_BIND"];
const FLUX_JOB: &[&str] =
    &["FLUX_JOB_", "FLUX_TASK_", "FLUX_PMI_", "FLUX_KVS_NAMESPACE", "FLUX_TERMINUS_"];
const SENDOFF_JOB: &[&str] = &["SENDOFF_FLUX_", "SENDOFF_LOCAL_", "SENDOFF_SLURM_"];
/// What either scheduler sets for the node and the devices that it gave.
const PLACEMENT: &[&str] = &[
    "CUDA_VISIBLE_DEVICES",
    "ENVIRONMENT",
    "GPU_DEVICE_ORDINAL",
    "HOSTNAME",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
];

/// bash starts every job, and gives these values of its own.
const OF_THE_SHELL: &str = "_ BASH BASHOPTS BASHPID BASH_ARGV0 BASH_COMMAND BASH_COMPAT \
    BASH_EXECUTION_STRING BASH_MONOSECONDS BASH_SUBSHELL BASH_VERSINFO BASH_VERSION BASH_XTRACEFD \
    COMP_WORDBREAKS EPOCHREALTIME EPOCHSECONDS HISTCMD IFS LINENO OLDPWD OPTERR OPTIND PIPESTATUS PPID \
    PS1 PS2 PS4 PWD RANDOM SHELLOPTS SHLVL SRANDOM";
/// Slurm drops a variable with a longer name, and says nothing.
const MAX_NAME_BYTES: usize = 255;
/// The kernel's limit on `NAME=VALUE` with its terminator.
const MAX_ENTRY_BYTES: usize = 128 << 10;

/// Refuses an entry of the option `env` that would not reach the job as it is.
pub(crate) fn validate(name: &str, value: &str) -> Result<()> {
    let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && name.starts_with(|first: char| !first.is_ascii_digit())
        && name.len() <= MAX_NAME_BYTES;
    let why = if !is_name {
        format!(
            "sets {name:?}, which is no variable's name; use up to {MAX_NAME_BYTES} letters, digits \
             and _, and no digit first"
        )
    } else if name.starts_with("sendoff_") || OF_THE_SHELL.split(' ').any(|own| own == name) {
        format!("sets {name}, which the job's shell would change; choose another name")
    } else if value.contains('\0') {
        format!("gives {name} a zero byte; remove or encode it")
    } else if name.len() + value.len() + 2 > MAX_ENTRY_BYTES {
        format!("gives {name} 128 KiB or more with its name; pass such data in a file")
    } else {
        return Ok(());
    };
    Err(error::invalid(format!("the option env {why}")))
}

/// `env` without what a surrounding Slurm, Flux or local job put there.
pub fn without_parent_job(
    env: impl IntoIterator<Item = (OsString, OsString)>,
) -> Vec<(OsString, OsString)> {
    let mut env: Vec<_> = env.into_iter().collect();
    let get = |wanted: &str| {
        let found = env.iter().find(|(name, value)| name == wanted && !value.is_empty());
        found.map(|(_, value)| value.to_string_lossy().into_owned())
    };
    let slurm = get("SLURM_JOB_ID").or_else(|| get("SLURM_JOBID"));
    let (flux, flux_tmp) = (get("FLUX_JOB_ID"), get("FLUX_JOB_TMPDIR"));

    env.retain(|(name, value)| {
        let name = &*name.to_string_lossy();
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        // A job's own temporary folder goes away with it.
        let doomed = |path: &str| {
            let mut numbers = path.split(|c: char| !c.is_ascii_digit());
            flux_tmp.as_deref() == Some(path)
                || numbers.any(|number| slurm.as_deref() == Some(number))
        };
        let placed = PLACEMENT.contains(&name) || starts(&["PMI_", "PMIX_"]);
        let placed = placed && !name.starts_with("PMIX_MCA_");
        let placed = placed && (name != "ENVIRONMENT" || value == "BATCH");
        !(starts(SENDOFF_JOB)
            || starts(FLUX_JOB)
            || slurm.is_some() && starts(SLURM_JOB) && !SLURM_CLIENT.contains(&name)
            || (slurm.is_some() || flux.is_some()) && placed
            || name == "TMPDIR" && doomed(&value.to_string_lossy()))
    });
    env
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_job_set_is_dropped() {
        for (kept, dropped) in [
            ("SLURM_HINT=x CUDA_VISIBLE_DEVICES=1 TMPDIR=/t/7", "SENDOFF_LOCAL_ID=1"),
            (
                "SLURM_CONF=/c SBATCH_ACCOUNT=a ENVIRONMENT=prod",
                "SLURM_JOB_ID=7 SLURM_CPU_BIND=x SLURMD_NODENAME=n CUDA_VISIBLE_DEVICES=1 TMPDIR=/t/job.7",
            ),
            ("TMPDIR=/t/77", "SLURM_JOB_ID=7 ENVIRONMENT=BATCH"),
            ("FLUX_URI=u", "FLUX_JOB_ID=f1 FLUX_TASK_RANK=0 PMI_FD=3 FLUX_JOB_TMPDIR=/j TMPDIR=/j"),
        ] {
            let env = |text: &str| -> Vec<(OsString, OsString)> {
                text.split(' ')
                    .filter_map(|pair| pair.split_once('='))
                    .map(|(a, b)| (a.into(), b.into()))
                    .collect()
            };
            assert_eq!(without_parent_job([env(dropped), env(kept)].concat()), env(kept));
        }
    }
}
