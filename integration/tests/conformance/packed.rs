//! Maps whose items are packed into workers.

use std::{collections::HashSet, thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use nix::{
    sys::signal::{Signal, kill, raise},
    unistd::getppid,
};
use sendoff::{Context, ErrorKind, Failure, Memory, Options, State, task};
use sendoff_integration::{Bed, PATIENCE, many::*, on_every_back_end, until};

on_every_back_end!(
    many_items_take_few_jobs_and_few_files,
    slots_run_at_once_and_uneven_items_balance,
    workers_that_never_start_are_dismissed,
    the_submitter_may_exit,
    a_crash_fails_one_item_alone,
    the_wording_of_an_error_does_not_slow_a_worker_down,
    an_item_whose_subprocess_is_stopped_first_runs_again,
    a_requeued_worker_resumes_each_item,
    a_worker_out_of_time_goes_on,
    a_killed_worker_loses_no_result,
    runs_and_attempts_count_as_without_workers,
    one_item_can_be_cancelled_and_restarted,
    a_cancelled_map_keeps_its_results_and_restarts,
);

fn files_under(dir: &std::path::Path) -> usize {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| 1 + files_under(&entry.path())).sum()
}

/// Counts steps until the file `gate` has a line, and returns the step that it resumed at.
fn step_until_the_gate_opens(ctx: &Context) -> Result<u64> {
    let first: u64 = ctx.restore()?.unwrap_or(0);
    note("stepping", ctx.job_id());
    for step in (first + 1..).take_while(|_| notes("gate").is_empty()) {
        sleep(Duration::from_millis(20));
        ctx.checkpoint(&step)?;
    }
    Ok(first)
}

fn many_items_take_few_jobs_and_few_files(bed: &Bed) -> Result<()> {
    let executor = bed.with(Options::new().workers(2).slots(2));
    let array = executor.map(0..20_000, task!([factor = 3], |_, n: usize| Ok(n * factor)))?;
    let mut seen = HashSet::new();
    for (index, result) in array.as_completed() {
        assert!(result? == index * 3 && seen.insert(index));
    }
    assert_eq!((seen.len(), array.counts()?.completed), (20_000, 20_000));
    assert!(array.results().map(Result::unwrap).eq((0..20_000).map(|n| n * 3)));
    assert_eq!(array.get(12_345).unwrap().result()?, 37_035);
    assert!(array.info()?.attempts <= 2 && files_under(&bed.folder().join("jobs")) < 1000);
    Ok(())
}

fn slots_run_at_once_and_uneven_items_balance(bed: &Bed) -> Result<()> {
    for (name, workers, slots) in [("slots", 1, 2), ("workers", 2, 1)] {
        let task = task!([name = name.to_owned()], |_, n: u32| {
            // The first item lasts until all others are done.
            if n == 0 {
                await_notes(&name, 19)
            } else {
                note(&name, n)
            }
            Ok(std::process::id())
        });
        let array = bed.with(Options::new().workers(workers).slots(slots)).map(0..20, task)?;
        let processes: Vec<u32> = array.results().collect::<Result<_, _>>()?;
        assert_ne!(processes[0], processes[1]);
        assert_eq!(processes[1..], [processes[1]; 19]);
    }
    Ok(())
}

fn workers_that_never_start_are_dismissed(bed: &Bed) -> Result<()> {
    let executor = bed.with(Options::new().workers(3).max_running(1));
    let array = executor.map(0..10, task!(|_, n: u32| Ok(n)))?;
    assert_eq!(array.wait()?, State::Completed);
    let finished = |event: &sendoff::Event| event.event == sendoff::EventKind::Finish;
    until("all workers have ended", || {
        array.events().unwrap().into_iter().filter(finished).count() == 3
    });
    assert_eq!((array.info()?.attempts, array.state()?), (1, State::Completed));
    Ok(())
}

fn the_submitter_may_exit(bed: &Bed) -> Result<()> {
    let submitter = other_process(bed).submit(task!([recipe = recipe(bed)], |_| {
        let task = task!(|_, n: u32| {
            await_notes("gate", 1);
            note("done", n);
            Ok(n)
        });
        Ok(executor_of(&recipe).with(Options::new().workers(2)).map(0..30, task)?.id())
    }))?;
    let id = submitter.result()?;
    note(bed.path("gate"), "");
    await_notes(bed.path("done"), 30);
    assert!(bed.attach_array::<u32>(id)?.results().map(Result::unwrap).eq(0..30));
    Ok(())
}

fn a_crash_fails_one_item_alone(bed: &Bed) -> Result<()> {
    let task = task!(|_, n: u32| {
        note("ran", n);
        println!("out {n}");
        eprintln!("err {n}");
        match n {
            // Rust's own handler lets the first one pass.
            301 => (0..2).try_for_each(|_| raise(Signal::SIGSEGV))?,
            302 => panic!("no luck"),
            303 => std::process::exit(0),
            _ => ensure!(n != 304, "no good"),
        }
        Ok(n)
    });
    // So many that these share ranges with others.
    let array = bed.with(Options::new().workers(1)).map(0..2000, task)?;
    let failed = array.results().zip(0..).filter(|(result, n)| result.as_ref().ok() != Some(n));
    assert_eq!(failed.map(|(_, n)| n).collect::<Vec<_>>(), [301, 302, 303, 304]);
    let item = |index| array.get(index).unwrap();
    assert_eq!(failure_of(item(301).result()), Failure::Signal { signal: 11 });
    assert!(matches!(failure_of(item(302).result()), Failure::Panic { .. }));
    assert_eq!(failure_of(item(303).result()), Failure::Exit { code: 0 });
    assert!(item(304).result().unwrap_err().to_string().ends_with("err 304"));
    for index in 300..306 {
        assert_eq!(item(index).stdout()?, format!("out {index}\n"));
    }
    assert_eq!(item(305).stderr()?, "err 305\n");
    assert_eq!(notes(bed.path("ran")).len(), 2000);
    Ok(())
}

fn the_wording_of_an_error_does_not_slow_a_worker_down(bed: &Bed) -> Result<()> {
    let task = task!(|_, n: u32| {
        ensure!(n == 0, "row 143 has no signal");
        Ok(n)
    });
    // If each failure waited to see whether a stop follows, these would take over six minutes.
    let array = bed.with(Options::new().workers(1)).map(0..2000, task)?;
    assert_eq!(array.wait_timeout(PATIENCE)?, Some(State::Failed));
    assert_eq!(array.counts()?.failed, 1999);
    Ok(())
}

fn an_item_whose_subprocess_is_stopped_first_runs_again(bed: &Bed) -> Result<()> {
    let task = task!(|ctx, _n: u32| {
        if ctx.attempt() == 1 {
            let solver = std::process::Command::new("sh").args(["-c", "kill $$"]).status()?;
            // A scheduler signals one process after another, and reaches these two a moment later.
            std::thread::spawn(|| {
                sleep(Duration::from_millis(20));
                kill(getppid(), Signal::SIGTERM).and(raise(Signal::SIGTERM))
            });
            ensure!(solver.success(), "the solver gave up");
        }
        Ok(ctx.attempt())
    });
    let array = bed.with(Options::new().workers(1)).map(0..1, task)?;
    assert_eq!(array.get(0).unwrap().result()?, 2);
    Ok(())
}

fn a_requeued_worker_resumes_each_item(bed: &Bed) -> Result<()> {
    let task = task!(|ctx, n: u32| {
        note("ran", n);
        if n == 1 || n == 2 { step_until_the_gate_opens(ctx) } else { Ok(0) }
    });
    let array = bed.with(Options::new().workers(1).slots(2)).map(0..5, task)?;
    await_notes(bed.path("stepping"), 2);
    until("two items run", || array.counts().unwrap().running == 2);
    array.requeue()?;
    await_notes(bed.path("stepping"), 4);
    note(bed.path("gate"), "");
    let resumed: Vec<bool> = array.results().map(|first| first.unwrap() > 0).collect();
    assert_eq!(resumed, [false, true, true, false, false]);
    assert_eq!((notes(bed.path("ran")).len(), array.get(1).unwrap().info()?.attempts), (7, 2));
    Ok(())
}

fn a_worker_out_of_time_goes_on(bed: &Bed) -> Result<()> {
    let task = task!(|ctx, n: u32| match ctx.restore()? {
        None if n == 1 => loop {
            sleep(Duration::from_millis(20));
            ctx.checkpoint(&100)?;
        },
        saved => Ok(saved.unwrap_or(n)),
    });
    let limits = Options::new().timeout(Duration::from_secs(30));
    let array =
        bed.with(limits.warning_lead(Duration::from_secs(25)).workers(1)).map(0..3, task)?;
    assert_eq!(array.results().collect::<Result<Vec<_>, _>>()?, [0, 100, 2]);
    Ok(())
}

fn a_killed_worker_loses_no_result(bed: &Bed) -> Result<()> {
    let task = task!(|ctx, n: u32| {
        note("ran", n);
        if n == 500 && ctx.restore::<bool>()?.is_none() {
            ctx.save(&true)?;
            kill(getppid(), Signal::SIGKILL)?;
            await_notes("never", 1);
        }
        Ok(n)
    });
    let array = bed.with(Options::new().workers(1)).map(0..1000, task)?;
    assert!(array.results().map(Result::unwrap).eq(0..1000));
    assert_eq!((notes(bed.path("ran")).len(), array.info()?.attempts), (1001, 2));
    Ok(())
}

fn runs_and_attempts_count_as_without_workers(bed: &Bed) -> Result<()> {
    for options in [Options::new(), Options::new().workers(1)] {
        let task = task!(|ctx, n: u32| {
            ensure!(ctx.attempt() > n, "not yet");
            Ok(ctx.attempt())
        });
        let array = bed.with(options.retries(1)).map([0, 2, 3], task)?;
        assert_eq!((array.wait()?, array.info()?.run), (State::Failed, 1));
        for index in [1, 2] {
            array.get(index).unwrap().restart()?;
        }
        assert_eq!(array.results().collect::<Result<Vec<_>, _>>()?, [1, 3, 4]);
        let counters = |index| array.get(index).unwrap().info().map(|it| (it.run, it.attempts));
        assert_eq!([counters(0)?, counters(1)?, counters(2)?], [(1, 1), (2, 3), (2, 4)]);
        assert_eq!(array.info()?.run, 2);
    }
    Ok(())
}

fn one_item_can_be_cancelled_and_restarted(bed: &Bed) -> Result<()> {
    let task = task!(|ctx, n: u32| {
        note("ran", n);
        println!("a start of {n}");
        if n == 1 { step_until_the_gate_opens(ctx) } else { Ok(0) }
    });
    let array = bed.with(Options::new().workers(1)).map(0..5, task)?;
    let [running, waiting] = [1, 3].map(|index| array.get(index).unwrap());
    await_notes(bed.path("stepping"), 1);
    assert_eq!((running.state()?, waiting.state()?), (State::Running, State::Pending));
    assert_eq!(waiting.hold().unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(running.restart().unwrap_err().kind(), ErrorKind::Refused);

    waiting.cancel()?;
    assert_eq!(waiting.state()?, State::Cancelled);
    running.cancel()?;
    assert_eq!(failure_of(running.result()), Failure::Cancelled);
    assert_eq!((array.wait()?, array.counts()?.completed), (State::Cancelled, 3));
    assert_eq!(notes(bed.path("ran")), ["0", "1", "2", "4"]);

    note(bed.path("gate"), "");
    running.restart()?;
    assert!(running.result()? > 0, "it started over");
    assert_eq!(running.stdout()?, "a start of 1\n".repeat(2));
    assert_eq!(waiting.state()?, State::Cancelled);
    Ok(())
}

fn a_cancelled_map_keeps_its_results_and_restarts(bed: &Bed) -> Result<()> {
    let task = task!(|ctx, n: u32| if n == 2 { step_until_the_gate_opens(ctx) } else { Ok(0) });
    let array = bed.with(Options::new().workers(1)).map(0..5, task)?;
    await_notes(bed.path("stepping"), 1);
    array.cancel()?;
    assert_eq!(array.wait()?, State::Cancelled);
    assert_eq!((array.counts()?.completed, array.counts()?.cancelled), (2, 3));

    note(bed.path("gate"), "");
    assert_eq!(array.restart_failed(Options::new().workers(2))?, 3);
    let resumed: Vec<bool> = array.results().map(|first| first.unwrap() > 0).collect();
    assert_eq!(resumed, [false, false, true, false, false]);
    Ok(())
}

/// Local only, since not every cluster enforces memory.
#[test]
fn only_the_greediest_slot_runs_out_of_memory() -> Result<()> {
    let bed = Bed::new("local");
    let task = task!(|_, mebibytes: usize| {
        note("started", mebibytes);
        await_notes("started", 2);
        let held = std::hint::black_box(vec![1_u8; mebibytes << 20]);
        await_notes("gate", 1);
        Ok(held.len() >> 20)
    });
    let options = Options::new().workers(1).slots(2).memory(Memory::mib(100));
    let array = bed.with(options).map([1, 150], task)?;
    assert_eq!(failure_of(array.get(1).unwrap().result()), Failure::OutOfMemory);
    note(bed.path("gate"), "");
    assert_eq!(array.get(0).unwrap().result()?, 1);

    assert_eq!(array.restart_failed(Options::new().memory(Memory::mib(400)))?, 1);
    assert_eq!(array.get(1).unwrap().result()?, 150);
    assert_eq!(notes(bed.path("started")).len(), 3);
    Ok(())
}
