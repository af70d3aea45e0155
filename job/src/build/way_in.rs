//! How to start this program again, so that it reaches `init`.

use std::{cell::OnceCell, sync::OnceLock};

use sendoff_store::{Result, err};

/// Selects the doctest in a binary of merged doctests.
const DOCTEST_VARIABLE: &str = "RUSTDOC_DOCTEST_RUN_NB_TEST";

/// The arguments that lead to an `init` call; those of this thread, if it made one.
static FIRST_WAY_IN: OnceLock<Vec<String>> = OnceLock::new();
thread_local! {
    static OWN_WAY_IN: OnceCell<Vec<String>> = const { OnceCell::new() };
}

/// Notes that `init` was called. libtest names each test's thread after the test.
pub(super) fn note() {
    let args: Vec<String> = match std::thread::current().name() {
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
    args.ok_or_else(|| {
        err!("sendoff::init() was not called; make it the first line of main, of the test or of the doctest")
    })
}

/// The variables that lead this program to `init`.
pub(super) fn variables() -> Vec<(String, String)> {
    let env = std::env::var(DOCTEST_VARIABLE).map(|number| (DOCTEST_VARIABLE.to_owned(), number));
    env.into_iter().collect()
}
