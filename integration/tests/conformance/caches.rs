//! Running a driver again computes only what is new or failed.

use std::{
    collections::HashMap,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use anyhow::{Result, ensure};
use sendoff::{Array, Command, JobId, MapTask, Options, State, Value, task};
use sendoff_integration::{
    Bed,
    many::*,
    on_every_back_end,
    probe::{assert_says, refusal},
    until,
};

on_every_back_end!(
    only_new_and_failed_items_run_each_from_its_own_checkpoint,
    an_item_that_is_under_way_is_waited_for,
    racing_drivers_compute_each_item_once,
    gc_keeps_what_is_reused_and_what_it_removes_runs_again,
    a_single_job_and_commands_are_cached,
);

fn all(array: &Array<u32>) -> Result<Vec<u32>> {
    Ok(array.results().collect::<Result<_, _>>()?)
}

/// Notes each input in the file `name`. An input from 100 on waits for a gate.
fn doubling(name: &str) -> MapTask<u32, u32> {
    let task = task!([name = name.to_owned()], |_, n: u32| {
        note(&name, n);
        if n >= 100 {
            await_notes(format!("{name}.gate"), 1);
        }
        Ok(2 * n)
    });
    task.cache("doubling")
}

fn only_new_and_failed_items_run_each_from_its_own_checkpoint(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |name, executor| {
        let buggy = task!([name = name.clone()], |ctx, n: u32| {
            note(&name, n);
            ctx.save(&(10 * n))?;
            ensure!(n % 2 == 1, "a bug");
            Ok(n)
        });
        let first = executor.map(1..=4, buggy.cache("fit"))?;
        assert_eq!(first.wait()?, State::Failed);
        assert_eq!(take_notes(bed.path(&name)), ["1", "2", "3", "4"]);

        let mended = || {
            let task = task!([name = name.clone()], |ctx, n: u32| {
                note(&name, n);
                Ok(ctx.restore()?.unwrap_or(0) + n)
            });
            task.cache("fit")
        };
        let second = executor.map([5, 4, 3, 2, 1, 5], mended())?;
        assert_eq!(all(&second)?, [5, 44, 3, 22, 1, 5]);
        assert_eq!(take_notes(bed.path(&name)), ["2", "4", "5"]);
        let (info, item) = (second.info()?, second.get(2).unwrap().info()?);
        assert_eq!((info.reused, info.counts.unwrap().completed), (3, 6));
        assert_eq!(item.origin, Some(first.get(2).unwrap().id()));

        let third = executor.map(1..=5, mended())?;
        assert_eq!((third.state()?, third.info()?.reused), (State::Completed, 5));
        assert_eq!(all(&third)?, [1, 22, 3, 44, 5]);
        assert!(bed.find("fit")?.info()?.cache.is_some());
        assert_eq!(all(&executor.map([1], mended().cache("fit-v2"))?)?, [1]);
        assert_eq!(take_notes(bed.path(&name)), ["1"]);
        Ok(())
    })
}

fn an_item_that_is_under_way_is_waited_for(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |name, executor| {
        // Only the second handle is kept, so it has to follow the first job's item.
        let first = executor.map([100], doubling(&name))?.id();
        let second = executor.map([1, 100], doubling(&name))?;
        assert_eq!(second.get(0).unwrap().result()?, 2);
        until("the shared item runs", || second.get(1).unwrap().state().unwrap() == State::Running);
        assert_eq!(second.wait_timeout(Duration::ZERO)?, None);
        let sum = bed
            .submit(task!([second = second.clone()], |_| Ok(all(&second)?.iter().sum::<u32>())))?;
        note(bed.path(&format!("{name}.gate")), "");
        assert_eq!((sum.result()?, all(&second)?), (202, vec![2, 200]));
        assert_eq!(all(&bed.attach_array(first)?)?, [200]);
        assert_eq!(take_notes(bed.path(&name)), ["1", "100"]);
        Ok(())
    })
}

fn racing_drivers_compute_each_item_once(bed: &Bed) -> Result<()> {
    let racer = task!([recipe = recipe(bed)], |_, racer: u32| {
        let meeting = std::iter::once_with(|| {
            note("racing", racer);
            await_notes("racing", 3);
            9
        });
        let executor = executor_of(&recipe).with(Options::new().workers(1));
        Ok(executor.map((racer..racer + 4).chain(meeting), doubling("ran"))?.id())
    });
    let ids: Vec<JobId> =
        other_process(bed).map(0..3, racer)?.results().collect::<Result<_, _>>()?;
    for (racer, id) in (0..).zip(ids) {
        assert_eq!(
            all(&bed.attach_array(id)?)?,
            Vec::from_iter((racer..racer + 4).chain([9]).map(|n| 2 * n))
        );
    }
    assert_eq!(take_notes(bed.path("ran")), ["0", "1", "2", "3", "4", "5", "9"]);
    Ok(())
}

fn gc_keeps_what_is_reused_and_what_it_removes_runs_again(bed: &Bed) -> Result<()> {
    let packed = bed.with(Options::new().workers(1));
    packed.map([1, 2], doubling("ran"))?.wait()?;
    let second = packed.with(Options::new().hold(true)).map([1, 2, 3], doubling("ran"))?;
    assert_eq!(bed.gc(Duration::ZERO)?.kept, 2);
    second.release()?;
    assert_eq!(all(&second)?, [2, 4, 6]);
    assert_eq!(take_notes(bed.path("ran")), ["1", "2", "3"]);

    until("both are removed", || bed.gc(Duration::ZERO).unwrap().kept == 0);
    assert_eq!(all(&packed.map([3, 1], doubling("ran"))?)?, [6, 2]);
    assert_eq!(take_notes(bed.path("ran")), ["1", "3"]);
    Ok(())
}

fn a_single_job_and_commands_are_cached(bed: &Bed) -> Result<()> {
    let single = |n: u32| {
        let task = task!([n], |_| {
            note("ran", n);
            Ok(n)
        });
        bed.submit(task.cache("single"))
    };
    let jobs = [single(1)?, single(2)?, single(1)?];
    assert_eq!(jobs.each_ref().map(|job| job.result().unwrap()), [1, 2, 1]);
    assert_eq!(jobs[2].info()?.origin, Some(jobs[0].id()));
    assert_eq!(take_notes(bed.path("ran")), ["1", "2"]);

    let echo = |word| Command::new("sh").args(["-c", "echo $0 | tee -a ran", word]);
    let cached = bed.with_cache("words");
    cached.map_commands(["a", "b"].map(echo))?.wait()?;
    let again = cached.map_commands(["b", "c"].map(echo))?;
    assert_eq!((again.wait()?, &*again.get(0).unwrap().stdout()?), (State::Completed, "b\n"));
    assert_eq!(take_notes(bed.path("ran")), ["a", "b", "c"]);
    Ok(())
}

#[test]
fn equal_values_match_whatever_a_maps_order() -> Result<()> {
    let bed = Bed::new("local");
    for _ in 0..3 {
        let table = || HashMap::<_, _>::from_iter((0..30_u32).map(|n| (n.to_string(), n)));
        let task = task!([shared = table()], |_, own: HashMap<String, u32>| {
            note("ran", "");
            Ok(shared["7"] + own["8"])
        });
        assert_eq!(all(&bed.map([table()], task.cache("tables"))?)?, [15]);
    }
    assert_eq!(notes(bed.path("ran")).len(), 1);
    Ok(())
}

#[test]
fn a_cancelled_item_goes_on_and_a_pruned_one_stays_so() -> Result<()> {
    let bed = Bed::new("local");
    in_each_shape(&bed, |name, executor| {
        let task = || {
            let task = task!([name = name.clone()], |ctx, n: u32| {
                if let Some(saved) = ctx.restore()? {
                    return Ok(saved);
                }
                note(&name, n);
                until("it is stopped", || ctx.interrupted());
                ctx.checkpoint(&(10 * n))?;
                Ok(0)
            });
            task.cache("slow")
        };
        let first = executor.map([1, 2], task())?;
        await_notes(bed.path(&name), 2);
        first.get(0).unwrap().prune()?;
        first.get(1).unwrap().cancel()?;
        let second = executor.map([1, 2], task())?;
        assert_eq!((second.wait()?, second.get(1).unwrap().result()?), (State::Completed, 20));
        assert!(second.get(0).unwrap().result().unwrap_err().is_pruned());
        assert_eq!(notes(bed.path(&name)).len(), 2);
        Ok(())
    })
}

#[test]
fn a_driver_beside_gc_gets_every_result() -> Result<()> {
    let (bed, is_over) = (Bed::new("local"), AtomicBool::new(false));
    let packed = bed.with(Options::new().workers(1));
    std::thread::scope(|scope| {
        let collector = scope.spawn(|| {
            while !is_over.load(SeqCst) {
                bed.gc(Duration::ZERO).unwrap();
            }
        });
        // Its gated item keeps each job from being garbage until its other results have been read.
        let rounds = (100..120).try_for_each(|gated| {
            let _ = std::fs::remove_file(bed.path("ran.gate"));
            let array =
                packed.with(Options::new().slots(2)).map([1, 2, 3, gated], doubling("ran"))?;
            ensure!(array.results().take(3).collect::<Result<Vec<_>, _>>()? == [2, 4, 6]);
            note(bed.path("ran.gate"), "");
            until("it has ended or is gone", || array.state().map_or(true, State::is_finished));
            Ok(())
        });
        is_over.store(true, SeqCst);
        collector.join().unwrap();
        rounds
    })
}

#[test]
fn only_a_job_that_an_older_build_would_misread_has_format_2() -> Result<()> {
    let bed = Bed::new("local");
    let format = |array: Array<u32>| -> Result<Value> {
        array.wait()?;
        let id = array.id().to_string();
        let path = bed
            .folder()
            .join(Path::new("jobs").join(&id[..4]).join(&id[4..6]).join(&id))
            .join("job.json");
        Ok(serde_json::from_slice::<Value>(&std::fs::read(path)?)?["format"].take())
    };
    let (first, plain) = (bed.map([1], doubling("ran"))?, || task!(|_, n: u32| Ok(n)));
    assert_eq!(format(first.clone())?, 1);
    assert_eq!(format(bed.map([2], doubling("ran"))?)?, 1);
    assert_eq!(
        format(
            bed.map([1], task!([first = first.clone()], |_, n: u32| Ok(n + first.len() as u32)))?
        )?,
        1
    );
    assert_eq!(format(bed.map([1, 3], doubling("ran"))?)?, 2);
    assert_eq!(format(bed.map_results(&first, plain())?)?, 2);
    let minute = Duration::from_secs(60);
    assert_eq!(
        format(
            bed.with(Options::new().timeout(minute).max_timeout(2 * minute)).map([1], plain())?
        )?,
        2
    );
    Ok(())
}

#[test]
fn what_a_cache_cannot_compare_is_refused() {
    let bed = Bed::new("local");
    assert_says(&refusal(bed.map([1], doubling("ran").key("k"))), &["key", "cache", "keep one"]);
    assert_says(&refusal(bed.map([1], doubling("ran").cache(""))), &["empty"]);
    assert_says(
        &refusal(bed.with_cache("c").submit_all([task!(|_| Ok(()))])),
        &["submit_all", "use map"],
    );
    assert_eq!(bed.jobs().count(), 0);
}
