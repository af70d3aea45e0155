//! Telling the variables of a surrounding Slurm job from those of its user.

pub const JOB_ID_VARIABLES: [&str; 2] = ["SLURM_JOB_ID", "SLURM_JOBID"];
/// The start of the names that sendoff's scripts set.
pub const OWN_VARIABLES: &str = "SENDOFF_SLURM_";

const OF_A_JOB: &[&str] = &["SLURM_", "SLURMD_", "SRUN_", "SBATCH_MEM_BIND", "SBATCH_CPU_BIND"];
/// With `SLURM_` before them, these are what a user or a site sets, and a job does not.
const OF_A_USER: &str =
    "ACCOUNT CLUSTERS CONF CONF_SERVER DIR HOME JWT MPI_TYPE ROOT SACK_SOCKET TIME_FORMAT";

pub fn is_set_by_job(name: &str) -> bool {
    OF_A_JOB.iter().any(|start| name.starts_with(start))
        && !OF_A_USER.split(' ').any(|own| name.strip_prefix("SLURM_") == Some(own))
}
