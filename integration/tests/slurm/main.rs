//! What only a real Slurm can show. Tests in modules named `admin` need the throwaway cluster.

use sendoff_integration::{slurm, until_some};

#[macro_use]
extern crate sendoff_integration;

mod cli;
mod deadlines;
mod doctor;
mod faults;
mod life;
mod lost_launch;
mod maps;
mod outside;
mod pitfalls;
mod pool;
mod preemption;
mod site_limits;
mod submission;
mod submitter_faults;

/// A field of squeue's for the job.
fn field<R>(job: &sendoff::Job<R>, name: &str) -> anyhow::Result<String> {
    let (id, format) = (job.scheduler_id()?.unwrap(), format!("{name}:"));
    Ok(slurm(&["squeue", "-h", "-t", "all", "-j", &id, "-O", &format]))
}

/// Waits until Slurm will not run the job again, and returns its last state.
fn await_the_end_in_slurm<R>(job: &sendoff::Job<R>) -> anyhow::Result<String> {
    let ends = ["COMPLETED", "FAILED", "CANCELLED", "PREEMPTED", "TIMEOUT", "OUT_OF_MEMORY"];
    Ok(until_some("Slurm is done with it", || {
        Some(field(job, "State").unwrap()).filter(|state| ends.contains(&state.as_str()))
    }))
}
