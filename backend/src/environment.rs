//! Which variables reach a job: none of a job that submitted it, and all that its options set.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::{qsub, slurm};

const FLUX_JOB: &[&str] =
    &["FLUX_JOB_", "FLUX_TASK_", "FLUX_PMI_", "FLUX_KVS_NAMESPACE", "FLUX_TERMINUS_"];
const SENDOFF_JOB: &[&str] =
    &["SENDOFF_FLUX_", "SENDOFF_QSUB_", "SENDOFF_LOCAL_", slurm::OWN_VARIABLES];
/// What a scheduler sets for the node and the devices that it gave.
const PLACEMENT: &[&str] = &[
    "CUDA_VISIBLE_DEVICES",
    "ENVIRONMENT",
    "GPU_DEVICE_ORDINAL",
    "HOSTNAME",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
];

pub type Variables = Vec<(OsString, OsString)>;

/// The variables in a job's environment file, where each is `NAME=VALUE` and a zero byte.
pub fn parse_variables(bytes: &[u8]) -> Variables {
    let split = |entry: &[u8]| {
        let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
        Some((OsStr::from_bytes(name).to_owned(), OsStr::from_bytes(&value[1..]).to_owned()))
    };
    bytes.split(|byte| *byte == 0).filter_map(split).collect()
}

/// `env` without what a surrounding job put there.
pub fn without_parent_job(env: impl IntoIterator<Item = (OsString, OsString)>) -> Variables {
    let mut env: Vec<_> = env.into_iter().collect();
    let get = |wanted: &str| {
        let found = env.iter().find(|(name, value)| name == wanted && !value.is_empty());
        found.map(|(_, value)| value.to_string_lossy().into_owned())
    };
    let slurm = slurm::JOB_ID_VARIABLES.into_iter().find_map(get);
    let (flux, flux_tmp) = (get("FLUX_JOB_ID"), get("FLUX_JOB_TMPDIR"));
    let in_qsub = get("PBS_JOBID").or_else(|| get("SGE_JOB_SPOOL_DIR")).is_some();

    env.retain(|(name, value)| {
        let name = &*name.to_string_lossy();
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        // A job's own temporary folder goes away with it.
        let is_of_the_job = |path: &str| {
            let mut numbers = path.split(|c: char| !c.is_ascii_digit());
            flux_tmp.as_deref() == Some(path)
                || numbers.any(|number| slurm.as_deref() == Some(number))
        };
        let placed = PLACEMENT.contains(&name) || starts(&["PMI_", "PMIX_"]);
        let placed = placed && !name.starts_with("PMIX_MCA_");
        let placed = placed && (name != "ENVIRONMENT" || value == "BATCH");
        !(starts(SENDOFF_JOB)
            || starts(FLUX_JOB)
            || slurm.is_some() && slurm::is_set_by_job(name)
            || in_qsub && qsub::is_set_by_job(name)
            || (slurm.is_some() || flux.is_some() || in_qsub) && placed
            || name == "TMPDIR" && is_of_the_job(&value.to_string_lossy()))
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
