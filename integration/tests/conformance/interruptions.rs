//! Time limits, cancels and requeues, for a task that can resume and for one that cannot.

use std::{fs, process::Command, time::Duration};

use anyhow::Result;
use nix::fcntl::{Flock, FlockArg};
use sendoff::{Cause, EventKind, Failure, Options, Signal, State, task};
use sendoff_integration::{
    Bed, on_every_back_end,
    probe::{Probe, assert_says, failure_of, interruptions, refusal},
    until,
};

on_every_back_end!(
    near_its_limit_a_task_saves_and_resumes,
    time_limits_requeue_at_most_max_timeouts_times,
    a_task_without_checkpoints_runs_to_its_limit,
    a_cancelled_task_saves_and_restart_resumes,
    a_cancel_kills_the_deepest_process,
    a_cancelled_waiting_job_never_starts,
    a_requeued_task_resumes,
    a_requeued_task_without_checkpoints_starts_over,
    a_refused_requeue_becomes_a_new_submission,
    a_result_is_final_while_the_job_is_being_stopped,
    an_error_after_an_interruption_is_no_outcome,
    a_task_may_stop_unasked,
    a_periodic_save_outlasts_a_crash,
    a_stray_sigterm_loses_nothing,
);

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn near_its_limit_a_task_saves_and_resumes(bed: &Bed) -> Result<()> {
    let options = Options::new().timeout(seconds(50)).warning_lead(seconds(47));
    let job = bed.with(options).submit(task!(|ctx| {
        if let Some(left) = ctx.restore::<Option<Duration>>()? {
            return Ok(left);
        }
        until("the warning comes", || ctx.interrupted());
        ctx.checkpoint(&ctx.time_left())?;
        anyhow::bail!("checkpoint did not stop the task")
    }))?;
    let left = job.result()?.unwrap();
    assert!(!left.is_zero() && left <= seconds(47), "{left:?}");
    assert_eq!(interruptions(&job)[0], Cause::TimeLimit);
    Ok(())
}

fn time_limits_requeue_at_most_max_timeouts_times(bed: &Bed) -> Result<()> {
    let options = Options::new().timeout(seconds(2)).max_timeouts(2).resumable(true);
    let job = bed.with(options).submit(Probe::new(bed, "task").counter())?;
    assert_eq!(failure_of(&job), Failure::TimedOut);
    assert_eq!((job.info()?.attempts, interruptions(&job)), (3, vec![Cause::TimeLimit; 3]));
    Ok(())
}

fn a_task_without_checkpoints_runs_to_its_limit(bed: &Bed) -> Result<()> {
    let job = bed.with(Options::new().timeout(seconds(4))).submit(task!(|ctx| {
        until("it is told to stop", || ctx.interrupted());
        println!("{:?}", ctx.time_left());
        until("it is killed", || false);
        Ok(())
    }))?;
    assert_eq!(failure_of(&job), Failure::TimedOut);
    assert_eq!((job.info()?.attempts, job.stdout()?.trim()), (1, "Some(0ns)"));
    Ok(())
}

fn a_cancelled_task_saves_and_restart_resumes(bed: &Bed) -> Result<()> {
    let probe = Probe::new(bed, "task");
    let job = bed.submit(probe.counter())?;
    probe.await_attempt(1);
    assert_says(&refusal(job.restart()), &["has not ended"]);
    job.cancel()?;
    assert_eq!((job.wait()?, failure_of(&job)), (State::Cancelled, Failure::Cancelled));
    assert!(job.events()?.iter().all(|event| event.event != EventKind::Requeue));

    probe.open();
    job.restart()?;
    assert!(job.result()?.has_resumed());
    assert_eq!((job.info()?.run, job.info()?.attempts), (2, 2));

    job.restart()?;
    assert_eq!(job.result()?.first, 0, "a completed job kept its checkpoint");
    Ok(())
}

fn a_cancel_kills_the_deepest_process(bed: &Bed) -> Result<()> {
    // An orphan in a session of its own. Its lock shows that it lives, on whichever node.
    let orphan = "trap '' TERM; exec 9>lock; flock 9; touch locked; while :; do sleep 1; done";
    fs::write(bed.path("orphan.sh"), orphan)?;
    let job = bed.submit(task!(|_| {
        Command::new("sh").args(["-c", "sh -c 'setsid sh orphan.sh &'"]).status()?;
        until("it is killed", || false);
        Ok(())
    }))?;
    until("the orphan runs", || bed.path("locked").exists());
    job.cancel()?;
    assert_eq!(job.wait()?, State::Cancelled);
    let lock = fs::File::options().write(true).open(bed.path("lock"))?;
    assert!(Flock::lock(lock, FlockArg::LockExclusiveNonblock).is_ok(), "the orphan lives");
    let time_of = |kind| job.events().unwrap().iter().find(|e| e.event == kind).unwrap().time;
    let grace = time_of(EventKind::Finish).duration_since(time_of(EventKind::Interrupt))?;
    assert!(grace >= seconds(1), "its grace period was {grace:?}");
    Ok(())
}

fn a_cancelled_waiting_job_never_starts(bed: &Bed) -> Result<()> {
    let job = bed.with(Options::new().hold(true)).submit(Probe::new(bed, "task").plain())?;
    job.cancel().and(job.cancel())?;
    assert_eq!((job.wait()?, job.info()?.attempts), (State::Cancelled, 0));
    assert_says(&refusal(job.release()), &["has ended"]);
    assert_says(&refusal(job.requeue()), &["has ended"]);
    Ok(())
}

fn a_requeued_task_resumes(bed: &Bed) -> Result<()> {
    let probe = Probe::new(bed, "task");
    let job = bed.submit(probe.counter())?;
    probe.await_attempt(1);
    job.requeue()?;
    probe.await_attempt(2);
    probe.open();
    assert!(job.result()?.has_resumed());
    assert_eq!(interruptions(&job), [Cause::Requeued]);
    Ok(())
}

fn a_requeued_task_without_checkpoints_starts_over(bed: &Bed) -> Result<()> {
    let probe = Probe::new(bed, "task");
    let job = bed.submit(probe.plain())?;
    probe.await_attempt(1);
    job.requeue()?;
    probe.await_attempt(2);
    probe.open();
    assert_eq!((job.result()?, interruptions(&job)), (2, vec![Cause::Requeued]));
    Ok(())
}

fn a_refused_requeue_becomes_a_new_submission(bed: &Bed) -> Result<()> {
    let probe = Probe::new(bed, "task");
    let job = bed.with(Options::new().sbatch("no-requeue", "")).submit(probe.counter())?;
    probe.await_attempt(1);
    let first = job.scheduler_id()?;
    job.signal(Signal::TERM)?;
    probe.await_attempt(2);
    probe.open();
    assert!(job.result()?.has_resumed());
    assert_ne!(job.scheduler_id()?, first);
    Ok(())
}

fn a_result_is_final_while_the_job_is_being_stopped(bed: &Bed) -> Result<()> {
    let probe = Probe::new(bed, "task");
    let job =
        bed.with(Options::new().resumable(true)).submit(task!([probe = probe.clone()], |ctx| {
            probe.arrive(ctx)?;
            until("it is told to stop", || ctx.interrupted());
            Ok(ctx.attempt())
        }))?;
    probe.await_attempt(1);
    job.requeue()?;
    assert_eq!((job.result()?, job.info()?.attempts), (1, 1));

    job.restart()?;
    probe.await_attempt(2);
    job.cancel()?;
    assert_eq!(job.result()?, 2);
    Ok(())
}

fn an_error_after_an_interruption_is_no_outcome(bed: &Bed) -> Result<()> {
    let job = bed.submit(task!(|ctx| {
        if ctx.attempt() == 1 {
            let status =
                Command::new("sh").args(["-c", "touch working; exec sleep 600"]).status()?;
            anyhow::bail!("its subprocess died: {status}");
        }
        Ok(ctx.attempt())
    }))?;
    until("the subprocess runs", || bed.path("working").exists());
    job.requeue()?;
    assert_eq!(job.result()?, 2);
    Ok(())
}

fn a_task_may_stop_unasked(bed: &Bed) -> Result<()> {
    let job = bed.submit(task!(|ctx| match ctx.restore::<u32>()? {
        Some(saved) => Ok((saved, fs::read_to_string(ctx.dir().join("kept"))?)),
        None => {
            fs::write(ctx.dir().join("kept"), "across attempts")?;
            ctx.save(&7)?;
            Err(ctx.stop())
        }
    }))?;
    assert_eq!(job.result()?, (7, "across attempts".into()));
    Ok(())
}

fn a_periodic_save_outlasts_a_crash(bed: &Bed) -> Result<()> {
    let probe = Probe::new(bed, "task");
    let options = Options::new().checkpoint_interval(Duration::from_millis(100));
    let job = bed.with(options).submit(probe.counter())?;
    let has_saved = || job.events().unwrap().iter().any(|e| e.event == EventKind::Checkpoint);
    until("it has saved", has_saved);
    // Grid Engine warns with SIGUSR1, so its jobs ignore that.
    let signal = if bed.name() == "gridengine" { "HUP".parse()? } else { Signal::USR1 };
    job.signal(signal)?;
    assert_eq!(failure_of(&job), Failure::Signal { signal: signal.number() });
    probe.open();
    job.restart()?;
    assert!(job.result()?.has_resumed());
    Ok(())
}

fn a_stray_sigterm_loses_nothing(bed: &Bed) -> Result<()> {
    let probe = Probe::new(bed, "task");
    let job = bed.submit(probe.plain())?;
    probe.await_attempt(1);
    job.signal(Signal::TERM)?;
    until("it has heard", || interruptions(&job) == [Cause::Signal]);
    probe.open();
    assert_eq!(job.result()?, 1);
    Ok(())
}
