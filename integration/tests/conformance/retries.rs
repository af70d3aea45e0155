//! Limits on failing and on waiting.

use std::time::Duration;

use anyhow::{Result, ensure};
use sendoff::{Failure, Options, State, task};
use sendoff_integration::{Bed, many::*, on_every_back_end, until};

on_every_back_end!(
    each_item_has_its_own_retries,
    a_job_that_waits_too_long_is_cancelled,
    max_pending_spares_a_job_that_has_started,
);

fn each_item_has_its_own_retries(bed: &Bed) -> Result<()> {
    let submit = |options: Options| {
        let task = task!(|ctx, failures: u32| {
            ensure!(ctx.attempt() > failures, "attempt {}", ctx.attempt());
            Ok(ctx.attempt())
        });
        bed.with(options.retries(1)).map(0..3, task)
    };
    for array in [submit(Options::new())?, submit(Options::new().workers(1))?] {
        let item = |index| array.get(index).unwrap();
        assert_eq!((item(0).result()?, item(1).result()?), (1, 2));
        assert_eq!(failure_of(item(2).result()), Failure::Task { chain: vec!["attempt 2".into()] });
        assert_eq!(item(2).info()?.attempts, 2);
    }
    Ok(())
}

fn a_job_that_waits_too_long_is_cancelled(bed: &Bed) -> Result<()> {
    let late = bed.with(Options::new().begin("now+1hour").max_pending(Duration::from_secs(1)));
    let job = late.command(["true"])?;
    let packed = late.with(Options::new().workers(2)).map_commands([["true"]; 3])?;
    // The scheduler starts it only once the job has left the queue.
    let next = bed.with(Options::new().after_any(&job)).command(["true"])?;
    assert_eq!(failure_of(job.result()), Failure::PendingTooLong);
    assert_eq!(
        packed.results().map(failure_of).collect::<Vec<_>>(),
        vec![Failure::PendingTooLong; 3]
    );
    assert_eq!((job.state()?, next.wait()?), (State::Failed, State::Completed));
    Ok(())
}

fn max_pending_spares_a_job_that_has_started(bed: &Bed) -> Result<()> {
    let task = task!(|ctx| {
        note("started", "");
        await_notes("gate", 1);
        Ok(ctx.attempt())
    });
    // With no handle, nothing enforces the limit while a busy machine starts the job.
    let id = bed.with(Options::new().max_pending(Duration::from_secs(2))).submit(task)?.id();
    await_notes(bed.path("started"), 1);
    let job = bed.attach::<u32>(id)?;
    job.requeue_held()?;
    until("it is held", || job.state().unwrap() == State::Held);
    // This one has waited for less time, so its end shows that the limit has been enforced since.
    let impatient = Options::new().max_pending(Duration::from_secs(2)).hold(true);
    let never_started = bed.with(impatient).command(["true"])?;
    until("a job that never started has waited too long", || {
        assert_eq!(job.wait_timeout(Duration::from_millis(100)).unwrap(), None);
        never_started.state().unwrap().is_finished()
    });
    assert_eq!(failure_of(never_started.result()), Failure::PendingTooLong);
    assert_eq!(job.state()?, State::Held);
    note(bed.path("gate"), "");
    job.release()?;
    assert_eq!(job.result()?, 2);
    Ok(())
}
