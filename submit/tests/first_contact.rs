//! The forms of `task!` that a newcomer writes, and a test that forgets `init`.

use std::process::Command;

use anyhow::Result;
use sendoff::{Context, Executor, task};

fn attempt(ctx: &Context) -> Result<u32> {
    Ok(ctx.attempt())
}

fn double(_: &Context, n: u32) -> Result<u32> {
    Ok(2 * n)
}

#[test]
fn a_function_no_parameter_and_a_changed_capture_all_work() -> Result<()> {
    sendoff::init();
    let folder = tempfile::tempdir()?;
    let (executor, seen) = (Executor::local(&folder)?, vec![1_u32]);
    let changing = task!([seen], |_| {
        seen.push(2);
        Ok(seen.iter().sum::<u32>())
    });
    let array =
        executor.submit_all([task!(attempt), task!(|| Ok(2)), changing, task!(move |_| Ok(4))])?;
    assert_eq!(array.results().collect::<Result<Vec<_>, _>>()?, [1, 2, 3, 4]);
    let doubled = executor.map([1, 2].iter().cloned(), task!(double))?;
    assert_eq!(doubled.results().collect::<Result<Vec<_>, _>>()?, [2, 4]);
    Ok(())
}

#[test]
fn a_thread_that_a_test_has_started_and_named_can_submit() -> Result<()> {
    sendoff::init();
    let folder = tempfile::tempdir()?;
    let path = folder.path().to_owned();
    let submit = move || Executor::local(path)?.submit(task!(attempt))?.result();
    assert_eq!(
        std::thread::Builder::new().name("helper".into()).spawn(submit)?.join().unwrap()?,
        1
    );
    Ok(())
}

#[test]
#[ignore = "it is meant to fail, and another test runs it"]
fn the_one_that_forgets_init() {
    Executor::local("never-made").unwrap();
}

#[test]
fn a_test_that_forgets_init_fails_alone_and_after_others() -> Result<()> {
    // nextest runs each test alone, and cargo test runs them in one process.
    for before in [None, Some("a_function_no_parameter_and_a_changed_capture_all_work")] {
        let mut tests = Command::new(std::env::current_exe()?);
        tests.args([
            "--exact",
            "--include-ignored",
            "--test-threads=1",
            "the_one_that_forgets_init",
        ]);
        let said = String::from_utf8(tests.args(before).output()?.stdout)?;
        assert!(
            said.contains("sendoff::init() was not called") && said.contains(" 1 failed"),
            "{said}"
        );
    }
    Ok(())
}
