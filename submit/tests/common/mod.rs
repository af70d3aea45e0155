//! What these tests share.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::Result;
use sendoff::{Executor, Job, Options};
use tempfile::TempDir;

/// How long a test waits for anything. A passing test never waits it out.
pub const PATIENCE: Duration = Duration::from_secs(120);

const CHILD: &str = "SENDOFF_TEST_CHILD";

/// Runs the calling test again, in a process where [`as_child`] gives `dir`.
pub fn child(test: &str, dir: &Path) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--nocapture"]).env(CHILD, dir);
    command
}

pub fn as_child() -> Option<PathBuf> {
    std::env::var_os(CHILD).map(Into::into)
}

pub fn test_name() -> String {
    std::thread::current().name().unwrap().to_owned()
}

pub fn local(dir: &Path) -> Executor {
    let options = Options::new().cwd(dir).env("SENDOFF_LOCAL_CPUS", "4");
    Executor::local(dir.join("logs")).unwrap().with(options)
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until no process has a path in `dir` among its arguments.
pub fn await_quiet(dir: &Path) {
    let is_at_work = |process: fs::DirEntry| {
        let words = fs::read(process.path().join("cmdline")).unwrap_or_default();
        String::from_utf8_lossy(&words).contains(dir.to_str().unwrap())
    };
    until("the job's processes are gone", || {
        !fs::read_dir("/proc").unwrap().flatten().any(is_at_work)
    });
}

pub fn files_in(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

/// A copy of the folder of that format. Each job's name says what it is.
pub fn fixture(format: u32) -> (TempDir, Executor) {
    sendoff::init();
    let dir = tempfile::tempdir().unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/format{format}"));
    for file in files_in(&source) {
        let copy = dir.path().join("logs").join(file.strip_prefix(&source).unwrap());
        fs::create_dir_all(copy.parent().unwrap())
            .and_then(|()| fs::write(copy, fs::read(file)?))
            .unwrap();
    }
    let executor = local(dir.path());
    (dir, executor)
}

pub fn job<R>(folder: &Executor, name: &str) -> Result<Job<R>> {
    Ok(folder.attach(folder.find(name)?.id())?)
}

/// The log folder of a new fixture in `$SENDOFF_FIXTURE`, and its executor for each job's name.
pub fn new_fixture() -> Result<(PathBuf, impl Fn(&str, Options) -> Executor)> {
    sendoff::init();
    let dir = PathBuf::from(std::env::var("SENDOFF_FIXTURE")?);
    Ok((dir.join("logs"), move |name: &str, options: Options| local(&dir).with(options.name(name))))
}
