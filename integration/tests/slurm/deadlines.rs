//! A time limit that Slurm enforces before the supervisor knows of it.

use sendoff::{Cause, Options, task};
use sendoff_integration::{
    Bed,
    probe::{Probe, interruptions},
    slurm, until,
};

on_slurm! {
    fn a_job_whose_limit_is_cut_short_is_rescued() {
        let bed = Bed::new("slurm");
        let probe = Probe::new(&bed, "task");
        let options = Options::new().timeout(std::time::Duration::from_secs(3600)).hold(true);
        let job = bed.with(options).submit(task!([probe = probe.clone()], |ctx| {
            if let Some(saved) = ctx.restore::<u32>()? {
                return Ok(saved);
            }
            // Only Slurm knows of this limit. Having asked, the supervisor does not again until near it.
            let minutes_left = || ctx.time_left().unwrap().as_secs() / 60;
            until("the supervisor has asked about the limit", || minutes_left() <= 30);
            probe.arrive(ctx)?;
            until("it is stopped", || ctx.interrupted());
            anyhow::ensure!(minutes_left() > 20, "the supervisor knew of the shorter limit");
            ctx.checkpoint(&7_u32)?;
            Ok(0)
        }))?;
        let id = format!("JobId={}", job.scheduler_id()?.unwrap());
        slurm(&["scontrol", "update", &id, "TimeLimit=30"]);
        job.release()?;
        probe.await_attempt(1);
        slurm(&["scontrol", "update", &id, "TimeLimit=1"]);
        assert_eq!(job.result()?, 7);
        assert_eq!(interruptions(&job), [Cause::TimeLimit]);
        Ok(())
    }
}
