//! Submitting the same job twice.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use nix::{sys::stat::Mode, unistd::mkfifo};
use sendoff::{Command, ErrorKind, JobId, MapTask, Options, State, task};
use sendoff_integration::{Bed, many::*, on_every_back_end, until_some};

on_every_back_end!(
    a_key_attaches_in_any_state,
    racing_processes_queue_one_job,
    a_submission_cut_short_is_completed,
    a_job_that_never_got_its_key_does_not_run,
);

fn a_key_attaches_in_any_state(bed: &Bed) -> Result<()> {
    let submit = |n: u32| {
        let task = task!([n], |_| {
            note("ran", n);
            Ok(n)
        });
        bed.with(Options::new().hold(true)).submit(task.key("../a key/π"))
    };
    let first = submit(1)?;
    assert_eq!(submit(2)?.id(), first.id());
    first.release()?;
    assert_eq!((first.result()?, submit(3)?.result()?), (1, 1));
    assert_eq!(notes(bed.path("ran")), ["1"]);

    let failed = bed.submit::<()>(task!(|_| bail!("no good")).key("failing"))?;
    assert_eq!(failed.wait()?, State::Failed);
    assert_eq!(bed.submit(task!(|_| Ok(())).key("failing"))?.state()?, State::Failed);
    assert_eq!(bed.command(Command::new("true").key("")).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(bed.jobs().count(), 2);
    Ok(())
}

fn noting() -> MapTask<u32, u32> {
    task!(|_, n: u32| {
        note("ran", n);
        Ok(n)
    })
    .key("the key")
}

fn racing_processes_queue_one_job(bed: &Bed) -> Result<()> {
    let racer = task!([recipe = recipe(bed)], |_, racer: u32| {
        // Inputs are read after the key was found free, so neither can be ahead.
        let inputs = std::iter::once_with(|| {
            note("racing", racer);
            await_notes("racing", 2);
            racer
        });
        Ok(executor_of(&recipe).map(inputs, noting())?.id())
    });
    let ids: Vec<JobId> =
        other_process(bed).map(0..2, racer)?.results().collect::<Result<_, _>>()?;
    assert_eq!(ids[0], ids[1]);
    let item = bed.attach_array::<u32>(ids[0])?.get(0).unwrap();
    let winner = item.result()?;
    assert_eq!(notes(bed.path("ran")), [winner.to_string()]);
    assert_eq!(bed.jobs().count(), 2, "the racers, and one array");
    assert_eq!(fs::read_dir(item.paths()?.scheduler_log.unwrap().parent().unwrap())?.count(), 1);
    Ok(())
}

/// The folder of the job that is being written.
fn unpublished(dir: &Path) -> Option<PathBuf> {
    let mut folders = vec![dir.to_owned()];
    for _ in 0..3 {
        let entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
        folders = entries.map(|entry| entry.path()).collect();
    }
    folders.into_iter().find(|job| !job.join("job.json").exists())
}

/// Kills a submitter between taking the key and calling the scheduler.
fn cut_short(bed: &Bed) -> Result<JobId> {
    let submitter = other_process(bed).submit(task!([recipe = recipe(bed)], |_| {
        let inputs = std::iter::once_with(|| {
            // Opening a pipe blocks, and this file is the first that the submitter then reads.
            let pipe = unpublished(Path::new("logs/jobs")).unwrap().join("receipt.0.json");
            mkfifo(&pipe, Mode::S_IRWXU).unwrap();
            note("pipe", pipe.display());
            1
        });
        Ok(executor_of(&recipe).map(inputs, noting())?.id())
    }))?;
    let id = until_some("the key is taken", || bed.find("the key").ok()).id();
    submitter.cancel()?;
    assert_eq!(submitter.wait()?, State::Cancelled);
    fs::remove_file(bed.path(&notes(bed.path("pipe"))[0]))?;
    Ok(id)
}

fn a_submission_cut_short_is_completed(bed: &Bed) -> Result<()> {
    let id = cut_short(bed)?;
    assert_eq!(bed.map([2], noting())?.id(), id);
    // The handle is gone, so it was the submission that queued it.
    await_notes(bed.path("ran"), 1);
    assert_eq!(bed.attach_array::<u32>(id)?.get(0).unwrap().result()?, 1);
    assert_eq!(notes(bed.path("ran")), ["1"]);
    Ok(())
}

fn a_job_that_never_got_its_key_does_not_run(bed: &Bed) -> Result<()> {
    let orphan = cut_short(bed)?;
    // As if it had died a moment earlier.
    fs::remove_dir_all(bed.folder().join("keys"))?;
    assert_eq!(bed.map([2], noting())?.wait()?, State::Completed);
    assert_eq!(bed.attach_array::<u32>(orphan)?.wait()?, State::Failed);
    assert_eq!(notes(bed.path("ran")), ["2"]);
    Ok(())
}
