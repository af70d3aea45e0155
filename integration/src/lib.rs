//! What the conformance suite and the cluster tests share.

mod lost_launches;
pub mod many;
mod node;
pub mod pool;
pub mod probe;
pub mod story;
pub mod submitter;
pub mod witness;

use std::{
    ops::Deref,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

pub use lost_launches::expose_lost_launches;
pub use node::{Nodes, as_administrator, cluster, on_second_login, slurm};
use sendoff::{Executor, Options};

/// How long a test waits for anything. A busy cluster is slow, and a passing test never waits it out.
pub const PATIENCE: Duration = Duration::from_secs(240);

/// Polls until `condition` gives a value, and fails the test if it never does.
#[track_caller]
pub fn until_some<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        sleep((began.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(250)));
    }
}

/// Polls until `condition` holds, and fails the test if it never does.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    until_some(what, || condition().then_some(()));
}

/// A setting that `integration/run` exports as `SENDOFF_IT_<name>`.
pub fn setting(name: &str) -> Option<String> {
    std::env::var(format!("SENDOFF_IT_{name}")).ok().filter(|value| !value.is_empty())
}

/// One test's executor, with a folder of its own. It cancels its jobs when it is dropped.
pub struct Bed {
    executor: Executor,
    dir: PathBuf,
    temporary: Option<tempfile::TempDir>,
    /// Dropping it tells the watchdog that the test is over.
    _running: std::sync::mpsc::Sender<()>,
}

impl Bed {
    /// Calls `sendoff::init`, so it must be the first thing that a test does.
    pub fn new(back_end: &str) -> Self {
        sendoff::init();
        let test = std::thread::current().name().unwrap_or("main").replace("::", ".");
        let (dir, temporary) = match (back_end, setting("FOLDER")) {
            ("local" | "inline", _) => {
                let temporary = tempfile::Builder::new().prefix("sendoff-test-").tempdir().unwrap();
                (temporary.path().to_owned(), Some(temporary))
            }
            ("flux", _) if setting("FLUX").is_none() => {
                panic!(
                    "this test needs a Flux instance; start it with integration/run, with flux on PATH"
                )
            }
            ("gridengine" | "pbs", _) if setting("QSUB").as_deref() != Some(back_end) => {
                panic!("this test needs its scheduler; start it with integration/run --{back_end}")
            }
            ("flux", Some(shared)) => {
                (folder_in(Path::new(&shared), &format!("flux.{test}")), None)
            }
            (_, Some(shared)) => (folder_in(Path::new(&shared), &test), None),
            (_, None) => panic!("this test needs a cluster; start it with integration/run"),
        };
        // Tests mostly sleep, so many share a small machine.
        let mut options = Options::new().cwd(&dir).env("SENDOFF_LOCAL_CPUS", "16");
        if back_end == "flux" {
            // A pool's workers share out their memory, which Flux cannot reserve.
            options = options.ignore_unsupported(true);
        }
        if back_end == "gridengine" {
            options = options.parallel_environment("smp").multi_node_environment("spread");
            options = options.gpu_resource("gpu").memory_resource("mem_free");
        }
        if back_end == "slurm" {
            options = setting("PARTITION").into_iter().fold(options, Options::partition);
            options = setting("ACCOUNT").into_iter().fold(options, Options::account);
        }
        let executor = Executor::named(back_end, dir.join("logs")).unwrap().with(options);
        Self { _running: watchdog(test, executor.clone()), executor, dir, temporary }
    }

    /// A path that the test and its jobs share, and which is the jobs' directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }
}

/// A test's folder in a run's. All share one folder of snapshots.
fn folder_in(shared: &Path, test: &str) -> PathBuf {
    let dir = shared.join(test);
    // Only the jobs' folder is on a file server, since the tests' own signs must show at once.
    let root = setting("SHARED").map_or(shared.to_owned(), PathBuf::from);
    let logs = root.join(test).join("logs");
    [&dir, &logs, &root.join("bin")].iter().try_for_each(std::fs::create_dir_all).unwrap();
    std::os::unix::fs::symlink("../../bin", logs.join("bin")).unwrap();
    if root != shared {
        std::os::unix::fs::symlink(logs, dir.join("logs")).unwrap();
    }
    dir
}

/// Cancels the jobs of a test that is stuck, which ends its waits and so fails it.
fn watchdog(test: String, executor: Executor) -> std::sync::mpsc::Sender<()> {
    let (running, over) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let is_stuck = |patience| {
            over.recv_timeout(patience) == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
        };
        // Under Slurm's rate limit, an item of a larger trial takes two seconds to start.
        let items = setting("ITEMS").and_then(|items| items.parse().ok()).unwrap_or(0);
        if is_stuck(2 * PATIENCE + Duration::from_secs(3) * items) {
            cancel_all(&executor);
            if is_stuck(PATIENCE / 4) {
                eprintln!("{test} does not end");
                std::process::exit(101);
            }
        }
    });
    running
}

fn cancel_all(executor: &Executor) {
    executor.jobs().flatten().for_each(|job| drop(job.cancel()));
}

impl Deref for Bed {
    type Target = Executor;

    fn deref(&self) -> &Executor {
        &self.executor
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        cancel_all(&self.executor);
        if std::thread::panicking() {
            eprintln!("the test's files are in {}", self.dir.display());
            let _ = self.temporary.take().map(tempfile::TempDir::keep);
        }
    }
}

/// The path of the program `submitter`: the copy that `integration/run` has made, or cargo's.
#[macro_export]
macro_rules! submitter_path {
    () => {
        $crate::setting("SUBMITTER").map_or(env!("CARGO_BIN_EXE_submitter"), |path| path.leak())
    };
}

/// Makes each function, which takes a [`Bed`], a test on every back end.
///
/// Those that need a scheduler are ignored, and `integration/run` runs them.
#[macro_export]
macro_rules! on_every_back_end {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn local() -> anyhow::Result<()> {
                super::$test(&$crate::Bed::new("local"))
            }

            #[test]
            #[ignore = "needs Slurm: run integration/run"]
            fn slurm() -> anyhow::Result<()> {
                let bed = $crate::Bed::new("slurm");
                let witness = $crate::witness::Witness::start(&bed);
                super::$test(&bed)?;
                witness.map_or(Ok(()), |witness| witness.compare(&bed))
            }

            #[test]
            #[ignore = "needs Flux: run integration/run with flux on PATH"]
            fn flux() -> anyhow::Result<()> {
                super::$test(&$crate::Bed::new("flux"))
            }

            $crate::qsub_tests!($test);
        }
    )*};
}

/// The tests that run a function of the module above on PBS and on Grid Engine.
#[macro_export]
macro_rules! qsub_tests {
    ($test:ident) => {
        $crate::qsub_tests!($test, gridengine);
        $crate::qsub_tests!($test, pbs);
    };
    ($test:ident, $scheduler:ident) => {
        #[test]
        #[ignore = "needs its scheduler: run integration/run --gridengine or --pbs"]
        fn $scheduler() -> anyhow::Result<()> {
            super::$test(&$crate::Bed::new(stringify!($scheduler)))
        }
    };
}

/// Makes each function a test that `integration/run` runs.
#[macro_export]
macro_rules! on_slurm {
    ($(fn $test:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs Slurm: run integration/run"]
        fn $test() -> anyhow::Result<()> $body
    )*};
}
