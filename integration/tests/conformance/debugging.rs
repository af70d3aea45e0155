//! Running a job in the foreground.

use std::process::Command;

use anyhow::{Result, ensure};
use sendoff::{Options, State, task};
use sendoff_integration::{
    Bed,
    many::*,
    on_every_back_end,
    probe::{assert_says, refusal},
    story::bash,
    until,
};

on_every_back_end!(an_item_runs_from_its_own_state_and_nothing_of_it_changes);

/// Each file of the jobs with its checksum, but for those that the scheduler or a watcher may still write.
fn contents(bed: &Bed) -> String {
    let list = "find logs/jobs/ -type f ! -path '*/scheduler/*' ! -name '*closed.json*' -exec cksum {} + | sort";
    String::from_utf8(
        Command::new("sh").args(["-c", list]).current_dir(bed.path("")).output().unwrap().stdout,
    )
    .unwrap()
}

fn an_item_runs_from_its_own_state_and_nothing_of_it_changes(bed: &Bed) -> Result<()> {
    let task = || {
        task!(|ctx, n: u32| {
            let (saved, file) = (ctx.restore()?.unwrap_or(0), ctx.dir().join("file"));
            let (before, wrapper) =
                (notes(&file).len(), std::env::var("WRAPPED").unwrap_or_default());
            note("ran", format!("{n} {saved} {before} {} {wrapper}", std::env::var("OWN")?));
            note(file, "");
            ctx.report([("n", n)]).and(ctx.save(&(saved + 10 * n)))?;
            ensure!(saved > 0, "a bug");
            Ok(())
        })
    };
    let executor = bed.with(Options::new().setup("export OWN=own").teardown("echo >>ended"));
    let plain = executor.map([1, 2], task())?;
    let packed = executor.with(Options::new().workers(1)).map([3, 4], task())?;
    let command = executor.command(bash(
        r#"echo "$OWN $WRAPPED $(cat "$SENDOFF_DIR/n")" >>ran; echo 5 >>"$SENDOFF_DIR/n"; exit 3"#,
    ))?;
    assert_eq!([plain.wait()?, packed.wait()?, command.wait()?], [State::Failed; 3]);
    await_notes(bed.path("ended"), 4);
    until("all have left the queue", || bed.garbage(std::time::Duration::ZERO).unwrap().kept == 0);
    let (before, _) = (contents(bed), take_notes(bed.path("ran")));

    let wrapper = ["env", "WRAPPED=yes"];
    for _ in 0..2 {
        assert_eq!(
            [plain.get(1).unwrap().debug(wrapper)?, packed.get(0).unwrap().debug([""; 0])?],
            [0, 0]
        );
        assert_eq!(command.debug(wrapper)?, 3);
        assert_eq!(take_notes(bed.path("ran")), ["2 20 1 own yes", "3 30 1 own ", "own yes 5"]);
    }
    assert_eq!(contents(bed), before);
    Ok(())
}

#[test]
fn a_job_of_several_ranks_is_refused() -> Result<()> {
    let bed = Bed::new("local");
    let job = bed.with(Options::new().tasks_per_node(2).hold(true)).command(["true"])?;
    assert_says(&refusal(job.debug([""; 0])), &["2 ranks"]);
    Ok(())
}
