//! Slurm's own commands, used on a job behind sendoff's back.

use sendoff::{Cause, Failure, Options, State};
use sendoff_integration::{
    Bed,
    probe::{Probe, echo, failure_of, interruptions},
    slurm, until,
};

use crate::{await_the_end_in_slurm, field};

on_slurm! {
    fn a_bare_scancel_stays_cancelled() {
        let bed = Bed::new("slurm");
        let probes = ["counter", "plain", "stepless"].map(|name| Probe::new(&bed, name));
        let counter = bed.submit(probes[0].counter())?;
        let plain = bed.submit(probes[1].plain())?;
        let stepless = bed.with(Options::new().no_srun(true)).submit(probes[2].counter())?;
        let waiting = bed.with(Options::new().hold(true)).submit(echo(1))?;
        probes.iter().for_each(|probe| probe.await_attempt(1));
        for id in [counter.id(), plain.id(), stepless.id(), waiting.id()] {
            let job = bed.attach::<()>(id)?;
            slurm(&["scancel", &job.scheduler_id()?.unwrap()]);
            assert_eq!(failure_of(&job), Failure::Cancelled);
            assert_eq!(await_the_end_in_slurm(&job)?, "CANCELLED");
            assert_eq!(field(&job, "RestartCnt")?, "0");
        }
        probes[0].open();
        counter.restart()?;
        assert!(counter.result()?.has_resumed());
        Ok(())
    }

    fn a_bare_requeue_resumes() {
        let bed = Bed::new("slurm");
        let probe = Probe::new(&bed, "task");
        let job = bed.submit(probe.counter())?;
        probe.await_attempt(1);
        slurm(&["scontrol", "requeue", &job.scheduler_id()?.unwrap()]);
        probe.await_attempt(2);
        probe.open();
        assert!(job.result()?.has_resumed());
        assert_eq!(interruptions(&job), [Cause::Requeued]);
        assert_eq!(field(&job, "RestartCnt")?, "1");
        Ok(())
    }

    fn a_requeue_after_the_end_runs_nothing() {
        let bed = Bed::new("slurm");
        let probe = Probe::new(&bed, "task");
        let (completed, cancelled) = (bed.submit(echo(1))?, bed.submit(probe.plain())?);
        probe.await_attempt(1);
        cancelled.cancel()?;
        for job in [&completed, &cancelled] {
            await_the_end_in_slurm(job)?;
            slurm(&["scontrol", "requeue", &job.scheduler_id()?.unwrap()]);
        }
        for (job, state) in [(completed, State::Completed), (cancelled, State::Cancelled)] {
            let log = job.paths()?.scheduler_log.unwrap();
            until("it is turned away", || {
                std::fs::read_to_string(&log).unwrap().contains("its task is not run here")
            });
            assert_eq!((job.state()?, job.info()?.attempts), (state, 1));
        }
        Ok(())
    }

    fn slurm_hears_how_the_job_ended() {
        let bed = Bed::new("slurm");
        let (good, bad) = (bed.submit(echo(1))?, bed.command(["sh", "-c", "exit 7"])?);
        assert_eq!(await_the_end_in_slurm(&good)?, "COMPLETED");
        assert_eq!(await_the_end_in_slurm(&bad)?, "FAILED");
        let shown = slurm(&["scontrol", "show", "job", &bad.scheduler_id()?.unwrap()]);
        assert!(shown.contains(" ExitCode=7:0"), "{shown}");
        Ok(())
    }
}
