//! Every later version must open the folder in `format2/`, which is never made again.

mod common;

use std::{collections::HashMap, fmt, time::Duration};

use anyhow::{Result, ensure};
use common::{fixture, job};
use sendoff::{Array, Executor, Failure, MapTask, Options, State, task};
use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Diverged(u32);

impl fmt::Display for Diverged {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "it diverged at step {}", self.0)
    }
}

impl std::error::Error for Diverged {}

fn array(folder: &Executor, name: &str) -> Result<Array<u32>> {
    Ok(folder.attach_array(folder.find(name)?.id())?)
}

fn results(array: &Array<u32>) -> Vec<Option<u32>> {
    array.results().map(Result::ok).collect()
}

/// The input 2 fails once, after a save, and 4 gives itself up.
fn fit() -> MapTask<u32, u32> {
    let scales = HashMap::from([("x".to_owned(), 10_u32), ("y".to_owned(), 100)]);
    let task = task!([scales], |ctx, input: u32| {
        ctx.report([("loss", f64::from(input)), ("ratio", f64::NAN)])?;
        if let Some(saved) = ctx.restore::<u32>()? {
            return Ok(saved);
        }
        ctx.save(&(input * scales["y"]))?;
        ensure!(input != 2, "a bug");
        if input == 4 { Err(ctx.prune()) } else { Ok(input * scales["x"]) }
    });
    task.cache("fit")
}

fn score() -> MapTask<u32, u32> {
    task!(|_, fit: u32| Ok(fit + 1)).cache("score")
}

#[test]
fn every_job_is_listed_with_its_state() -> Result<()> {
    let (_dir, folder) = fixture(2);
    let mut listed = Vec::new();
    for handle in folder.jobs() {
        let (handle, info) = handle.and_then(|handle| Ok((handle.clone(), handle.info()?)))?;
        assert_eq!(handle.wait()?, info.state);
        listed.insert(0, format!("{} {}", info.name.unwrap_or_default(), info.state));
    }
    assert_eq!(
        listed.join(", "),
        "first failed, second completed, scores completed, parent completed, child completed, \
         grown completed, typed failed"
    );
    Ok(())
}

#[test]
fn a_cached_map_has_its_reused_resumed_and_pruned_items() -> Result<()> {
    let (_dir, folder) = fixture(2);
    let (first, second) = (array(&folder, "first")?, array(&folder, "second")?);
    assert_eq!(results(&first), [Some(10), None]);
    assert_eq!(results(&second), [None, Some(30), Some(200), Some(10)]);
    assert_eq!(second.get(0).unwrap().state()?, State::Pruned);
    let reused = second.get(3).unwrap();
    assert_eq!(reused.info()?.origin, Some(first.get(0).unwrap().id()));
    let [record] = &reused.metrics()?[..] else { panic!("there should be one record") };
    assert_eq!((record.get("loss"), record.get("ratio").map(f64::is_nan)), (Some(1.0), Some(true)));
    assert_eq!(results(&array(&folder, "scores")?), [None, Some(31), Some(201), Some(11)]);
    Ok(())
}

#[test]
fn todays_build_finds_the_same_items_in_the_caches() -> Result<()> {
    let (_dir, folder) = fixture(2);
    let fits = folder.map(1..=4, fit())?;
    let scores = folder.map_results(&fits, score())?;
    assert_eq!((fits.info()?.reused, scores.info()?.reused), (4, 4));
    assert_eq!(results(&scores), [Some(11), Some(201), Some(31), None]);
    Ok(())
}

#[test]
fn a_child_of_a_restarted_parent_is_stale() -> Result<()> {
    let (_dir, folder) = fixture(2);
    let (parent, child) = (job::<u32>(&folder, "parent")?, job::<u32>(&folder, "child")?);
    assert_eq!((parent.info()?.stale, child.info()?.stale, child.result()?), (false, true, 8));
    Ok(())
}

#[test]
fn a_job_that_was_given_more_time_has_its_history() -> Result<()> {
    let (_dir, folder) = fixture(2);
    let job = job::<()>(&folder, "grown")?;
    job.result()?;
    let reasons: Vec<_> = job.events()?.into_iter().filter_map(|event| event.reason).collect();
    assert!(reasons.iter().any(|reason| reason.contains("tries again with 4s")), "{reasons:?}");
    assert_eq!(job.info()?.attempts, 2);
    Ok(())
}

#[test]
fn an_error_keeps_its_type() -> Result<()> {
    let (_dir, folder) = fixture(2);
    let error = job::<()>(&folder, "typed")?.result().unwrap_err();
    assert!(matches!(error.failure(), Some(Failure::Task { .. })));
    assert_eq!(error.downcast(), Some(Diverged(3)));
    Ok(())
}

#[test]
#[ignore = "makes a folder like the fixture, in SENDOFF_FIXTURE/logs; see docs/format.md"]
fn make() -> Result<()> {
    let (logs, named) = common::new_fixture()?;
    let new = Options::new;

    assert_eq!(named("first", new()).map([1, 2], fit())?.wait()?, State::Failed);
    let second = named("second", new().workers(1)).map([4, 3, 2, 1], fit())?;
    assert_eq!(named("scores", new()).map_results(&second, score())?.wait()?, State::Completed);

    let parent = named("parent", new()).submit(task!(|| Ok(7_u32)))?;
    let child = task!([parent = parent.clone()], |_| Ok(parent.result()? + 1));
    named("child", new()).submit(child)?.result()?;
    parent.restart().and_then(|()| parent.result())?;

    let limits = new().timeout(Duration::from_secs(2)).max_timeout(Duration::from_secs(4));
    let slow = task!(|ctx| {
        common::until("it has more time", || ctx.attempt() > 1);
        Ok(())
    });
    named("grown", limits).submit(slow)?.result()?;

    let typed = task!(|| Err::<(), _>(Diverged(3).into())).fails_with::<Diverged>();
    assert_eq!(named("typed", new()).submit(typed)?.wait()?, State::Failed);
    common::await_quiet(&logs);
    Ok(())
}
