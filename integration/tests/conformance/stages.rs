//! Handles as captures, maps over results, pruning, and mending a pipeline.

use anyhow::{Result, ensure};
use sendoff::{Array, Command, Failure, Job, MapTask, Options, State, task};
use sendoff_integration::{
    Bed,
    many::*,
    on_every_back_end,
    probe::{assert_says, refusal},
    until,
};

on_every_back_end!(
    a_captured_handle_is_waited_for,
    an_item_waits_for_its_own_parent_alone_with_no_submitter,
    a_failed_parent_fails_its_own_child_and_a_restart_takes_that_along,
    a_job_whose_parent_has_run_again_is_stale,
    staleness_passes_down_and_outlasts_an_old_checkpoint,
    a_pruned_trial_stays_so_and_fails_nothing,
    the_child_of_a_pruned_trial_follows_its_restart,
    a_cache_compares_the_parents_that_options_name,
    a_command_gets_its_parents_result,
);

fn sum_of(bed: &Bed, array: &Array<u32>) -> sendoff::Result<Job<u32>> {
    bed.submit(task!([array = array.clone()], |_| {
        let kept = array.results().filter(|it| !it.as_ref().is_err_and(sendoff::Error::is_pruned));
        Ok(kept.sum::<sendoff::Result<u32>>()?)
    }))
}

/// Notes each input in the file `name`, and adds 1 to it.
fn next(name: &str) -> MapTask<u32, u32> {
    task!([name = name.to_owned()], |_, n: u32| {
        note(&name, n);
        Ok(n + 1)
    })
}

fn a_captured_handle_is_waited_for(bed: &Bed) -> Result<()> {
    let held = bed.with(Options::new().hold(true));
    let (job, array) = (held.submit(task!(|_| Ok(5_u32)))?, held.map([1, 2], next("ran"))?);
    let both = task!([job = job.clone(), items = vec![array.get(1).unwrap()]], |_| {
        ensure!(
            job.state()? == State::Completed && items[0].state()? == State::Completed,
            "it started early"
        );
        Ok(job.result()? + items[0].result()?)
    });
    let (both, sum) = (bed.submit(both)?, sum_of(bed, &array)?);
    let as_input = bed.map([job.clone()], task!(|_, job: Job<u32>| Ok(job.state()?)))?;
    assert_eq!([both.state()?, sum.state()?, as_input.state()?], [State::Pending; 3]);
    job.release().and(array.release())?;
    assert_eq!((both.result()?, sum.result()?), (8, 5));
    assert_eq!(as_input.get(0).unwrap().result()?, State::Completed);

    let failing = bed.command(["false"])?;
    let child = bed.submit(task!([failing = failing.clone()], |_| Ok(failing.id())))?;
    assert_eq!(failure_of(child.result()), Failure::Dependency { parent: failing.id() });
    Ok(())
}

fn an_item_waits_for_its_own_parent_alone_with_no_submitter(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |name, executor| {
        let recipe = (bed.name().to_owned(), executor.options());
        let submitter = other_process(bed).submit(task!([recipe, name = name.clone()], |_| {
            let gated = task!([name = name.clone()], |_, n: u32| {
                await_notes(format!("{name}.{n}"), 1);
                Ok(n)
            });
            let executor = executor_of(&recipe);
            let children = executor.map_results(&executor.map([10, 20], gated)?, next(&name))?;
            Ok(executor.map_results(&children, next(&name))?.id())
        }))?;
        let last = submitter.result()?;
        note(bed.path(&format!("{name}.20")), "");
        await_notes(bed.path(&name), 2);
        assert_eq!(notes(bed.path(&name)), ["20", "21"]);
        note(bed.path(&format!("{name}.10")), "");
        await_notes(bed.path(&name), 4);
        let last = bed.attach_array::<u32>(last)?;
        assert_eq!(last.results().collect::<Result<Vec<_>, _>>()?, [12, 22]);
        assert_eq!(last.inputs().collect::<Result<Vec<_>, _>>()?, [10, 20]);
        assert_eq!(take_notes(bed.path(&name)), ["10", "11", "20", "21"]);
        Ok(())
    })
}

fn a_failed_parent_fails_its_own_child_and_a_restart_takes_that_along(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |name, executor| {
        let flaky = task!(|ctx, n: u32| {
            ensure!(n != 20 || ctx.attempt() > 1, "not yet");
            Ok(n)
        });
        let parents = executor.map([10, 20], flaky)?;
        let children = executor.map_results(&parents, next(&name))?;
        let sum = sum_of(bed, &children)?;
        let own_fault = bed.with(Options::new().after_any(&parents)).command(["false"])?;
        let parent = parents.get(1).unwrap().id();
        assert_eq!(children.get(0).unwrap().result()?, 11);
        assert_eq!(failure_of(children.get(1).unwrap().result()), Failure::Dependency { parent });
        assert!(matches!(failure_of(sum.result()), Failure::Dependency { .. }));
        assert_eq!((own_fault.wait()?, parents.restart_dependents()?), (State::Failed, 0));

        assert_eq!(
            (parents.restart_failed(Options::new())?, parents.restart_dependents()?),
            (1, 2)
        );
        assert_eq!((sum.result()?, own_fault.info()?.run), (32, 1));
        assert_eq!(take_notes(bed.path(&name)), ["10", "20"]);
        assert!(!sum.info()?.stale && !children.info()?.stale);
        Ok(())
    })
}

fn a_job_whose_parent_has_run_again_is_stale(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |name, executor| {
        let parents = executor.map([10, 20], task!(|ctx, n: u32| Ok(n * ctx.attempt())))?;
        let stage = || executor.map_results(&parents, next(&name).cache("next"));
        let (children, sum) = (stage()?, sum_of(bed, &parents)?);
        assert_eq!(
            (children.wait()?, sum.result()?, sum.info()?.stale),
            (State::Completed, 30, false)
        );
        assert_eq!(take_notes(bed.path(&name)), ["10", "20"]);

        parents.get(1).unwrap().restart()?;
        let is_stale = |index| children.get(index).unwrap().info().unwrap().stale;
        assert_eq!(
            [is_stale(0), is_stale(1), children.info()?.stale, sum.info()?.stale],
            [false, true, true, true]
        );
        assert_eq!(stage()?.results().collect::<Result<Vec<_>, _>>()?, [11, 41]);
        assert_eq!(take_notes(bed.path(&name)), ["40"]);
        sum.restart()?;
        assert_eq!((sum.result()?, sum.info()?.stale), (50, false));
        Ok(())
    })
}

fn staleness_passes_down_and_outlasts_an_old_checkpoint(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |_, executor| {
        let data = bed.submit(task!(|ctx| Ok(10 * ctx.attempt())))?;
        let fit = task!([data = data.clone()], |ctx, n: u32| {
            let first_half = ctx.restore()?.unwrap_or(data.result()?);
            ctx.save(&first_half)?;
            ensure!(n == 0 || ctx.attempt() > 1, "flaky");
            Ok(first_half + data.result()?)
        });
        let fits = executor.map([0, 1], fit)?;
        let scores = executor.map_results(&fits, next("scores"))?;
        let sum = sum_of(bed, &scores)?;
        assert_says(
            &sum.result().unwrap_err().to_string(),
            &[&format!("began with job {}_1", fits.id()), "flaky"],
        );
        let (failed, score) = (fits.get(1).unwrap(), scores.get(0).unwrap());
        assert_eq!((scores.wait()?, score.info()?.stale), (State::Failed, false));

        data.restart()?;
        assert_eq!((data.result()?, score.info()?.stale), (20, true));
        fits.restart_failed(Options::new())?;
        assert_eq!((failed.result()?, failed.info()?.stale), (30, true));
        failed.restart()?;
        assert_eq!((failed.result()?, failed.info()?.stale), (40, false));
        Ok(())
    })
}

fn the_child_of_a_pruned_trial_follows_its_restart(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |name, executor| {
        let trial = task!(|ctx, n: u32| if ctx.attempt() == 1 { Err(ctx.prune()) } else { Ok(n) });
        let trials = executor.map([1, 2], trial)?;
        trials.wait()?;
        let stage = || executor.map_results(&trials, next(&name).cache("next"));
        let children = stage()?;
        children.wait()?;
        trials.get(0).unwrap().restart()?;
        assert_eq!(trials.restart_dependents()?, 0);
        children.get(0).unwrap().restart()?;
        assert_eq!(children.get(0).unwrap().result()?, 2);
        assert!(!children.info()?.stale);

        trials.get(1).unwrap().restart()?;
        assert!(children.get(1).unwrap().info()?.stale);
        assert_eq!(stage()?.results().collect::<Result<Vec<_>, _>>()?, [2, 3]);
        assert_eq!(take_notes(bed.path(&name)), ["1", "2"]);
        Ok(())
    })
}

fn a_cache_compares_the_parents_that_options_name(bed: &Bed) -> Result<()> {
    for items in [2, 2, 3] {
        let sweep = bed.map(0..items, next("sweep").cache("sweep"))?;
        let count = task!(|| {
            note("counts", 0);
            Ok(())
        });
        bed.with(Options::new().after(&sweep)).submit(count.cache("count"))?.result()?;
    }
    assert_eq!(take_notes(bed.path("counts")).len(), 2);
    Ok(())
}

fn a_pruned_trial_stays_so_and_fails_nothing(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |name, executor| {
        let trial = task!([name = name.clone()], |ctx, n: u32| {
            note(&name, n);
            match n {
                1 => Err(ctx.prune()),
                2 => loop {
                    until("it is stopped", || ctx.interrupted());
                    ctx.checkpoint(&n)?;
                },
                _ => Ok(n),
            }
        });
        let trials = executor.with(Options::new().retries(2)).map(1..=3, trial)?;
        let children = executor.map_results(&trials, next("children"))?;
        let sum = sum_of(bed, &children)?;
        await_notes(bed.path(&name), 3);
        trials.get(1).unwrap().prune()?;
        assert_eq!((sum.result()?, trials.wait()?), (4, State::Completed));
        for array in [&trials, &children] {
            assert_eq!(array.states()?, [State::Pruned, State::Pruned, State::Completed]);
            assert_eq!((array.counts()?.pruned, array.restart_failed(Options::new())?), (2, 0));
            assert_eq!(failure_of(array.get(1).unwrap().result()), Failure::Pruned);
        }
        assert_eq!(take_notes(bed.path(&name)), ["1", "2", "3"]);
        Ok(())
    })
}

fn a_command_gets_its_parents_result(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |_, executor| {
        let write =
            r#"echo model$0 >"$SENDOFF_DIR/model"; echo "{\"loss\": $0.5}" >"$SENDOFF_RESULT""#;
        let fit = |n: u32| {
            Command::new("sh")
                .args(["-c", write, &n.to_string()])
                .input(serde_json::json!({ "n": n }))
        };
        let fits = executor.map_commands([1, 2].map(fit))?;
        let read = r#"echo "$0 $1 $(cat "$SENDOFF_INPUT" "$SENDOFF_INPUT_DIR/model")""#;
        let scores = executor.map_command_on_results(&fits, ["sh", "-c", read, "{n}", "{loss}"])?;
        assert_eq!(scores.wait()?, State::Completed);
        assert_eq!(scores.get(1).unwrap().stdout()?, "2 2.5 {\"loss\":2.5}model2\n");
        Ok(())
    })
}

#[test]
fn a_handle_of_another_folder_is_refused() -> Result<()> {
    let bed = Bed::new("local");
    let other =
        sendoff::Executor::inline(bed.path("elsewhere"))?.map([1], task!(|_, n: u32| Ok(n)))?;
    assert_says(&refusal(sum_of(&bed, &other)), &[&other.id().to_string()]);
    assert_says(&refusal(bed.map_results(&other, next("ran"))), &[&other.id().to_string()]);
    assert_eq!(bed.jobs().count(), 0);
    Ok(())
}

#[test]
fn a_pipeline_runs_inline() -> Result<()> {
    let bed = Bed::new("inline");
    let double = || task!(|_, n: u32| Ok(2 * n)).cache("double");
    bed.map([1], double())?;
    let stage = bed.map_results(&bed.map([1, 2], double())?, double())?;
    assert_eq!(sum_of(&bed, &stage)?.result()?, 12);
    Ok(())
}
