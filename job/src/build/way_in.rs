//! How to start this program again, so that it reaches `init`.

use std::{
    cell::OnceCell,
    process::Command,
    sync::{LazyLock, OnceLock},
    thread,
};

use sendoff_store::{Error, Result, err};

/// Selects the doctest in a binary of merged doctests.
const DOCTEST_VARIABLE: &str = "RUSTDOC_DOCTEST_RUN_NB_TEST";

const LISTING_VARIABLE: &str = "SENDOFF_LISTING_TESTS";

/// The arguments that lead to an `init` call; those of this thread, if it made one.
static FIRST_WAY_IN: OnceLock<Vec<String>> = OnceLock::new();
thread_local! {
    static OWN_WAY_IN: OnceCell<Vec<String>> = const { OnceCell::new() };
}

/// Notes that `init` was called. libtest names each test's thread after the test.
pub(super) fn note() {
    // A program that is no test has been asked for its tests, and must not run again.
    if std::env::var_os(LISTING_VARIABLE).is_some() {
        std::process::exit(0);
    }
    let args: Vec<String> = match thread::current().name() {
        None | Some("main") => Vec::new(),
        Some(test) => {
            [test, "--exact", "--nocapture", "--include-ignored"].map(String::from).into()
        }
    };
    FIRST_WAY_IN.get_or_init(|| args.clone());
    OWN_WAY_IN.with(|own| drop(own.set(args)));
}

/// The arguments that lead this program to `init`.
pub fn way_in() -> Result<Vec<String>> {
    let args = OWN_WAY_IN.with(|own| own.get().or(FIRST_WAY_IN.get()).cloned());
    args.ok_or_else(not_called)
}

fn not_called() -> Error {
    err!(
        "sendoff::init() was not called; make it the first line of main, of the test or of the doctest"
    )
}

/// Fails unless `init` has been called. A test has to call it itself, since under cargo test it
/// would otherwise pass or fail by which tests have run before it.
pub fn check_init() -> Result<()> {
    let is_among_tests = !way_in()?.is_empty();
    let has_called = OWN_WAY_IN.with(|own| own.get().is_some());
    match is_among_tests && !has_called && thread::current().name().is_some_and(is_a_test) {
        true => Err(not_called()),
        false => Ok(()),
    }
}

/// Only libtest can tell a test's thread from one that a test has started and named.
fn is_a_test(name: &str) -> bool {
    static LISTING: LazyLock<String> = LazyLock::new(|| {
        let listed = Command::new("/proc/self/exe")
            .args(["--list", "--format=terse"])
            .env(LISTING_VARIABLE, "1")
            .output();
        listed.map(|listed| String::from_utf8_lossy(&listed.stdout).into()).unwrap_or_default()
    });
    name != "main" && LISTING.lines().any(|line| line.strip_suffix(": test") == Some(name))
}

/// The variables that lead this program to `init`.
pub(super) fn variables() -> Vec<(String, String)> {
    let env = std::env::var(DOCTEST_VARIABLE).map(|number| (DOCTEST_VARIABLE.to_owned(), number));
    env.into_iter().collect()
}
