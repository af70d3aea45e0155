//! How workers are asked for, and how they go.

use std::{collections::HashSet, fs, thread::sleep, time::Duration};

use anyhow::Result;
use nix::{
    sys::signal::{Signal, kill},
    unistd::getppid,
};
use sendoff::{Failure, Needs, Options, PoolEventKind::*, State, WorkerProfile, task};
use sendoff_integration::{
    Bed, on_every_back_end,
    pool::{await_calls, await_event, await_request, events, gated, open, single, worker_for},
    until,
};

on_every_back_end!(
    the_smallest_profile_is_asked_for_and_no_call_is_cut_down,
    one_request_is_outstanding_and_the_pool_grows_to_its_maximum,
    an_idle_worker_leaves_and_another_comes,
    a_worker_drains_before_its_time_limit,
    a_call_that_outlives_its_worker_resumes_on_another,
    a_job_that_does_not_attach_in_time_is_cancelled,
    a_worker_that_cannot_start_fails_its_calls,
    a_call_that_keeps_killing_its_worker_fails_alone,
    closing_cancels_the_calls_and_the_jobs,
);

const SECOND: Duration = Duration::from_secs(1);

fn held() -> Options {
    Options::new().hold(true)
}

fn the_smallest_profile_is_asked_for_and_no_call_is_cut_down(bed: &Bed) -> Result<()> {
    let profile = |name, cpus| WorkerProfile::new(name).cpus(cpus).max_workers(1);
    let profiles = [
        profile("huge", 8),
        profile("large", 3),
        profile("small", 1),
        profile("odd", 1).label("odd"),
    ];
    let pool = open(bed, profiles)?;
    for (needs, expected) in [
        (Needs::new(), "small"),
        (Needs::new().cpus(2), "large"),
        (Needs::new().label("odd"), "odd"),
    ] {
        let job = bed.attach::<()>(worker_for(&pool, needs)?)?;
        assert_eq!(job.info()?.name, Some(format!("pool-{expected}")));
    }
    assert_eq!(bed.jobs().count(), 3);
    Ok(())
}

fn one_request_is_outstanding_and_the_pool_grows_to_its_maximum(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(1).max_workers(2).options(held())])?;
    let gate = bed.path("gate");
    let calls: Vec<_> = (0..30).map(|_| gated(&pool, &gate, Needs::new()).unwrap()).collect();
    for attached in 0..2 {
        await_calls(&pool, attached, 30 - attached);
        let request = await_request(&pool);
        assert_eq!(bed.jobs().count() as u64, attached + 1);
        bed.attach::<()>(request)?.release()?;
    }
    await_calls(&pool, 2, 28);
    let profile = &pool.status()?.profiles[0];
    assert_eq!((profile.workers, profile.is_outstanding, profile.request), (2, false, None));

    fs::write(gate, "")?;
    calls.iter().try_for_each(|call| call.result().map(drop))?;
    let kinds: Vec<_> = pool.events().iter().map(|event| event.event).collect();
    assert_eq!((kinds, bed.jobs().count()), (vec![Queue, Attach, Queue, Attach], 2));
    Ok(())
}

fn an_idle_worker_leaves_and_another_comes(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(1).max_idle(SECOND)])?;
    let longer_than_idle = task!(|ctx| {
        sleep(SECOND * 2);
        Ok((ctx.job_id(), ctx.attempt()))
    });
    let (first, attempt) = pool.submit(longer_than_idle, Needs::new())?.result()?;
    assert_eq!((attempt, bed.attach::<()>(first)?.wait()?), (1, State::Completed));
    assert!(await_event(&pool, Leave).reason.unwrap().contains("max_idle"));
    assert_ne!(worker_for(&pool, Needs::new())?, first);
    Ok(())
}

fn a_worker_drains_before_its_time_limit(bed: &Bed) -> Result<()> {
    let life = Options::new().timeout(SECOND * 58).warning_lead(SECOND * 50);
    let pool = open(bed, [single(2).max_workers(2).options(life)])?;
    let running = gated(&pool, &bed.path("gate"), Needs::new())?;
    let drain = await_event(&pool, Drain);
    assert!(drain.reason.unwrap().contains("time limit"));
    let first = drain.job.unwrap();
    assert_ne!(worker_for(&pool, Needs::new())?, first, "it has a free CPU, but takes no call");

    fs::write(bed.path("gate"), "")?;
    assert_eq!(running.result()?, (first, 1));
    assert_eq!(bed.attach::<()>(first)?.wait()?, State::Completed);

    // No worker is attached in no time, so this one can never start, and must not ask for ever.
    let too_long = Needs::new().duration(SECOND * 58 - Duration::from_micros(1));
    let error = worker_for(&pool, too_long).unwrap_err();
    assert!(matches!(error.failure(), Some(Failure::Launch { .. })), "{error}");
    Ok(())
}

fn a_call_that_outlives_its_worker_resumes_on_another(bed: &Bed) -> Result<()> {
    let life = Options::new().timeout(SECOND * 8).max_timeouts(1);
    let pool = open(bed, [single(2).options(life)])?;
    let resumes = task!(|ctx| {
        while ctx.restore::<u32>()?.is_none() {
            ctx.checkpoint(&ctx.attempt())?;
            sleep(Duration::from_millis(20));
        }
        Ok((ctx.restore::<u32>()?, ctx.attempt()))
    });
    let endless = task!(|_| {
        sleep(SECOND * 600);
        Ok(())
    });
    let (resumes, endless) =
        (pool.submit(resumes, Needs::new())?, pool.submit(endless, Needs::new())?);
    assert_eq!(resumes.result()?, (Some(1), 2));
    assert_eq!(endless.result().unwrap_err().failure(), Some(&Failure::TimedOut));
    Ok(())
}

fn a_job_that_does_not_attach_in_time_is_cancelled(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(1).options(held()).provision_timeout(SECOND).max_tries(2)])?;
    let error = worker_for(&pool, Needs::new()).unwrap_err();
    assert_eq!(error.failure(), Some(&Failure::PendingTooLong));
    assert!(error.to_string().contains("provision_timeout"), "{error}");
    assert_eq!(events(&pool, Expire).len(), 2);
    assert!(!pool.status()?.profiles[0].is_outstanding);
    until("both jobs are cancelled", || {
        let states: Vec<_> = bed.jobs().flatten().flat_map(|job| job.state()).collect();
        states == [State::Cancelled; 2]
    });
    Ok(())
}

fn a_worker_that_cannot_start_fails_its_calls(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(1).setup("echo no such module >&2; false").max_tries(2)])?;
    let error = worker_for(&pool, Needs::new()).unwrap_err();
    assert!(matches!(error.failure(), Some(Failure::Launch { .. })), "{error}");
    assert!(error.to_string().contains("no such module"), "{error}");
    assert_eq!((events(&pool, Fail).len(), bed.jobs().count()), (2, 2));
    Ok(())
}

fn a_call_that_keeps_killing_its_worker_fails_alone(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(2)])?;
    let started = bed.path("started");
    let bystander = task!([started = started.clone()], |ctx| {
        fs::write(started, "")?;
        until("its worker is killed", || ctx.attempt() > 1);
        Ok(ctx.attempt())
    });
    // A call's parent is its worker, which this test's pool started.
    let killer = task!([started], |_| {
        until("the other call runs", || started.exists());
        kill(getppid(), Signal::SIGKILL)?;
        sleep(SECOND * 600);
        Ok(())
    });
    let (bystander, killer) =
        (pool.submit(bystander, Needs::new())?, pool.submit(killer, Needs::new())?);
    let others = pool.map(0..20, task!(|_, n| Ok(n)), Needs::new())?;

    let error = killer.result().unwrap_err();
    assert!(matches!(error.failure(), Some(Failure::Lost { .. })), "{error}");
    assert_eq!(bystander.result()?, 2);
    assert!(others.results().map(Result::unwrap).eq(0..20));
    let lost: HashSet<_> = events(&pool, Lose).iter().map(|event| event.job).collect();
    assert_eq!(lost.len(), 3);
    Ok(())
}

fn closing_cancels_the_calls_and_the_jobs(bed: &Bed) -> Result<()> {
    let queued = WorkerProfile::new("queued").label("queued").options(held());
    let pool = open(bed, [queued, single(1)])?;
    let finished = pool.submit(task!(|_| Ok(12)), Needs::new())?;
    let running = gated(&pool, &bed.path("gate"), Needs::new())?;
    let waiting = gated(&pool, &bed.path("gate"), Needs::new().label("queued"))?;
    finished.wait()?;
    await_calls(&pool, 1, 1);
    await_request(&pool);

    let clone = pool.clone();
    drop(pool);
    assert_eq!(clone.status()?.running, 1);
    drop(clone);
    assert_eq!([running.wait()?, waiting.wait()?], [State::Cancelled; 2]);
    assert_eq!(finished.result()?, 12);
    let ends: Vec<_> = bed.jobs().map(|job| job?.wait()).collect::<Result<_, _>>()?;
    assert_eq!(ends, [State::Cancelled; 2]);
    assert_eq!(fs::read_dir(bed.folder().join("pools"))?.count(), 0, "the secret is left");

    let pool = open(bed, [single(1)])?;
    pool.close().and(pool.close())?;
    assert!(worker_for(&pool, Needs::new()).unwrap_err().to_string().contains("closed"));
    assert!(pool.status().is_err());
    Ok(())
}
