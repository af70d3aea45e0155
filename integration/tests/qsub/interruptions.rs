//! Preemption, deletion and time limits, as the schedulers bring them about.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::Result;
use sendoff::{Cause, Failure, Job, Options, State, task};
use sendoff_integration::{
    Bed,
    many::{await_notes, note, notes},
    probe::{Probe, failure_of, interruptions},
    setting, until,
};

use crate::say;

on_qsub!(
    a_preempted_task_saves_and_resumes,
    a_task_that_cannot_save_outlasts_a_preemption,
    a_bare_qdel_keeps_a_job_down,
    a_bare_qdel_keeps_an_arrays_items_down,
    ranks_on_two_nodes_save_when_they_are_deleted,
    ranks_on_two_nodes_get_both_again_after_a_requeue,
    an_item_goes_on_past_its_limit_beside_a_held_one,
    a_child_starts_after_a_parent_that_was_deleted_while_it_waited,
    a_cancel_in_a_chain_spares_its_end_and_leaves_nothing on pbs,
    a_task_that_is_deleted_by_a_preemption_goes_on on pbs,
    ranks_that_cannot_save_outlast_a_suspension on gridengine,
    a_rescheduled_job_waits_for_its_last_start on gridengine,
    a_start_that_is_replaced_and_never_warned_saves on gridengine,
    a_node_that_may_not_submit_requeues_and_obeys_qdel on gridengine,
);

/// The node on which `high` preempts `low` has one CPU.
fn take_the_small_node() -> MutexGuard<'static, ()> {
    static NODE: Mutex<()> = Mutex::new(());
    NODE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It keeps the node until the file `preempted` has a line.
fn preempt(bed: &Bed) -> Result<Job<()>> {
    Ok(bed.with(Options::new().partition("high")).submit(task!(|| {
        await_notes("preempted", 1);
        Ok(())
    }))?)
}

fn suspends(bed: &Bed) -> bool {
    bed.name() == "gridengine" || setting("STRICT").is_some()
}

fn qdel<R>(job: &Job<R>) -> Result<()> {
    say(&["qdel", &job.scheduler_id()?.unwrap()]);
    Ok(())
}

/// Without a history, PBS leaves no trace of why a job that waited has gone.
fn deleted_while_waiting() -> State {
    if setting("STRICT").is_some() { State::Failed } else { State::Cancelled }
}

fn resumes_after_a_preemption(bed: &Bed, options: Options) -> Result<()> {
    let (_node, probe) = (take_the_small_node(), Probe::new(bed, "task"));
    let job = bed.with(options.partition("low")).submit(probe.counter())?;
    probe.await_attempt(1);
    let high = preempt(bed)?;
    // PBS suspends without a warning, so the task simply goes on afterwards.
    let is_paused = setting("STRICT").is_some();
    until("it has left the node", || {
        job.state().unwrap() == if is_paused { State::Suspended } else { State::Pending }
    });
    note(bed.path("preempted"), 0);
    high.result()?;
    probe.await_attempt(if is_paused { 1 } else { 2 });
    probe.open();
    assert_eq!(job.result()?.has_resumed(), !is_paused);
    assert_eq!(interruptions(&job), Vec::from_iter((!is_paused).then_some(Cause::Preempted)));
    Ok(())
}

fn a_preempted_task_saves_and_resumes(bed: &Bed) -> Result<()> {
    resumes_after_a_preemption(bed, Options::new())
}

fn a_task_that_is_deleted_by_a_preemption_goes_on(bed: &Bed) -> Result<()> {
    resumes_after_a_preemption(bed, Options::new().qsub_args(["-r", "n"]))
}

fn a_task_that_cannot_save_outlasts_a_preemption(bed: &Bed) -> Result<()> {
    let _node = take_the_small_node();
    let line = "echo >>starts; until [ -e preempted ]; do sleep 0.1 || exit; done | cat";
    let job = bed
        .with(Options::new().partition("low"))
        .command(["bash", "-o", "pipefail", "-c", line])?;
    until("it runs", || bed.path("starts").exists());
    let (high, away) =
        (preempt(bed)?, if suspends(bed) { State::Suspended } else { State::Pending });
    until("it has left the node", || {
        job.state().unwrap() == away && high.state().unwrap() == State::Running
    });
    note(bed.path("preempted"), 0);
    job.result()?;
    assert_eq!(job.info()?.attempts, if suspends(bed) { 1 } else { 2 });
    Ok(())
}

fn a_bare_qdel_keeps_a_job_down(bed: &Bed) -> Result<()> {
    let probe = Probe::new(bed, "task");
    let (job, held) =
        (bed.submit(probe.counter())?, bed.with(Options::new().hold(true)).submit(probe.plain())?);
    probe.await_attempt(1);
    qdel(&job).and(qdel(&held))?;
    assert_eq!((job.wait()?, job.info()?.attempts), (State::Cancelled, 1));
    assert_eq!((held.wait()?, held.info()?.attempts), (deleted_while_waiting(), 0));
    probe.open();
    job.restart()?;
    assert!(job.result()?.has_resumed());
    Ok(())
}

fn a_bare_qdel_keeps_an_arrays_items_down(bed: &Bed) -> Result<()> {
    let saving = task!(|ctx, n: u32| {
        ctx.restore::<u32>()?;
        note("starts", n);
        until("it is stopped", || ctx.interrupted());
        ctx.checkpoint(&n)?;
        Ok(())
    });
    let array = bed.map(0..3, saving)?;
    await_notes(bed.path("starts"), 3);
    let first = array.get(0).unwrap();
    let element = first.scheduler_id()?.unwrap();
    qdel(&first)?;
    assert_eq!(first.wait()?, State::Cancelled);
    let whole =
        if bed.name() == "pbs" { element.replace("[0]", "[]") } else { element.replace(".1", "") };
    say(&["qdel", &whole]);
    assert_eq!(
        (array.wait()?, array.counts()?.cancelled, array.info()?.attempts),
        (State::Cancelled, 3, 3)
    );
    Ok(())
}

/// It runs until it is stopped, and then gives 7 and 8.
fn two_running_ranks(bed: &Bed) -> Result<Job<u32>> {
    let job = bed.with(Options::new().nodes(2)).submit(task!(|ctx| {
        if let Some(saved) = ctx.restore::<u32>()? {
            return Ok(saved);
        }
        note("starts", ctx.rank());
        loop {
            ctx.checkpoint(&(ctx.rank() + 7))?;
            std::thread::sleep(Duration::from_millis(20));
        }
    }))?;
    await_notes(bed.path("starts"), 2);
    Ok(job)
}

fn ranks_on_two_nodes_get_both_again_after_a_requeue(bed: &Bed) -> Result<()> {
    let job = two_running_ranks(bed)?;
    job.requeue()?;
    assert_eq!(job.results()?, [7, 8]);
    assert_eq!((job.info()?.attempts, job.info()?.nodes.len()), (2, 2));
    Ok(())
}

fn ranks_on_two_nodes_save_when_they_are_deleted(bed: &Bed) -> Result<()> {
    let job = two_running_ranks(bed)?;
    qdel(&job)?;
    assert_eq!(job.wait()?, State::Cancelled);
    job.restart()?;
    assert_eq!(job.results()?, [7, 8]);
    Ok(())
}

fn an_item_goes_on_past_its_limit_beside_a_held_one(bed: &Bed) -> Result<()> {
    let limited =
        Options::new().timeout(Duration::from_secs(50)).warning_lead(Duration::from_secs(47));
    // A slow start is warned before its task runs, so the result may come from any later attempt.
    let resumed = task!(|ctx, _n: u32| {
        let saved_in = ctx.restore::<u32>()?;
        if saved_in.is_none() {
            until("the warning comes", || ctx.interrupted());
            ctx.checkpoint(&ctx.attempt())?;
        }
        Ok(saved_in.unwrap_or(0))
    });
    let array = bed.with(limited.max_timeouts(20).hold(true)).map(0..3, resumed)?;
    let [first, second, third] = [0, 1, 2].map(|at| array.get(at).unwrap());
    third.update(Options::new().timeout(Duration::from_secs(49)))?;
    first.release()?;
    assert_eq!((first.result()?, second.state()?, third.state()?), (1, State::Held, State::Held));
    assert_eq!(third.info()?.options, second.info()?.options.timeout(Duration::from_secs(49)));
    array.release()?;
    assert_eq!([second.result()?, third.result()?], [1, 1]);
    Ok(())
}

fn a_child_starts_after_a_parent_that_was_deleted_while_it_waited(bed: &Bed) -> Result<()> {
    let parent = bed.with(Options::new().hold(true)).command(["true"])?;
    let child = bed.with(Options::new().after_any(&parent)).command(["true"])?;
    assert_eq!(child.state()?, State::Pending);
    qdel(&parent)?;
    assert_eq!((parent.wait()?, child.wait()?), (deleted_while_waiting(), State::Completed));
    Ok(())
}

fn a_cancel_in_a_chain_spares_its_end_and_leaves_nothing(bed: &Bed) -> Result<()> {
    let first = bed.with(Options::new().hold(true)).command(["true"])?;
    let second = bed.with(Options::new().after(&first)).command(["true"])?;
    let last = bed.with(Options::new().after_any(&second)).command(["true"])?;
    let id = second.scheduler_id()?.unwrap();
    second.cancel()?;
    assert_eq!((second.wait()?, last.wait()?), (State::Cancelled, State::Completed));
    until("the second has left the queue", || !say(&["qselect"]).lines().any(|it| it == id));
    assert_eq!((first.state()?, second.info()?.attempts), (State::Held, 0));
    Ok(())
}

fn ranks_that_cannot_save_outlast_a_suspension(bed: &Bed) -> Result<()> {
    let job = bed.with(Options::new().nodes(2)).submit(task!(|ctx| {
        note("starts", std::process::id());
        await_notes(format!("gate.{}", ctx.rank()), 1);
        note("ends", 0);
        Ok(ctx.attempt())
    }))?;
    await_notes(bed.path("starts"), 2);
    let id = job.scheduler_id()?.unwrap();
    say(&["qmod", "-sj", &id]);
    let is_stopped = |pid: &String| say(&["ps", "-o", "state=", "-p", pid]) == "T";
    until("a rank is stopped", || notes(bed.path("starts")).iter().any(is_stopped));
    say(&["qmod", "-usj", &id]);
    note(bed.path("gate.1"), 0);
    await_notes(bed.path("ends"), 1);
    note(bed.path("gate.0"), 0);
    assert_eq!(job.results()?, [1, 1]);
    Ok(())
}

/// It runs until it is stopped, and then gives 7.
fn running_on_the_first_node(bed: &Bed) -> Result<Job<u32>> {
    let job = bed.with(Options::new().nodelist("n1")).submit(task!(|ctx| {
        let Some(saved) = ctx.restore::<u32>()? else {
            note("starts", 0);
            until("it is stopped", || ctx.interrupted());
            ctx.checkpoint(&7_u32)?;
            anyhow::bail!("checkpoint did not stop the task")
        };
        Ok(saved)
    }))?;
    await_notes(bed.path("starts"), 1);
    Ok(job)
}

fn a_start_that_is_replaced_and_never_warned_saves(bed: &Bed) -> Result<()> {
    let job = running_on_the_first_node(bed)?;
    let id = job.scheduler_id()?.unwrap();
    // This stands for the next start, since only a race makes Grid Engine forget the warning.
    std::fs::write(job.paths()?.dir.join(format!("scheduler/{id}.start.1")), "")?;
    assert_eq!((job.result()?, interruptions(&job)), (7, vec![Cause::Requeued]));
    assert_ne!(job.scheduler_id()?, Some(id));
    Ok(())
}

fn a_rescheduled_job_waits_for_its_last_start(bed: &Bed) -> Result<()> {
    let job = running_on_the_first_node(bed)?;
    let id = job.scheduler_id()?.unwrap();
    // On another node, the next start comes before this one has been warned, if it ever is.
    say(&["qalter", "-l", "h=n2", &id]);
    say(&["qmod", "-rj", &id]);
    assert_eq!((job.result()?, job.info()?.attempts), (7, 2));
    Ok(())
}

fn a_node_that_may_not_submit_requeues_and_obeys_qdel(bed: &Bed) -> Result<()> {
    let probe = Probe::new(bed, "task");
    let job = bed.with(Options::new().partition("closed")).submit(probe.counter())?;
    probe.await_attempt(1);
    job.requeue()?;
    probe.await_attempt(2);
    qdel(&job)?;
    assert!(matches!(failure_of(&job), Failure::Cancelled | Failure::Lost { .. }));
    assert_eq!(job.info()?.attempts, 2);
    probe.open();
    job.restart()?;
    assert!(job.result()?.has_resumed());
    Ok(())
}
