//! Jobs that run after others, and jobs that submit jobs.

use std::time::Duration;

use anyhow::{Result, ensure};
use sendoff::{ErrorKind, Executor, Failure, JobId, Options, State, task};
use sendoff_integration::{Bed, PATIENCE, many::*, on_every_back_end, until};

on_every_back_end!(
    a_child_reads_its_parents_results,
    a_failed_parent_fails_all_that_need_it,
    a_cancelled_parent_fails_its_child,
    one_failed_parent_is_enough,
    a_wait_for_a_child_enforces_its_ancestors_max_pending,
    a_requeued_parent_keeps_its_child_waiting,
    a_resubmitted_parent_keeps_its_child_waiting,
    a_parent_must_exist,
    a_job_submits_jobs_and_waits_for_them,
);

fn a_child_reads_its_parents_results(bed: &Bed) -> Result<()> {
    let gated = || {
        task!(|_, n: u32| {
            await_notes("gate", 1);
            Ok(n)
        })
    };
    let plain = bed.map([1, 2], gated())?;
    let packed = bed.with(Options::new().workers(2)).map(10..20, gated())?;
    let after = Options::new().after(&plain).after(&packed.get(9).unwrap()).after_any(&packed);
    let child = bed.with(after).submit(task!([parents = [plain.id(), packed.id()]], |_| {
        let mut sum = 0;
        for id in parents {
            let parent = Executor::local("logs")?.attach_array::<u32>(id)?;
            ensure!(parent.state()? == State::Completed, "it started early");
            sum += parent.results().sum::<sendoff::Result<u32>>()?;
        }
        Ok(sum)
    }))?;
    assert_eq!(child.state()?, State::Pending);
    note(bed.path("gate"), "");
    assert_eq!(child.result()?, 148);

    let late = bed.with(Options::new().after(&child)).submit(task!(|_| Ok(1)))?;
    assert_eq!(late.result()?, 1);
    Ok(())
}

fn a_failed_parent_fails_all_that_need_it(bed: &Bed) -> Result<()> {
    let parent = bed.submit(task!(|ctx| {
        await_notes("gate", 1);
        ensure!(ctx.attempt() > 1, "not yet");
        Ok(())
    }))?;
    let after = |id: JobId| bed.with(Options::new().after(id));
    let child = after(parent.id()).command(["touch", "ran"])?;
    let grandchild = after(child.id()).with(Options::new().tasks_per_node(2)).command(["true"])?;
    let packed = after(parent.id()).with(Options::new().workers(2)).map_commands([["true"]; 3])?;
    let cleanup = bed.with(Options::new().after_any(&parent)).command(["true"])?;
    note(bed.path("gate"), "");

    assert!(matches!(failure_of(parent.result()), Failure::Task { .. }));
    let of_parent = Failure::Dependency { parent: parent.id() };
    assert_eq!(failure_of(child.result()), of_parent);
    assert_eq!(failure_of(grandchild.result()), Failure::Dependency { parent: child.id() });
    assert_eq!(packed.results().map(failure_of).collect::<Vec<_>>(), vec![of_parent; 3]);
    cleanup.result()?;
    assert!(!bed.path("ran").exists());

    parent.restart()?;
    child.restart()?;
    child.result()?;
    assert!(bed.path("ran").exists());
    Ok(())
}

fn a_cancelled_parent_fails_its_child(bed: &Bed) -> Result<()> {
    let parent = bed.with(Options::new().hold(true)).command(["true"])?;
    let child = bed.with(Options::new().after(&parent)).command(["true"])?;
    parent.cancel()?;
    assert_eq!(failure_of(child.result()), Failure::Dependency { parent: parent.id() });
    Ok(())
}

fn one_failed_parent_is_enough(bed: &Bed) -> Result<()> {
    let held = bed.with(Options::new().hold(true));
    let (failing, never) = (held.command(["false"])?, held.command(["true"])?);
    let child = bed.with(Options::new().after(&never).after(&failing)).command(["true"])?;
    // The scheduler starts it only once the child has left the queue.
    let cleanup = bed.with(Options::new().after_any(&child)).command(["true"])?;
    failing.release()?;
    assert_eq!(failure_of(child.result()), Failure::Dependency { parent: failing.id() });
    assert_eq!((cleanup.wait()?, never.state()?), (State::Completed, State::Held));
    Ok(())
}

fn a_wait_for_a_child_enforces_its_ancestors_max_pending(bed: &Bed) -> Result<()> {
    // Only ids are kept, since a handle would enforce the limit by itself.
    let submit = |options: Options| bed.with(options).command(["true"]).map(|job| job.id());
    let first = submit(Options::new().hold(true).max_pending(Duration::from_secs(2)))?;
    let second = submit(Options::new().after(first))?;
    let last = bed.with(Options::new().after_any(second)).command(["true"])?;
    assert_eq!(last.wait_timeout(PATIENCE)?, Some(State::Completed));
    let failure = |id| failure_of(bed.attach::<()>(id).unwrap().result());
    assert_eq!(failure(first), Failure::PendingTooLong);
    assert_eq!(failure(second), Failure::Dependency { parent: first });
    Ok(())
}

fn a_requeued_parent_keeps_its_child_waiting(bed: &Bed) -> Result<()> {
    // Flux and PBS have no requeue, so there every attempt is a new job.
    assert_eq!(parent_starts_twice(bed, Options::new())?, ["flux", "pbs"].contains(&bed.name()));
    Ok(())
}

fn a_resubmitted_parent_keeps_its_child_waiting(bed: &Bed) -> Result<()> {
    assert!(parent_starts_twice(bed, Options::new().sbatch("no-requeue", ""))?);
    Ok(())
}

/// Runs a pipeline that no process watches, and says whether the parent's scheduler id changed.
fn parent_starts_twice(bed: &Bed, options: Options) -> Result<bool> {
    let submitter = other_process(bed).submit(task!([recipe = recipe(bed), options], |_| {
        let executor = executor_of(&recipe);
        let parent = executor.with(options).submit(task!(|ctx| {
            await_notes("gate", 1);
            if ctx.attempt() == 1 {
                return Err(ctx.stop());
            }
            note("started-again", "");
            await_notes("gate", 2);
            note("order", "parent");
            Ok(())
        }))?;
        let child = executor.with(Options::new().after(&parent)).submit(task!(|_| {
            note("order", "child");
            Ok(())
        }))?;
        Ok((parent.id(), parent.scheduler_id()?, child.id(), child.scheduler_id()?))
    }))?;
    let (parent, first_id, child, childs_first_id) = submitter.result()?;
    note(bed.path("gate"), "");
    await_notes(bed.path("started-again"), 1);

    // The scheduler has had its chance to start the child once it has run a younger job.
    bed.command(["true"])?.result()?;
    // These handles last only for one look, so that the pipeline goes on without a watcher.
    let scheduler_id = |id| bed.attach::<()>(id).unwrap().scheduler_id().unwrap();
    if scheduler_id(parent) != first_id {
        until("the child, woken by the end of the first job, is queued again", || {
            assert_eq!(notes(bed.path("order")), [""; 0], "the child came first");
            scheduler_id(child) != childs_first_id
        });
    }
    assert_eq!(bed.attach::<()>(child)?.state()?, State::Pending);
    note(bed.path("gate"), "");
    await_notes(bed.path("order"), 2);
    assert_eq!(notes(bed.path("order")), ["parent", "child"]);

    let (parent, child) = (bed.attach::<()>(parent)?, bed.attach::<()>(child)?);
    child.result()?;
    assert_eq!((parent.info()?.attempts, child.info()?.attempts), (2, 1));
    Ok(parent.scheduler_id()? != first_id)
}

fn a_parent_must_exist(bed: &Bed) -> Result<()> {
    let elsewhere = Executor::inline(bed.path("elsewhere"))?.submit(task!(|_| Ok(())))?;
    let refusal = bed.with(Options::new().after(&elsewhere)).command(["true"]).unwrap_err();
    assert_eq!((refusal.kind(), bed.jobs().count()), (ErrorKind::NotFound, 0));
    Ok(())
}

fn a_job_submits_jobs_and_waits_for_them(bed: &Bed) -> Result<()> {
    // With one CPU, a local job must lend its own to those that it waits for.
    let one_cpu = Options::new().env("SENDOFF_LOCAL_CPUS", "1");
    let (back_end, options) = recipe(bed);
    let task = task!([recipe = (back_end, options.merge(one_cpu.clone()))], |_, n: u32| {
        let inner =
            executor_of(&recipe).map(0..2, task!([n], |ctx, m: u32| Ok((n + m, ctx.job_id()))))?;
        let (sum, id) = inner.get(1).unwrap().result()?;
        ensure!(id == inner.get(1).unwrap().id() && inner.wait()? == State::Completed);
        Ok(sum)
    });
    assert_eq!(bed.with(one_cpu).map([10], task)?.get(0).unwrap().result()?, 11);
    Ok(())
}
