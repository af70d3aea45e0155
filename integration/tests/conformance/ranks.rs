//! Jobs of several processes.

use std::{collections::HashSet, io::Read};

use anyhow::{Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::getppid,
};
use sendoff::{Failure, Options, Stream, task};
use sendoff_integration::{Bed, many::*, on_every_back_end, until};

on_every_back_end!(
    each_rank_has_its_place_log_and_result,
    a_command_gets_the_variables_of_torch,
    ranks_in_lockstep_resume_at_the_same_step,
    a_rank_does_not_save_at_a_step_that_a_finished_one_passed,
    the_first_failure_ends_the_job_and_is_its_cause,
    the_wording_of_an_error_does_not_decide_which_rank_is_blamed,
    a_killed_supervisor_ends_the_job_and_is_its_cause,
    a_result_needs_every_rank_of_one_attempt,
);

fn each_rank_has_its_place_log_and_result(bed: &Bed) -> Result<()> {
    let job = bed.with(Options::new().nodes(2).tasks_per_node(2)).submit(task!(|ctx| {
        println!("rank {}", ctx.rank());
        let place = [ctx.rank(), ctx.world_size(), ctx.node_rank(), ctx.local_rank()];
        Ok((place, ctx.hosts().len(), meet(ctx)?.len()))
    }))?;
    // Local ranks share one node, however many were asked for.
    let (nodes, each) = if bed.name() == "local" { (1, 4) } else { (2, 2) };
    let peers = |rank| if rank == 0 { 3 } else { 1 };
    let expected = (0..4).map(|rank| ([rank, 4, rank / each, rank % each], nodes, peers(rank)));
    assert_eq!(job.results()?, expected.collect::<Vec<_>>());
    assert_eq!((job.result()?.0[0], job.info()?.ranks), (0, 4));
    for rank in 0..4 {
        assert_eq!(job.read_log(Stream::Stdout, rank, 0)?, format!("rank {rank}\n").as_bytes());
    }
    Ok(())
}

fn a_command_gets_the_variables_of_torch(bed: &Bed) -> Result<()> {
    let script = r#"echo "[\"$RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK\",
        \"${MASTER_ADDR:?}:${MASTER_PORT:?}\"]" > "$SENDOFF_RESULT""#;
    let job = bed.with(Options::new().tasks_per_node(2)).command(["sh", "-c", script])?;
    let values = job.results()?.into_iter().map(|output| output.value.unwrap());
    let (places, masters): (Vec<String>, HashSet<String>) =
        values.map(|value| serde_json::from_value::<(String, String)>(value).unwrap()).unzip();
    assert_eq!(places, ["0 2 0 2 0", "1 2 1 2 0"]);
    assert_eq!(masters.len(), 1);
    Ok(())
}

fn ranks_in_lockstep_resume_at_the_same_step(bed: &Bed) -> Result<()> {
    let often = Options::new().checkpoint_interval(std::time::Duration::from_millis(100));
    let job = bed.with(often.tasks_per_node(3)).submit(lockstep())?;
    await_notes(bed.path("stepping"), 3);
    job.requeue()?;
    assert_resumed_together(&job.results()?, 3);
    assert_eq!(job.info()?.attempts, 2);
    Ok(())
}

fn a_rank_does_not_save_at_a_step_that_a_finished_one_passed(bed: &Bed) -> Result<()> {
    let job = bed.with(Options::new().tasks_per_node(2)).submit(task!(|ctx| {
        if let Some(step) = ctx.restore::<u32>()? {
            return Ok(step);
        }
        ctx.save(&1_u32)?;
        if ctx.rank() == 0 {
            let saves = ctx.dir().with_file_name("checkpoints.1");
            until("rank 1 has finished", || {
                saves.join(format!("save.1.{}.1.2", u64::MAX)).exists()
            });
            note("behind", 0);
            until("the ranks have agreed to stop", || saves.join("decision.1.1.json").exists());
        }
        ctx.checkpoint(&2_u32)?;
        if ctx.rank() == 0 { Err(ctx.stop()) } else { Ok(2) }
    }))?;
    await_notes(bed.path("behind"), 1);
    job.requeue()?;
    assert_eq!(job.results()?, [1, 1]);
    Ok(())
}

fn the_first_failure_ends_the_job_and_is_its_cause(bed: &Bed) -> Result<()> {
    let job = bed.with(Options::new().tasks_per_node(3)).submit(task!(|ctx| {
        let mut peers = meet(ctx)?;
        match ctx.rank() {
            // It fails too, as soon as its peer has.
            0 => peers.iter_mut().try_for_each(|peer| peer.read_exact(&mut [0]))?,
            1 => await_notes("never", 1),
            _ => panic!("rank two gives up"),
        }
        Ok(())
    }))?;
    let error = job.result().unwrap_err();
    assert!(error.to_string().contains("in rank 2"), "{error}");
    assert!(
        matches!(error.failure(), Some(Failure::Panic { message, .. }) if message == "rank two gives up")
    );
    assert_eq!(job.read_log(Stream::Stderr, 1, 0)?, b"", "rank 1 was left to wait");
    Ok(())
}

fn the_wording_of_an_error_does_not_decide_which_rank_is_blamed(bed: &Bed) -> Result<()> {
    let job = bed.with(Options::new().tasks_per_node(2)).submit(task!(|ctx| {
        let mut peers = meet(ctx)?;
        ensure!(ctx.rank() == 0, "the geofence is empty");
        let reword = |cause: std::io::Error| std::io::Error::new(cause.kind(), "my peer has left");
        Ok(peers[0].read_exact(&mut [0]).map_err(reword)?)
    }))?;
    let error = job.result().unwrap_err().to_string();
    assert!(error.contains("in rank 1") && error.contains("the geofence is empty"), "{error}");
    Ok(())
}

fn a_killed_supervisor_ends_the_job_and_is_its_cause(bed: &Bed) -> Result<()> {
    let mut jobs = Vec::new();
    for (doomed, peer) in [(1, "fails"), (1, "saves"), (1, "completes"), (0, "fails")] {
        let task = task!([doomed, peer = peer.to_owned()], |ctx| {
            let began = format!("began.{}", ctx.job_id());
            note(&began, ctx.rank());
            await_notes(&began, 2);
            if ctx.rank() == doomed {
                kill(getppid(), Signal::SIGKILL)?;
                await_notes("never", 1);
            }
            if peer != "completes" {
                until("the scheduler stops it", || ctx.interrupted());
                ensure!(peer == "saves", "Broken pipe");
                ctx.checkpoint(&())?;
            }
            Ok(())
        });
        jobs.push((doomed, peer, bed.with(Options::new().tasks_per_node(2)).submit(task)?));
    }
    for (doomed, peer, job) in jobs {
        let failure = job.result().unwrap_err().failure().cloned();
        assert_eq!(failure, Some(Failure::Signal { signal: 9 }), "{doomed} {peer}");
        assert_eq!(job.info()?.attempts, 1, "{doomed} {peer}");
    }
    Ok(())
}

fn a_result_needs_every_rank_of_one_attempt(bed: &Bed) -> Result<()> {
    let job = bed.with(Options::new().tasks_per_node(2).retries(1)).submit(task!(|ctx| {
        note("ran", ctx.rank());
        if ctx.rank() == 1 {
            await_notes("ran", 2);
            ensure!(ctx.attempt() > 1, "not yet");
        }
        Ok(ctx.attempt())
    }))?;
    assert_eq!(job.results()?, [2, 2]);
    Ok(())
}
