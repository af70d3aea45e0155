//! What a call gives back, and where it may run.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    pin::pin,
    sync::{Arc, mpsc},
    task::{Context, Wake},
    time::Duration,
};

use anyhow::{Result, bail};
use nix::{
    errno::Errno,
    sys::inotify::{AddWatchFlags, InitFlags, Inotify},
    sys::signal::{Signal, raise},
};
use sendoff::{ErrorKind, Executor, Failure, Memory, Needs, Options, State, WorkerProfile, task};
use sendoff_integration::{
    Bed, PATIENCE, on_every_back_end,
    pool::{await_calls, gated, open, single, worker_for},
    until,
};
use serde::{Deserialize, Deserializer, Serialize};

on_every_back_end!(
    results_come_back_from_one_warm_process,
    each_failure_is_a_jobs_and_fails_alone,
    an_exit_code_means_what_it_does_in_a_job,
    a_map_is_ordered_and_its_captures_are_decoded_once,
    calls_share_a_worker_within_its_cpus_and_memory,
    each_call_sees_only_its_own_gpus,
    each_call_knows_its_own_cpus,
    a_cancelled_call_ends_and_stays_ended,
    no_call_is_stuck_behind_a_slow_one,
);

struct Ring(mpsc::Sender<()>);

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

fn each_call_knows_its_own_cpus(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(4)])?;
    for cpus in [1, 3, 1] {
        let call = task!(|ctx| Ok((ctx.cpus(), std::env::var("RAYON_NUM_THREADS").ok())));
        let (own, threads) = pool.submit(call, Needs::new().cpus(cpus))?.result()?;
        assert_eq!((own, threads.unwrap_or(own.to_string())), (cpus, cpus.to_string()));
    }
    Ok(())
}

fn results_come_back_from_one_warm_process(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(1).setup("export GREETING=hello")])?;
    assert_eq!(bed.jobs().count(), 0, "nothing is asked for until a call needs it");
    let whoami = || {
        let call = task!(|ctx| {
            println!("printed by a call");
            Ok((std::process::id(), ctx.job_id(), std::env::var("GREETING")?))
        });
        pool.submit(call, Needs::new())?.result()
    };
    let (pid, job, greeting) = whoami()?;
    assert_eq!(whoami()?, (pid, job, "hello".to_owned()));
    assert_eq!(greeting, "hello");

    let worker = bed.attach::<()>(job)?;
    assert_eq!(worker.info()?.name.as_deref(), Some("pool-single"));
    // A node sends what is printed to its file server within half a minute.
    until("both lines show", || worker.stdout().unwrap() == "printed by a call\n".repeat(2));

    let large = serde_bytes::ByteBuf::from((0..=250_u8).collect::<Vec<_>>().repeat(40_000));
    let echo = pool.submit(task!([large = large.clone()], |_| Ok(large)), Needs::new())?;
    assert!(echo.result()? == large);

    let call = gated(&pool, &bed.path("gate"), Needs::new())?;
    assert_eq!(call.wait_timeout(Duration::from_millis(50))?, None);
    let (ring, rung) = mpsc::channel();
    let (waker, mut future) = (Arc::new(Ring(ring)).into(), pin!((&call).into_future()));
    assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    fs::write(bed.path("gate"), "")?;
    rung.recv_timeout(PATIENCE)?;
    assert!(future.poll(&mut Context::from_waker(&waker)).is_ready());
    assert_eq!((call.wait()?, call.result()?), (State::Completed, (job, 1)));
    Ok(())
}

fn each_failure_is_a_jobs_and_fails_alone(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(2)])?;
    let bystander = gated(&pool, &bed.path("gate"), Needs::new())?;
    let misbehave = task!([log = bed.path("runs")], |_, n: u32| {
        let mut log = fs::File::options().create(true).append(true).open(&log)?;
        std::io::Write::write_all(&mut log, b"x")?;
        eprintln!("last words of {n}");
        match n {
            10 => bail!("no luck"),
            20 => panic!("broken"),
            30 => std::process::exit(7),
            // The first only makes the standard library give up its own handler.
            40 => raise(Signal::SIGSEGV).and(raise(Signal::SIGSEGV))?,
            _ => {}
        }
        Ok(n)
    });
    let results: Vec<_> = pool.map(0..50, misbehave, Needs::new())?.results().collect();
    for (n, result) in (0..).zip(&results) {
        match (n, result.as_ref().map_err(|error| error.failure().unwrap())) {
            (10, Err(Failure::Task { chain, .. })) => assert_eq!(chain, &["no luck"]),
            (20, Err(Failure::Panic { message, location, .. })) => {
                assert!(message == "broken" && location.as_ref().unwrap().contains("calls.rs"));
            }
            (30, Err(Failure::Exit { code: 7, .. })) => {}
            (40, Err(Failure::Signal { signal: 11, .. })) => {}
            (10 | 20 | 30 | 40, other) => panic!("{n}: {other:?}"),
            (_, value) => assert_eq!(value, Ok(&n)),
        }
    }
    assert_eq!(fs::read(bed.path("runs"))?.len(), 50, "a crash made other calls run twice");

    fs::write(bed.path("gate"), "")?;
    let (job, attempt) = bystander.result()?;
    assert_eq!(attempt, 1);
    let message = results[40].as_ref().unwrap_err().to_string();
    let log = bed.attach::<()>(job)?.paths()?.stderr;
    for part in [&job.to_string(), "SIGSEGV", log.to_str().unwrap(), "last words of 40"] {
        assert!(message.contains(part), "{part} is not in: {message}");
    }
    Ok(())
}

fn an_exit_code_means_what_it_does_in_a_job(bed: &Bed) -> Result<()> {
    // This is how a shell reports that its child has aborted.
    let abort = || -> sendoff::Task<()> {
        task!(|_| {
            let _ = std::panic::catch_unwind(|| panic!("broken"));
            std::process::exit(134)
        })
    };
    let call = open(bed, [single(1)])?.submit(abort(), Needs::new())?.result();
    for result in [bed.with(Options::new()).submit(abort())?.result(), call] {
        let error = result.unwrap_err();
        assert!(matches!(error.failure(), Some(Failure::Panic { .. })), "{error}");
    }
    Ok(())
}

/// A capture that counts how often its process has decoded it.
#[derive(Serialize)]
struct Counted(u32);

impl<'de> Deserialize<'de> for Counted {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        static DECODED: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(1);
        u32::deserialize(deserializer)?;
        Ok(Self(DECODED.fetch_add(1, std::sync::atomic::Ordering::SeqCst)))
    }
}

fn a_map_is_ordered_and_its_captures_are_decoded_once(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(2)])?;
    let (counted, gate) = (Counted(0), bed.path("gate"));
    let square = task!([counted, gate], |_, n: u64| {
        let counted: &Counted = &counted;
        until("the gate opens", || n != 4000 || gate.exists());
        Ok((n * n, counted.0))
    });
    let calls = pool.map(0..5000, square, Needs::new())?;
    let mut results = calls.results();
    for n in 0..5000 {
        if n == 4000 {
            assert_eq!(calls.wait_timeout(Duration::ZERO)?, None);
            fs::write(bed.path("gate"), "")?;
        }
        assert_eq!(results.next().unwrap()?, (n * n, 1));
    }
    assert_eq!((calls.len(), calls.wait()?), (5000, State::Completed));
    assert!(pool.map([0_u8; 0], task!(|_, n| Ok(n)), Needs::new())?.is_empty());
    Ok(())
}

fn calls_share_a_worker_within_its_cpus_and_memory(bed: &Bed) -> Result<()> {
    // Flux does not schedule memory, but the pool still shares it out.
    let lenient = bed.with(Options::new().ignore_unsupported(true));
    let pool = open(&lenient, [single(3).memory(Memory::mib(1000))])?;
    let (first, second) = (bed.path("first"), bed.path("second"));
    let calls = [2, 1, 1].map(|cpus| gated(&pool, &first, Needs::new().cpus(cpus)));
    await_calls(&pool, 2, 1);
    let worker = &pool.status()?.workers[0];
    assert_eq!((worker.cpus, worker.gpus, worker.memory), (3, 0, Some(Memory::mib(1000))));
    fs::write(first, "")?;
    calls.into_iter().try_for_each(|call| call?.result().map(drop))?;

    // The large call keeps its place: the last would fit, but would starve it.
    let needs = [400, 400, 700, 100].map(|mib| Needs::new().memory(Memory::mib(mib)));
    let calls = needs.map(|needs| gated(&pool, &second, needs));
    await_calls(&pool, 2, 2);
    fs::write(second, "")?;
    Ok(calls.into_iter().try_for_each(|call| call?.result().map(drop))?)
}

fn each_call_sees_only_its_own_gpus(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(3).gpus(2)])?;
    let meet = |gpus: u32, others: usize| {
        let call = task!([room = bed.path("room"), gpus, others], |_| {
            fs::create_dir_all(room.join(std::process::id().to_string()))?;
            until("the others run too", || fs::read_dir(&room).unwrap().count() > others);
            let visible = std::env::var("CUDA_VISIBLE_DEVICES")?;
            Ok(visible.split_terminator(',').map(String::from).collect::<BTreeSet<_>>())
        });
        pool.submit(call, Needs::new().gpus(gpus))
    };
    let calls = [meet(0, 2)?, meet(1, 2)?, meet(1, 2)?];
    let [none, one, other] = [calls[0].result()?, calls[1].result()?, calls[2].result()?];
    assert_eq!([none.len(), one.len(), other.len()], [0, 1, 1]);
    assert!(one.is_disjoint(&other));
    assert_eq!(meet(2, 0)?.result()?, &one | &other);
    Ok(())
}

fn a_cancelled_call_ends_and_stays_ended(bed: &Bed) -> Result<()> {
    let pool = open(&bed.with(Options::new().retries(2)), [single(1)])?;
    let pid_file = bed.path("pid");
    let forever = task!([pid_file = pid_file.clone()], |_| {
        fs::write(pid_file, "")?;
        std::thread::sleep(PATIENCE);
        Ok(())
    });
    let running = pool.submit(forever, Needs::new())?;
    let touch = task!([mark = bed.path("ran")], |_, _: u8| Ok(fs::write(&mark, "")?));
    let waiting = pool.map(0..3, touch, Needs::new())?;
    until("the first call runs", || pid_file.exists());
    let worker = pool.status()?.workers[0].job;

    waiting.cancel()?;
    assert_eq!(waiting.wait()?, State::Cancelled);
    running.cancel()?;
    assert_eq!(running.result().unwrap_err().failure(), Some(&Failure::Cancelled));
    assert_eq!(worker_for(&pool, Needs::new())?, worker);
    assert!(!bed.path("ran").exists());
    await_calls(&pool, 0, 0);

    let third_time = task!(|ctx| if ctx.attempt() < 3 { bail!("not yet") } else { Ok(()) });
    let finished = pool.submit(third_time, Needs::new())?;
    finished.result()?;
    finished.cancel()?;
    assert_eq!(finished.wait()?, State::Completed);
    Ok(())
}

fn no_call_is_stuck_behind_a_slow_one(bed: &Bed) -> Result<()> {
    let pool = open(bed, [single(2)])?;
    // Quick calls travel in batches, and one of them here waits for the very next.
    let work = task!([mark = bed.path("mark")], |ctx, n: u32| {
        match n {
            1500 => until("the next call has run", || mark.exists()),
            1501 => fs::write(&mark, "")?,
            _ => {}
        }
        Ok(ctx.attempt())
    });
    let attempts =
        pool.map(0..3000, work, Needs::new())?.results().collect::<Result<HashSet<_>, _>>()?;
    assert_eq!(attempts, [1].into());
    Ok(())
}

/// On a file server, each opening would be a round trip.
#[test]
fn a_warm_worker_does_not_open_its_log_for_a_call() -> Result<()> {
    let bed = Bed::new("local");
    let pool = open(&bed, [single(1)])?;
    let worker = bed.attach::<()>(worker_for(&pool, Needs::new())?)?;
    let watch = Inotify::init(InitFlags::IN_NONBLOCK)?;
    watch.add_watch(&worker.paths()?.stderr, AddWatchFlags::IN_OPEN)?;
    worker_for(&pool, Needs::new())?;
    assert_eq!(watch.read_events().err(), Some(Errno::EAGAIN));
    Ok(())
}

#[test]
fn what_cannot_run_is_refused_at_once() -> Result<()> {
    let bed = Bed::new("local");
    let minute = Duration::from_secs(60);
    let pool = open(&bed, [single(2).options(Options::new().timeout(minute))])?;
    let nothing = || task!(|_| Ok(()));
    for (needs, words) in [
        (Needs::new().cpus(3), "no profile covers"),
        (Needs::new().gpus(1), "no profile covers"),
        (Needs::new().label("fast"), "no profile covers"),
        (Needs::new().duration(minute * 2), "longer than any worker"),
    ] {
        let error = pool.submit(nothing(), needs.clone()).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error}");
        assert!(pool.map([1], task!(|_, n| Ok(n)), needs).is_err());
    }
    assert!(pool.submit(nothing().key("k"), Needs::new()).unwrap_err().to_string().contains("key"));
    let huge = serde_bytes::ByteBuf::from(vec![0; 256 << 20]);
    let error = pool.submit(task!([huge], |_| Ok(huge.len())), Needs::new()).unwrap_err();
    assert!(error.to_string().contains("256 MiB"), "{error}");
    let error = open(&bed, [])?.submit(nothing(), Needs::new()).unwrap_err();
    assert!(error.to_string().contains("no profiles"), "{error}");
    assert_eq!((pool.status()?.waiting, bed.jobs().count()), (0, 0));
    Ok(())
}

#[test]
fn the_inline_executors_workers_are_local_jobs() -> Result<()> {
    let bed = Bed::new("inline");
    let pool = open(&bed, [WorkerProfile::new("any")])?;
    let worker = Executor::attach::<()>(&bed, worker_for(&pool, Needs::new())?)?;
    assert_eq!(worker.info()?.executor, "local");
    Ok(())
}
