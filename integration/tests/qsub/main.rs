//! What is particular to PBS and Grid Engine, on the cluster of `integration/qsub/cluster`.

/// Makes each function, which takes a `Bed`, a test on both schedulers, or on the one that is named after it.
macro_rules! on_qsub {
    ($($test:ident $(on $scheduler:ident)?),* $(,)?) => {$(
        mod $test {
            sendoff_integration::qsub_tests!($test $(, $scheduler)?);
        }
    )*};
}

mod interruptions;
mod submission;

/// What one of the scheduler's commands prints, if it succeeds.
fn say(words: &[&str]) -> String {
    sendoff_integration::submitter::output(std::process::Command::new(words[0]).args(&words[1..]))
}
