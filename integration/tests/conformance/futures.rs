//! Awaiting jobs under two runtimes, and the progress bar.

use std::{
    fs::File,
    io::{BufRead, BufReader},
};

use anyhow::{Result, ensure};
use futures_lite::{StreamExt, future};
use sendoff::{Executor, Failure, Options, State, task};
use sendoff_integration::{Bed, many::*, on_every_back_end};

on_every_back_end!(tokio_awaits_jobs_and_streams, another_executor_awaits_jobs_and_streams);

async fn awaits(executor: Executor, gate: std::path::PathBuf) -> Result<()> {
    let gated = executor.submit(task!(|_| {
        await_notes("gate", 1);
        Ok(1)
    }))?;
    let task = task!(|_, n: usize| {
        ensure!(n != 7, "seven");
        Ok(n * 2)
    });
    let array = executor.with(Options::new().workers(1)).map(0..50, task)?;
    assert!(future::poll_once((&gated).into_future()).await.is_none());

    // On one thread, the gate opens only if awaiting the job blocks nothing.
    let (one, mut items) = future::zip(gated.into_future(), async {
        let items: Vec<_> = array.stream().map(|(at, result)| (at, result.ok())).collect().await;
        note(gate, "");
        items
    })
    .await;
    items.sort();
    assert_eq!(one?, 1);
    assert_eq!(items, (0..50).map(|n| (n, (n != 7).then_some(n * 2))).collect::<Vec<_>>());
    assert!(matches!(failure_of(array.get(7).unwrap().await), Failure::Task { .. }));
    Ok(())
}

fn tokio_awaits_jobs_and_streams(bed: &Bed) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    // Spawning shows that the futures are `Send`.
    runtime.block_on(runtime.spawn(awaits(Executor::clone(bed), bed.path("gate"))))?
}

fn another_executor_awaits_jobs_and_streams(bed: &Bed) -> Result<()> {
    future::block_on(awaits(Executor::clone(bed), bed.path("gate")))
}

#[test]
fn the_progress_bar_counts_items_on_a_terminal() -> Result<()> {
    let bed = Bed::new("local");
    let array =
        bed.with(Options::new().workers(1)).map_commands([["true"], ["false"], ["true"]])?;
    let executor = other_process(&bed).with(Options::new().env("TERM", "xterm"));
    let shown = executor.submit(task!([id = array.id()], |_| {
        let terminal = nix::pty::openpty(None, None)?;
        nix::unistd::dup2_stderr(&terminal.slave)?;
        let state = Executor::local("logs")?.attach_array::<()>(id)?.wait_with_progress()?;
        eprintln!("the end");
        let (mut screen, mut drawn) = (BufReader::new(File::from(terminal.master)), String::new());
        while !drawn.contains("the end") {
            screen.read_line(&mut drawn)?;
        }
        Ok((state, drawn))
    }))?;
    let (state, drawn) = shown.result()?;
    assert_eq!(state, State::Failed);
    assert!(drawn.contains("3/3 0 running, 1 failed"), "{drawn:?}");
    Ok(())
}
