//! What a task reports while it runs.

use anyhow::{Result, ensure};
use sendoff::{Job, Options, task};
use sendoff_integration::{
    Bed, many::*, on_every_back_end, probe::assert_says, story::bash, until, until_some,
};

on_every_back_end!(
    records_show_while_it_runs_and_never_twice,
    a_commands_records_never_show_twice,
    a_running_job_shows_what_it_uses,
);

fn column<R>(job: &Job<R>, name: &str) -> Vec<f64> {
    job.metrics().unwrap().iter().filter_map(|record| record.get(name)).collect()
}

fn records_show_while_it_runs_and_never_twice(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |name, executor| {
        let task = task!([name = name.clone()], |ctx, _: u8| {
            for step in ctx.restore()?.unwrap_or(0) + 1..=5 {
                ctx.report([("step", step), ("attempt", ctx.attempt())])?;
                if step == 2 {
                    ctx.save(&step)?;
                }
                if step == 4 && ctx.attempt() == 1 {
                    await_notes(&name, 1);
                    std::process::abort();
                }
            }
            Ok(ctx.report([("loss", f64::NAN)])?)
        });
        let job = executor.with(Options::new().retries(1)).map([0], task)?.get(0).unwrap();
        until("the records show", || column(&job, "step") == [1., 2., 3., 4.]);
        until("the latest shows", || {
            job.info().unwrap().metrics.is_some_and(|it| it.get("step") == Some(4.))
        });
        note(bed.path(&name), "");
        job.result()?;
        assert_eq!(column(&job, "step"), [1., 2., 3., 4., 5.]);
        assert_eq!(column(&job, "attempt"), [1., 1., 2., 2., 2.]);
        let latest = job.info()?.metrics.unwrap();
        assert!(latest.get("loss").is_some_and(f64::is_nan) && latest.get("step") == Some(5.));
        Ok(())
    })
}

fn a_commands_records_never_show_twice(bed: &Bed) -> Result<()> {
    let script = r#"
        [ $SENDOFF_ATTEMPT = 1 ] && steps='1 2 3 4' || steps='3 4 5'
        for step in $steps; do echo "{\"step\": $step, \"attempt\": $SENDOFF_ATTEMPT}" >>"$SENDOFF_METRICS"; done
        [ $SENDOFF_ATTEMPT = 2 ] && echo 'loss: 3' >>"$SENDOFF_METRICS""#;
    in_each_shape(bed, |_, executor| {
        let job = executor
            .with(Options::new().retries(1).resumable(true))
            .map_commands([bash(script)])?
            .get(0)
            .unwrap();
        job.result()?;
        assert_eq!(column(&job, "step"), [1., 2., 3., 4., 5.]);
        assert_eq!(column(&job, "attempt"), [1., 1., 2., 2., 2.]);
        assert_says(&job.info()?.warning.unwrap(), &["SENDOFF_METRICS", "loss: 3"]);
        Ok(())
    })
}

fn a_running_job_shows_what_it_uses(bed: &Bed) -> Result<()> {
    let job = bed.submit(task!(|_| {
        let held = std::hint::black_box(vec![1_u8; 40 << 20]);
        await_notes("gate", 1);
        Ok(held.len())
    }))?;
    let usage = until_some("it is measured", || {
        job.info().unwrap().usage.filter(|it| it.memory >= 40 << 20)
    });
    assert!(usage.memory < 400 << 20 && usage.cpus < 1.5, "{usage:?}");
    note(bed.path("gate"), "");
    job.result()?;
    assert_eq!(job.info()?.usage, None);
    Ok(())
}

#[test]
fn brief_packed_items_keep_their_records_without_a_file_each() -> Result<()> {
    let bed = Bed::new("local");
    let array = bed
        .with(Options::new().workers(1))
        .map(0..500, task!(|ctx, n: u32| Ok(ctx.report([("n", n)])?)))?;
    array.wait()?;
    assert_eq!(column(&array.get(321).unwrap(), "n"), [321.]);
    let mut find = std::process::Command::new("find");
    let files = find.arg(bed.folder()).args(["-name", "metrics.*"]).output()?.stdout;
    // An item that a busy machine has held up gets one.
    assert!(files.split(|byte| *byte == b'\n').count() < 100);
    Ok(())
}

#[test]
fn a_record_of_anything_but_named_numbers_is_refused() -> Result<()> {
    let ctx = sendoff::TestContext::new()?;
    assert_says(&ctx.report(0.5).unwrap_err().to_string(), &["no names"]);
    assert_says(
        &ctx.report([("phase", "warm-up")]).unwrap_err().to_string(),
        &["\"phase\" is not a number"],
    );
    ensure!(ctx.metrics()?.is_empty());
    Ok(())
}
