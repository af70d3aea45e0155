//! gc removes what is old and finished, and nothing that another job needs.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, SystemTime},
};

use anyhow::Result;
use sendoff::{ErrorKind, Executor, JobId, Options, State, task};
use sendoff_integration::{Bed, on_every_back_end, until};

const NOW: Duration = Duration::ZERO;
const DAY: Duration = Duration::from_secs(24 * 3600);

on_every_back_end!(keeps_what_live_jobs_need, keeps_a_job_until_its_teardown_has_run);

fn ids(executor: &Executor) -> Vec<JobId> {
    executor.jobs().map(|job| job.unwrap().id()).collect()
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

fn backdate(path: &Path, by: Duration) {
    entries(path).iter().for_each(|child| backdate(child, by));
    File::open(path).unwrap().set_modified(SystemTime::now() - by).unwrap();
}

fn keeps_what_live_jobs_need(bed: &Bed) -> Result<()> {
    let source = bed.submit(task!(|ctx| ctx.save(&7_u8).map_err(Into::into)))?;
    let (strict, loose) = (bed.command(["true"])?, bed.command(["false"])?);
    let packed = bed.with(Options::new().workers(2)).map(0..5, task!(|_, n: u8| Ok(n)))?;
    let array = bed.with_key("spare").map_commands([["true"], ["false"]])?;
    bed.jobs().try_for_each(|job| job?.wait().map(drop))?;
    let needs = Options::new().after(strict.id()).after_any(loose.id()).resume_from(source.id());
    let child = bed.with(needs.hold(true)).submit(task!(|ctx| Ok(ctx.restore::<u8>()?)))?;

    assert_eq!(bed.gc(DAY)?.kept, 6);
    until("both arrays are garbage", || bed.garbage(NOW).unwrap().jobs.len() == 2);
    assert_eq!(ids(bed).len(), 6, "a dry run removed something");
    let garbage = bed.gc(NOW)?;
    assert!(garbage.jobs.contains(&packed.id()) && garbage.jobs.contains(&array.id()));
    assert_eq!((garbage.kept, garbage.keys, garbage.snapshots), (4, vec!["spare".into()], vec![]));
    assert_eq!(array.state().unwrap_err().kind(), ErrorKind::NotFound);

    child.release()?;
    assert_eq!(child.result()?, Some(7));
    assert_ne!(bed.with_key("spare").command(["true"])?.id(), array.id());
    Ok(())
}

fn keeps_a_job_until_its_teardown_has_run(bed: &Bed) -> Result<()> {
    let slow = Options::new().teardown("until [ -e gate ]; do sleep 0.2; done; touch done");
    let job = bed.with(slow).command(["true"])?;
    job.result()?;
    assert_eq!(bed.gc(NOW)?.kept, 1);
    fs::write(bed.path("gate"), "")?;
    until("it is removed", || bed.gc(NOW).unwrap().kept == 0);
    assert!(bed.path("done").exists());
    Ok(())
}

#[test]
fn age_counts_from_the_last_outcome_and_the_snapshot_goes_last() -> Result<()> {
    let bed = Bed::new("local");
    assert_eq!(bed.gc(NOW)?.kept, 0);
    assert!(!bed.folder().exists());
    let (old, restarted) = (bed.command(["true"])?, bed.map_commands([["true"], ["true"]])?);
    old.wait().and(restarted.wait())?;
    until("both have left the queue", || bed.garbage(NOW).unwrap().kept == 0);
    backdate(&bed.folder().join("jobs"), 9 * DAY);
    backdate(&bed.folder().join("bin"), 9 * DAY);
    let item = restarted.get(1).unwrap();
    item.restart().and_then(|()| item.wait())?;

    let garbage = bed.gc(7 * DAY)?;
    assert_eq!((garbage.jobs, garbage.snapshots), (vec![old.id()], vec![]));
    assert!(garbage.bytes > 0);
    until("nothing is left", || {
        bed.gc(NOW).unwrap().kept == 0 && entries(&bed.folder().join("bin")).is_empty()
    });
    assert_eq!(bed.command(["true"])?.wait()?, State::Completed);
    Ok(())
}

#[test]
fn a_job_being_written_stays_and_an_abandoned_one_goes() -> Result<()> {
    let bed = Bed::new("local");
    let (id, dir) = ("0000aa0000".parse()?, bed.folder().join("jobs/0000/aa/0000aa0000"));
    fs::create_dir_all(&dir).and_then(|()| fs::write(dir.join("task"), "half"))?;
    backdate(&dir, 2 * DAY);
    let mut abandoned = Vec::new();
    let inputs = (0..3).inspect(|_| abandoned.extend(bed.gc(NOW).unwrap().abandoned));
    let array = bed.map(inputs, task!(|_, n: u8| Ok(n)))?;
    assert_eq!(array.results().collect::<Result<Vec<_>, _>>()?, [0, 1, 2]);
    assert_eq!(abandoned, [id]);
    assert!(!bed.folder().join("jobs/0000").exists());
    Ok(())
}

#[test]
fn a_parent_removed_during_a_submission_fails_it_whole() -> Result<()> {
    let bed = Bed::new("local");
    let parent = bed.command(["true"])?;
    let collect = |_: &u8| until("the parent is gone", || bed.gc(NOW).unwrap().kept == 0);
    let child = bed.with(Options::new().after(parent.id()));
    let error = child.map((0..1).inspect(collect), task!(|_, n: u8| Ok(n))).unwrap_err();
    assert_eq!((error.kind(), ids(&bed)), (ErrorKind::NotFound, vec![]));
    Ok(())
}

#[test]
fn an_unreadable_job_stays_with_what_it_names() -> Result<()> {
    let bed = Bed::new("local");
    let parent = bed.command(["true"])?;
    let child = bed.with(Options::new().after(parent.id())).command(["true"])?;
    child.result()?;
    let path = child.paths()?.dir.join("job.json");
    fs::write(&path, fs::read_to_string(&path)?.replacen("\"format\": 1", "\"format\": 99", 1))?;
    let garbage = bed.gc(NOW)?;
    assert_eq!((garbage.kept, garbage.bytes), (2, 0));
    Ok(())
}

/// The marks are those of a gc that has looked for users, and is about to remove.
#[test]
fn a_submission_and_a_restart_spare_what_a_running_gc_has_doomed() -> Result<()> {
    let bed = Bed::new("local");
    let parent = bed.command(["true"])?;
    parent.result()?;
    let (marks, snapshot) = (bed.folder().join(".gc/other"), entries(&bed.folder().join("bin")));
    let doom = |jobs: &[JobId]| -> std::io::Result<()> {
        fs::create_dir_all(marks.join(snapshot[0].file_name().unwrap()))?;
        jobs.iter().try_for_each(|id| fs::create_dir(marks.join(id.to_string())))
    };
    doom(&[parent.id()])?;
    let child = bed.with(Options::new().after(parent.id())).command(["true"])?;
    assert!(entries(&marks).is_empty());
    child.result()?;
    doom(&[parent.id(), child.id()])?;
    child.restart()?;
    assert!(entries(&marks).is_empty());
    Ok(())
}

#[test]
fn what_was_accepted_during_collections_runs() -> Result<()> {
    let bed = Bed::new("local");
    let (is_over, held) = (AtomicBool::new(false), bed.with(Options::new().hold(true)));
    let round = |number: u32| -> Result<()> {
        let (key, ran) = (held.with_key("again"), format!("ran.{number}"));
        let job = key.command(["sh", "-c", &format!("echo >> {ran}")])?;
        assert_eq!(key.command(["false"])?.id(), job.id());
        let has_run = |times| fs::read(bed.path(&ran)).is_ok_and(|lines| lines.len() == times);
        job.release()?;
        until("it has run", || {
            has_run(1) && job.state().is_ok_and(State::is_finished) || ids(&bed).is_empty()
        });
        assert!(has_run(1));
        // It may be gone by now, but not once the restart has been accepted.
        std::thread::sleep(Duration::from_millis(10) * number);
        if job.restart_with(Options::new().hold(true)).is_ok() {
            job.release()?;
            until("it has run again", || has_run(2));
        }
        until("it is removed", || bed.find("again").is_err());
        Ok(())
    };
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    bed.gc(NOW).unwrap();
                    std::thread::sleep(Duration::from_millis(20));
                }
            });
        }
        let rounds =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (0..8).try_for_each(round)));
        is_over.store(true, SeqCst);
        rounds.unwrap()
    })
}
