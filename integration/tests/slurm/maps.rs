//! Arrays, workers and ranks under preemption, and what waiting costs the controller.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::{
    sys::signal::{Signal, kill},
    unistd::getppid,
};
use sendoff::{Cause, Event, EventKind, Options, State, task};
use sendoff_integration::{Bed, Nodes, many::*, setting, slurm, until};

/// Jobs that each fill one of these nodes, and can be preempted.
fn low_on_any(nodes: &Nodes) -> Options {
    let low = setting("LOW").unwrap();
    let all = slurm(&["sinfo", "-h", "-N", "-p", &low, "-o", "%N"]);
    let others: Vec<&str> =
        all.lines().filter(|node| !nodes.0.iter().any(|own| own == node)).collect();
    let options =
        Options::new().partition(low).cpus(setting("NODE_CPUS").unwrap().parse().unwrap());
    if others.is_empty() { options } else { options.exclude(others.join(",")) }
}

fn causes(events: Vec<Event>, kind: EventKind) -> Vec<Option<Cause>> {
    events.into_iter().filter(|event| event.event == kind).map(|event| event.cause).collect()
}

#[test]
#[ignore = "needs Slurm: run integration/run"]
fn one_element_is_preempted_and_the_other_untouched() -> Result<()> {
    let bed = Bed::new("slurm");
    let nodes = Nodes::take(2);
    let task = task!(|ctx, _: u32| {
        let first: u64 = ctx.restore()?.unwrap_or(0);
        note("started", &ctx.hosts()[0]);
        for step in (first + 1..).take_while(|_| notes("gate").is_empty()) {
            sleep(Duration::from_millis(50));
            ctx.checkpoint(&step)?;
        }
        Ok((ctx.attempt(), first > 0))
    });
    let array = bed.with(low_on_any(&nodes)).map(0..2, task)?;
    await_notes(bed.path("started"), 2);
    let hit = usize::from(array.get(1).unwrap().info()?.nodes == nodes.0[..1]);
    let (preempted, other) = (array.get(hit).unwrap(), array.get(1 - hit).unwrap());

    bed.with(nodes.high()).command(["true"])?.result()?;
    await_notes(bed.path("started"), 3);
    note(bed.path("gate"), "");
    assert_eq!((preempted.result()?, other.result()?), ((2, true), (1, false)));
    assert_eq!(causes(preempted.events()?, EventKind::Requeue), [Some(Cause::Preempted)]);
    assert_eq!(causes(other.events()?, EventKind::Interrupt), []);
    Ok(())
}

#[test]
#[ignore = "needs Slurm: run integration/run"]
fn ranks_on_two_nodes_are_preempted_and_resume_at_the_same_step() -> Result<()> {
    let bed = Bed::new("slurm");
    let nodes = Nodes::take(2);
    let job = bed.with(low_on_any(&nodes).nodes(2).tasks_per_node(2).cpus(1).exclusive(true));
    let job = job.submit(lockstep())?;
    await_notes(bed.path("stepping"), 4);
    assert_eq!(job.info()?.nodes.len(), 2);

    bed.with(nodes.high()).command(["true"])?.result()?;
    assert_resumed_together(&job.results()?, 4);
    assert_eq!(causes(job.events()?, EventKind::Requeue), [Some(Cause::Preempted)]);
    assert_eq!(job.info()?.attempts, 2);
    Ok(())
}

#[test]
#[ignore = "needs Slurm: run integration/run"]
fn a_packed_map_survives_a_preempted_and_a_killed_worker() -> Result<()> {
    let bed = Bed::new("slurm");
    let nodes = Nodes::take(2);
    let task = task!([doomed = nodes.0[1].clone()], |ctx, n: usize| {
        // Each worker stops in the middle of a range, until its fate comes.
        if n >= 1000 && n % 8 == 3 && ctx.restore::<bool>()?.is_none() && notes("stuck").len() < 2 {
            ctx.save(&true)?;
            note("stuck", n);
            loop {
                if ctx.hosts()[0] == doomed && !notes("kill").is_empty() {
                    kill(getppid(), Signal::SIGKILL)?;
                    await_notes("never", 1);
                }
                sleep(Duration::from_millis(50));
                ctx.checkpoint(&true)?;
            }
        }
        note("done", n);
        Ok((n, ctx.attempt()))
    });
    let array = bed.with(low_on_any(&nodes).workers(2)).map(0..2048, task)?;
    await_notes(bed.path("stuck"), 2);
    bed.with(nodes.high()).command(["true"])?.result()?;
    note(bed.path("kill"), "");

    let mut results: Vec<_> =
        array.as_completed().map(|(at, result)| (at, result.unwrap())).collect();
    results.sort();
    let stuck = notes(bed.path("stuck"));
    let expected = (0..2048).map(|n| (n, (n, 1 + u32::from(stuck.contains(&n.to_string())))));
    assert_eq!(results, expected.collect::<Vec<_>>());
    assert_eq!(notes(bed.path("done")).len(), 2048);
    assert_eq!(causes(array.events()?, EventKind::Interrupt), [Some(Cause::Preempted)]);
    Ok(())
}

#[test]
#[ignore = "needs Slurm: run integration/run"]
fn a_parent_that_is_cancelled_with_scancel_fails_its_child() -> Result<()> {
    let bed = Bed::new("slurm");
    let parent = bed.with(Options::new().hold(true)).command(["true"])?;
    let child = bed.with(Options::new().after(&parent)).command(["true"])?;
    slurm(&["scancel", &parent.scheduler_id()?.unwrap()]);
    assert_eq!(failure_of(child.result()), sendoff::Failure::Dependency { parent: parent.id() });
    Ok(())
}

#[test]
#[ignore = "needs Slurm: run integration/run"]
fn many_jobs_cost_no_more_calls_than_one() -> Result<()> {
    let bed = Bed::new("slurm");
    let (spies, path) = (bed.path("spies"), std::env::var("PATH")?);
    fs::create_dir(&spies)?;
    for tool in ["squeue", "sacct", "scontrol", "sinfo"] {
        let script =
            format!("#!/bin/sh\necho {tool} >>\"$CALLS\"\nPATH=$REAL_PATH\nexec {tool} \"$@\"\n");
        fs::write(spies.join(tool), script)?;
        fs::set_permissions(spies.join(tool), fs::Permissions::from_mode(0o755))?;
    }
    let later = bed.with(Options::new().begin("now+1hour"));
    let mut ids = vec![later.map_commands([["true"]; 60])?.id()];
    for _ in 0..10 {
        ids.push(later.command(["true"])?.id());
    }

    let spied = Options::new()
        .env("PATH", format!("{}:{path}", spies.display()))
        .env("REAL_PATH", path)
        .env("CALLS", bed.path("calls").to_string_lossy());
    let waiter =
        other_process(&bed).with(spied).submit(task!([recipe = recipe(&bed), ids], |_| {
            let (began, executor) = (Instant::now(), executor_of(&recipe));
            let attach = |id| executor.attach_array::<()>(id).unwrap();
            let arrays: Vec<_> = ids.iter().map(attach).collect();
            for array in arrays.clone() {
                std::thread::spawn(move || array.wait());
            }
            until("Slurm has been asked three times", || {
                assert!(arrays.iter().all(|array| array.state().unwrap() == State::Pending));
                notes("calls").len() >= 3
            });
            Ok((notes("calls").len() as u64, began.elapsed()))
        }))?;
    // One at once, and then 12 a minute.
    let (calls, took) = waiter.result()?;
    assert!(calls <= 1 + took.as_secs() / 5, "{calls} calls in {took:?}");
    Ok(())
}
