//! Every later version must open the folder in `format1/`, which is never made again.

mod common;

use std::time::Duration;

use anyhow::{Result, anyhow};
use common::{fixture, job};
use sendoff::{
    Cause, Codec, Command, Executor, Failure, Job, Options, Output, State, Stream, task,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Fit {
    model: String,
    losses: Vec<f64>,
}

fn fit() -> Fit {
    Fit { model: "small".into(), losses: vec![0.5, 0.25] }
}

fn story<R>(job: &Job<R>) -> Result<String> {
    Ok(job.events()?.iter().map(|event| event.event.to_string()).collect::<Vec<_>>().join(" "))
}

#[test]
fn every_job_is_listed_with_its_state() -> Result<()> {
    let (_dir, folder) = fixture(1);
    let mut listed = Vec::new();
    for handle in folder.jobs() {
        let (handle, info) = handle.and_then(|handle| Ok((handle.clone(), handle.info()?)))?;
        assert_eq!((handle.wait()?, handle.events()?[0].time), (info.state, info.submitted));
        listed.insert(0, format!("{} {}", info.name.unwrap_or_default(), info.state));
    }
    assert_eq!(
        listed.join(", "),
        "closure completed, bincode completed, failed failed, cancelled cancelled, resumed completed, \
         command completed, keyed completed, array failed, packed completed, ranks completed"
    );
    Ok(())
}

#[test]
fn a_closure_has_its_result_logs_and_usage() -> Result<()> {
    let (_dir, folder) = fixture(1);
    let job = job::<Fit>(&folder, "closure")?;
    assert_eq!(job.result()?, fit());
    assert_eq!((job.stdout()?, job.stderr()?), ("out\n".into(), "err\n".into()));
    assert_eq!(story(&job)?, "queue start finish");
    let info = job.info()?;
    assert_eq!((info.nodes, info.attempts), (vec!["node1".to_owned()], 1));
    assert_eq!(info.progress.map(|progress| (progress.done, progress.total)), Some((2, 2)));
    assert!(info.peak_memory > Some(0) && info.run_time.is_some() && info.ended > info.started);
    let as_json = folder.attach::<sendoff::Value>(job.id())?.result()?;
    assert_eq!(as_json, json!({"model": "small", "losses": [0.5, 0.25]}));
    Ok(())
}

#[test]
#[cfg(feature = "bincode")]
fn a_result_in_bincode_decodes() -> Result<()> {
    let (_dir, folder) = fixture(1);
    assert_eq!(job::<Fit>(&folder, "bincode")?.result()?, fit());
    Ok(())
}

#[test]
fn failures_keep_their_causes() -> Result<()> {
    let (_dir, folder) = fixture(1);
    let error = job::<()>(&folder, "failed")?.result().unwrap_err();
    assert!(
        matches!(error.failure(), Some(Failure::Task { chain, .. }) if chain == &["outer", "inner"])
    );
    let cancelled = job::<Output>(&folder, "cancelled")?;
    assert_eq!(cancelled.result().unwrap_err().failure(), Some(&Failure::Cancelled));
    assert_eq!(story(&cancelled)?, "queue finish");
    Ok(())
}

#[test]
fn a_requeued_job_has_its_history_and_a_new_one_resumes_from_it() -> Result<()> {
    let (dir, folder) = fixture(1);
    let job = job::<u32>(&folder, "resumed")?;
    assert_eq!(job.result()?, 42);
    assert_eq!(story(&job)?, "queue start checkpoint interrupt finish requeue start finish");
    assert!(job.events()?.iter().any(|event| event.cause == Some(Cause::Requeued)));
    let inline = Executor::inline(folder.folder())?
        .with(Options::new().cwd(dir.path()).resume_from(job.id()));
    let heir = inline.submit(task!(|ctx| {
        Ok((ctx.restore::<u32>()?, std::fs::read_to_string(ctx.dir().join("notes"))?))
    }))?;
    assert_eq!(heir.result()?, (Some(41), "kept".into()));
    Ok(())
}

#[test]
fn a_command_has_its_words_and_its_value() -> Result<()> {
    let (_dir, folder) = fixture(1);
    let job = job::<Output>(&folder, "command")?;
    assert_eq!((job.result()?.value, job.stdout()?), (Some(json!([1, 2])), "hello\n".into()));
    assert_eq!(job.info()?.command.unwrap_or_default()[..2], ["sh", "-c"]);
    Ok(())
}

#[test]
fn a_key_still_names_its_job() -> Result<()> {
    let (_dir, folder) = fixture(1);
    let again = folder.submit(task!(|_| Ok(0)).key("run/7"))?;
    assert_eq!((again.id(), again.result()?), (folder.find("keyed")?.id(), 7));
    Ok(())
}

#[test]
fn an_array_has_its_inputs_results_and_failures() -> Result<()> {
    let (_dir, folder) = fixture(1);
    let array = folder.attach_array::<u32>(folder.find("array")?.id())?;
    assert_eq!(array.inputs().collect::<Result<Vec<_>, _>>()?, [json!(4), json!(0)]);
    assert_eq!(array.results().map(Result::ok).collect::<Vec<_>>(), [Some(3), None]);
    let counts = array.counts()?;
    assert_eq!((counts.completed, counts.failed), (1, 1));
    Ok(())
}

#[test]
fn a_packed_map_has_the_results_and_logs_of_both_its_passes() -> Result<()> {
    let (_dir, folder) = fixture(1);
    let array = folder.attach_array::<u32>(folder.find("packed")?.id())?;
    assert_eq!(array.results().collect::<Result<Vec<_>, _>>()?, [0, 1, 4, 9]);
    let (once, twice) = (array.get(1).unwrap(), array.get(2).unwrap());
    assert_eq!((once.stdout()?, once.info()?.run), ("item 1\n".into(), 1));
    assert_eq!((twice.stdout()?, twice.info()?.run), ("item 2\nitem 2\n".into(), 2));
    Ok(())
}

#[test]
fn each_rank_has_its_result_log_and_checkpoint() -> Result<()> {
    let (dir, folder) = fixture(1);
    let job = job::<u32>(&folder, "ranks")?;
    assert_eq!(job.results()?, [0, 1]);
    assert_eq!(job.read_log(Stream::Stdout, 1, 0)?, b"rank 1\n");
    let heir = folder.with(Options::new().tasks_per_node(2).resume_from(job.id()));
    assert_eq!(heir.submit(task!(|ctx| Ok(ctx.restore()?.unwrap_or(0))))?.results()?, [10, 11]);
    common::await_quiet(dir.path());
    Ok(())
}

#[test]
#[ignore = "makes a folder like the fixture, in SENDOFF_FIXTURE/logs; see docs/format.md"]
fn make() -> Result<()> {
    let (logs, named) = common::new_fixture()?;
    let new = Options::new;

    let closure = || {
        task!([fit = fit()], |ctx| {
            println!("out");
            eprintln!("err");
            ctx.progress(2, 2);
            Ok(fit)
        })
    };
    named("closure", new().timeout(Duration::from_secs(600))).submit(closure())?.result()?;
    named("bincode", new().codec(Codec::Bincode)).submit(closure())?.result()?;
    let failing = task!(|_| Err::<(), _>(anyhow!("inner").context("outer")));
    assert_eq!(named("failed", new()).submit(failing)?.wait()?, State::Failed);
    named("cancelled", new().hold(true)).command(["true"])?.cancel()?;

    let resumed = named("resumed", new()).submit(task!(|ctx| {
        if let Some(saved) = ctx.restore::<u32>()? {
            return Ok(saved + 1);
        }
        std::fs::write(ctx.dir().join("notes"), "kept")?;
        ctx.save(&41)?;
        common::until("it is requeued", || ctx.interrupted());
        Err(ctx.stop())
    }))?;
    common::until("it has saved", || {
        story(&resumed).is_ok_and(|story| story.contains("checkpoint"))
    });
    resumed.requeue().and_then(|()| resumed.result())?;

    let command = Command::from(["sh", "-c", "echo hello; echo '[1, 2]' >\"$SENDOFF_RESULT\""]);
    named("command", new()).command(command)?.result()?;
    named("keyed", new()).submit(task!(|_| Ok(7)).key("run/7"))?.result()?;
    let divide = task!(|_, by: u32| 12_u32.checked_div(by).ok_or(anyhow!("zero")));
    assert_eq!(named("array", new()).map([4, 0], divide)?.wait()?, State::Failed);

    let square = task!(|ctx, item: u32| {
        println!("item {item}");
        if item == 2 && ctx.restore::<()>()?.is_none() {
            ctx.save(&())?;
            anyhow::bail!("not yet");
        }
        Ok(item * item)
    });
    let packed = named("packed", new().workers(1)).map(0..4, square)?;
    assert_eq!(
        (packed.wait()?, packed.restart_failed(new())?, packed.wait()?),
        (State::Failed, 1, State::Completed)
    );

    let rank = task!(|ctx| {
        println!("rank {}", ctx.rank());
        ctx.save(&(10 + ctx.rank()))?;
        Ok(ctx.rank())
    });
    named("ranks", new().tasks_per_node(2)).submit(rank)?.result()?;
    common::await_quiet(&logs);
    Ok(())
}
