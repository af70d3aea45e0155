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
        let options = Options::new().timeout(std::time::Duration::from_secs(3600));
        let job = bed.with(options).submit(task!([probe = probe.clone()], |ctx| {
            if let Some(saved) = ctx.restore::<u32>()? {
                return Ok(saved);
            }
            // By then the supervisor has asked about the limit, and does not again for most of an hour.
            until("a while has passed", || ctx.time_left().unwrap().as_secs() < 3590);
            probe.arrive(ctx)?;
            until("it is stopped", || ctx.interrupted());
            ctx.checkpoint(&7_u32)?;
            Ok(0)
        }))?;
        probe.await_attempt(1);
        slurm(&["scontrol", "update", &format!("JobId={}", job.scheduler_id()?.unwrap()), "TimeLimit=1"]);
        assert_eq!(job.result()?, 7);
        assert_eq!(interruptions(&job), [Cause::TimeLimit]);
        Ok(())
    }
}
