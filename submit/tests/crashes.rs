//! A SIGKILL at every step of writing, of whichever process takes that step: the submitter, the
//! local queue's shepherd, a supervisor or the task.

mod common;

use std::{
    fs,
    io::Write,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use anyhow::{Result, ensure};
use common::{PATIENCE, local};
use sendoff::{Array, Failure, Job, Options, State, task};
use sendoff_store::{Folder, failpoint::KILL_AT};

/// Most of a round is spent waiting.
const ROUNDS_AT_ONCE: usize = 8;
const SAVES: u64 = 2;

/// Has `begin` run in a child once for each step that follows from it, and `check`s what is left.
fn at_every_step<T>(begin: fn(&Path) -> Result<T>, check: impl Fn(&Path) -> Result<()> + Sync) {
    sendoff::init();
    if let Some(dir) = common::as_child() {
        return drop(begin(&dir).unwrap());
    }
    let (test, top) = (common::test_name(), tempfile::tempdir().unwrap());
    fs::create_dir(top.path().join("bin")).unwrap();
    // Says whether there was such a step. Step 0 is none, and writes the snapshot for all rounds.
    let round = |step: u64| {
        let dir = top.path().join(format!("{step}.round"));
        let counter = dir.join("steps");
        fs::create_dir_all(dir.join("logs")).and(fs::write(&counter, "")).unwrap();
        std::os::unix::fs::symlink("../../bin", dir.join("logs/bin")).unwrap();
        let fatal = format!("{step}:{}", counter.display());
        let ended = common::child(&test, &dir).env(KILL_AT, fatal).output().unwrap();
        assert!(ended.status.success() || ended.status.signal() == Some(9), "{ended:?}");
        if let Err(error) = check(&dir) {
            panic!("after a kill at step {step}: {error:#}");
        }
        common::await_quiet(&dir);
        fs::metadata(counter).unwrap().len() >= step
    };
    round(0);
    let (next, kills) = (AtomicU64::new(1), AtomicU64::new(0));
    std::thread::scope(|scope| {
        for _ in 0..ROUNDS_AT_ONCE {
            scope.spawn(|| {
                while round(next.fetch_add(1, SeqCst)) {
                    kills.fetch_add(1, SeqCst);
                }
            });
        }
    });
    assert!(kills.load(SeqCst) > 0, "no step was counted");
    println!("{test}: {kills:?} kills");
}

/// The failures that a kill may end a run with. A task's own says that work was lost.
fn is_from_a_kill(error: &sendoff::Error) -> bool {
    matches!(error.failure(), Some(Failure::Signal { signal: 9 } | Failure::Launch { .. }))
}

/// A submission that was cut short may have left a job beside the one that has the key.
fn all_others_end(dir: &Path) -> Result<()> {
    let mut completed = 0;
    for job in local(dir).jobs() {
        let state = job?.wait_timeout(PATIENCE)?;
        ensure!(state.is_some(), "a job never ends");
        completed += u32::from(state == Some(State::Completed));
    }
    ensure!(completed == 1, "{completed} jobs have run under one key");
    Ok(())
}

/// Gives the step that it resumed from, and its state.
fn saver(dir: &Path, ranks: u32) -> Result<Job<(u64, String)>> {
    let task = task!([dir = dir.to_owned()], |ctx| {
        let (first, mut text): (u64, String) = ctx.restore()?.unwrap_or_default();
        let witness = |attempt, step, rank| dir.join(format!("saved.{attempt}.{step}.{rank}"));
        for attempt in 1..ctx.attempt() {
            let is_lost =
                (0..ctx.world_size()).all(|rank| witness(attempt, first + 1, rank).exists());
            ensure!(!is_lost, "save {} is lost", first + 1);
        }
        for step in first + 1..=SAVES {
            text += &step.to_string();
            ctx.save(&(step, &text))?;
            fs::write(witness(ctx.attempt(), step, ctx.rank()), "")?;
        }
        Ok((first, text))
    });
    Ok(local(dir).with(Options::new().tasks_per_node(ranks)).submit(task.key("key"))?)
}

fn saver_completes(dir: &Path, ranks: u32) -> Result<()> {
    let job = saver(dir, ranks)?;
    ensure!(job.wait_timeout(PATIENCE)?.is_some(), "it never ends");
    if let Err(error) = job.result() {
        ensure!(is_from_a_kill(&error), error);
        job.restart()?;
    }
    let results = job.results()?;
    ensure!(results == vec![(results[0].0, "12".to_owned()); ranks as usize], "{results:?}");
    let is_draft = |path: &&PathBuf| path.to_string_lossy().contains("/.tmp.save");
    ensure!(common::files_in(&job.paths()?.checkpoints).iter().filter(is_draft).count() == 0);
    ensure!(job.events()?.last().map(|event| event.state) == Some(State::Completed));
    all_others_end(dir)
}

#[test]
fn a_job_keeps_its_last_checkpoint_and_completes() {
    at_every_step(|dir| saver(dir, 1), |dir| saver_completes(dir, 1));
}

#[test]
fn ranks_resume_from_the_last_save_that_all_made() {
    at_every_step(|dir| saver(dir, 2), |dir| saver_completes(dir, 2));
}

fn squares(dir: &Path) -> Result<Array<u64>> {
    let task = task!([runs = dir.join("runs")], |_, item: u64| {
        fs::File::options().create(true).append(true).open(&runs)?.write_all(b".")?;
        Ok(item * item)
    });
    Ok(local(dir).with(Options::new().workers(1)).map(2..5, task.key("key"))?)
}

#[test]
fn a_packed_map_runs_at_most_one_item_again() {
    at_every_step(squares, |dir| {
        let array = squares(dir)?;
        ensure!(array.wait_timeout(PATIENCE)?.is_some(), "it never ends");
        for error in array.results().filter_map(Result::err) {
            ensure!(is_from_a_kill(&error), error);
        }
        array.restart_failed(Options::new())?;
        ensure!(array.results().collect::<Result<Vec<_>, _>>()? == [4, 9, 16]);
        ensure!(
            fs::metadata(dir.join("runs"))?.len() <= 4,
            "committed results were computed again"
        );
        all_others_end(dir)
    });
}

#[test]
fn a_snapshot_is_whole_or_absent() {
    fn keep(dir: &Path) -> Result<PathBuf> {
        Ok(Folder::new(dir)?.keep_snapshot("sh", &fs::File::open("/bin/sh")?)?)
    }
    at_every_step(keep, |dir| {
        let whole = fs::read("/bin/sh")?;
        ensure!(fs::read(dir.join("bin/sh")).ok().is_none_or(|kept| kept == whole));
        ensure!(fs::read(keep(dir)?)? == whole);
        Ok(())
    });
}
