//! Each way in which a job fails has its own `Failure`, and a message that leads to the cause.

use std::{fs, hint::black_box, thread::sleep, time::Duration};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill, raise},
    unistd::getppid,
};
use sendoff::{ErrorKind, Failure, Job, Options, State, task};
use sendoff_integration::{
    Bed, on_every_back_end,
    probe::{Probe, assert_says, echo, failure_of, refusal},
};

on_every_back_end!(
    an_error_keeps_its_chain,
    a_panic_keeps_its_place,
    a_crash_is_a_signal,
    a_real_time_signal_ends_the_wait,
    an_exit_is_no_result,
    a_killed_supervisor_ends_the_wait,
    a_failed_setup_line_never_starts_the_task,
    a_missing_launcher_or_directory_is_named,
    a_failed_parent_fails_its_child,
    a_job_can_wait_for_too_long,
    a_failure_is_tried_again_if_asked,
);

fn an_error_keeps_its_chain(bed: &Bed) -> Result<()> {
    let job: Job<Vec<u8>> = bed.with(Options::new().name("reader")).submit(task!(|_| {
        (0..100).for_each(|line| eprintln!("line {line} \x1b[2J"));
        fs::read("absent").context("no input")
    }))?;
    let Failure::Task { chain, .. } = failure_of(&job) else { panic!("{:?}", job.result()) };
    assert_eq!(chain, ["no input", "No such file or directory (os error 2)"]);

    let (error, info) = (job.result().unwrap_err(), job.info()?);
    assert_eq!((error.kind(), info.state, info.attempts), (ErrorKind::Failed, State::Failed, 1));
    assert_eq!(info.failure.as_ref(), error.failure());
    let (message, log) = (error.to_string(), job.paths()?.stderr.display().to_string());
    assert_says(&message, &[&job.id().to_string(), "reader", &info.nodes[0], &log, "no input"]);
    assert!(message.ends_with("line 99 \\u{1b}[2J") && !message.contains("line 1 "), "{message}");
    Ok(())
}

fn a_panic_keeps_its_place(bed: &Bed) -> Result<()> {
    let (job, line) = (bed.submit::<()>(task!(|_| panic!("{} is too many", 3)))?, line!());
    let Failure::Panic { message, location, backtrace, .. } = failure_of(&job) else {
        panic!("{:?}", job.result())
    };
    assert_eq!(message, "3 is too many");
    assert_says(&location.unwrap(), &[&format!("{}:{line}:", file!())]);
    assert_says(&backtrace.unwrap(), &["a_panic_keeps_its_place"]);
    assert_says(&job.stderr()?, &["3 is too many"]);
    Ok(())
}

fn a_crash_is_a_signal(bed: &Bed) -> Result<()> {
    fn dive(depth: u64) -> u64 {
        if black_box(true) { dive(depth + 1) + black_box([depth; 512])[7] } else { 0 }
    }
    // Rust's handler of stack overflows takes the first, and steps aside.
    let segfault =
        bed.submit(task!(|_| Ok(raise(Signal::SIGSEGV).and(raise(Signal::SIGSEGV))?)))?;
    let illegal = bed.submit(task!(|_| Ok(raise(Signal::SIGILL)?)))?;
    let overflow = bed.submit(task!(|_| Ok(dive(0))))?;
    assert_eq!(failure_of(&segfault), Failure::Signal { signal: Signal::SIGSEGV as i32 });
    assert_says(&refusal(illegal.result()), &["SIGILL", "target-cpu"]);
    assert_says(&refusal(overflow.result()), &["SIGABRT", "overflowed its stack"]);
    Ok(())
}

fn a_real_time_signal_ends_the_wait(bed: &Bed) -> Result<()> {
    let command = bed.command(["sh", "-c", "kill -40 $$"])?;
    let closure = bed.submit(task!(|_| {
        std::process::Command::new("sh").args(["-c", "kill -40 $PPID; sleep 60"]).status()?;
        Ok(())
    }))?;
    assert_eq!(failure_of(&command), Failure::Signal { signal: 40 });
    assert_eq!(failure_of(&closure), Failure::Signal { signal: 40 });
    Ok(())
}

fn an_exit_is_no_result(bed: &Bed) -> Result<()> {
    for code in [0, 3] {
        let job = bed.submit::<()>(task!([code], |_| std::process::exit(code)))?;
        assert_eq!(failure_of(&job), Failure::Exit { code });
    }
    Ok(())
}

fn a_killed_supervisor_ends_the_wait(bed: &Bed) -> Result<()> {
    let job = bed.submit(task!(|_| {
        kill(getppid(), Signal::SIGKILL)?;
        sleep(Duration::from_secs(600));
        Ok(())
    }))?;
    assert_eq!(failure_of(&job), Failure::Signal { signal: 9 });
    Ok(())
}

fn a_failed_setup_line_never_starts_the_task(bed: &Bed) -> Result<()> {
    let probe = Probe::new(bed, "task");
    let options = Options::new().setup("true").setup("echo no such module >&2; false");
    let job = bed.with(options).submit(probe.plain())?;
    assert!(matches!(failure_of(&job), Failure::Launch { .. }));
    assert_says(&refusal(job.result()), &["setup line 2", "no such module"]);
    assert_eq!((probe.has_run(1), job.info()?.attempts), (false, 0));
    Ok(())
}

fn a_missing_launcher_or_directory_is_named(bed: &Bed) -> Result<()> {
    let launched = bed.with(Options::new().launcher(["no-such-launcher"])).submit(echo(1))?;
    fs::create_dir(bed.path("vanished"))?;
    let moved = bed.with(Options::new().cwd(bed.path("vanished")).hold(true)).submit(echo(1))?;
    fs::remove_dir(bed.path("vanished"))?;
    moved.release()?;
    for (job, word) in [(launched, "no-such-launcher"), (moved, "vanished")] {
        let Failure::Launch { message, .. } = failure_of(&job) else {
            panic!("{:?}", job.result())
        };
        assert_says(&message, &[word]);
    }
    Ok(())
}

fn a_failed_parent_fails_its_child(bed: &Bed) -> Result<()> {
    let parent = bed.command(["false"])?;
    let child = bed.with(Options::new().after(&parent)).submit(echo(1))?;
    assert_eq!(failure_of(&child), Failure::Dependency { parent: parent.id() });
    Ok(())
}

fn a_job_can_wait_for_too_long(bed: &Bed) -> Result<()> {
    let options = Options::new().begin("now+1hour").max_pending(Duration::from_secs(1));
    assert_eq!(failure_of(&bed.with(options).submit(echo(1))?), Failure::PendingTooLong);
    Ok(())
}

fn a_failure_is_tried_again_if_asked(bed: &Bed) -> Result<()> {
    let job = bed
        .with(Options::new().retries(1))
        .submit::<()>(task!(|ctx| { anyhow::bail!("attempt {}", ctx.attempt()) }))?;
    assert_eq!(failure_of(&job), Failure::Task { chain: vec!["attempt 2".into()] });
    Ok(())
}
