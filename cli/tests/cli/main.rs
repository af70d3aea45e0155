//! The command as a user sees it, on the local executor. `UPDATE_EXPECT=1` rewrites the snapshots.

mod controls;
mod experiments;
mod jobs;
mod log_bars;
mod reasons;
mod scripts;
mod streams;
mod sweeps;
mod upkeep;

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use regex_lite::Regex;
use sendoff::{Executor, Value};

const PATIENCE: Duration = Duration::from_secs(120);
/// A command that says that it runs, and ends when the file `gate` exists.
const GATED: &str = "echo attempt $SENDOFF_ATTEMPT; touch running.$SENDOFF_ATTEMPT; until [ -e gate ]; do sleep 0.05; done";

/// A user's directory. It cancels its jobs when it is dropped.
struct Desk(tempfile::TempDir);

impl Desk {
    fn new() -> Self {
        sendoff::init();
        Self(tempfile::Builder::new().prefix("sendoff-test-").tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    fn executor(&self) -> Executor {
        Executor::local(self.path("logs")).unwrap()
    }

    /// A program here, with none of the tester's own settings. It is killed if it hangs.
    fn program(&self, program: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", &PATIENCE.as_secs().to_string(), program]).env_clear();
        let programs = PathBuf::from(env!("CARGO_BIN_EXE_sendoff")).with_file_name("");
        command
            .env("PATH", format!("{}:/usr/bin:/bin", programs.display()))
            .env("HOME", self.path(""));
        command.env("SENDOFF_EXECUTOR", "local").env("SENDOFF_LOCAL_CPUS", "8").env("GATED", GATED);
        command.current_dir(self.path("")).stdin(Stdio::null());
        command
    }

    /// The JSON that a line of shell prints.
    #[track_caller]
    fn json(&self, line: &str) -> Vec<Value> {
        let output = self.program("bash").args(["-c", line]).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        let text = String::from_utf8(output.stdout).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Runs lines of shell, and gives each with its output, its errors (`!`) and its exit code.
    fn transcript(&self, lines: &str) -> String {
        let mut all = String::new();
        for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let output =
                self.program("bash").args(["-o", "pipefail", "-c", line]).output().unwrap();
            all += &format!("$ {line}\n");
            let mut said = String::from_utf8_lossy(&output.stdout).into_owned();
            let errors = String::from_utf8_lossy(&output.stderr);
            said.extend(
                errors.lines().map(|line| format!("! {line}").trim_end().to_owned() + "\n"),
            );
            all += &self.steady(&said);
            all.extend(
                output.status.code().filter(|code| *code != 0).map(|code| format!("exit {code}\n")),
            );
        }
        let newest_first: Vec<_> = self.executor().jobs().flatten().collect();
        (1..).zip(newest_first.iter().rev()).fold(all, |all, (number, job)| {
            all.replace(&job.id().to_string(), &format!("JOB{number}"))
        })
    }

    /// Replaces what differs from run to run, the widths of columns included.
    fn steady(&self, text: &str) -> String {
        let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
        let host = format!(r#"(on |nodes +|"nodes":\["){}\b"#, regex_lite::escape(&host));
        let changes = [
            (r"(\d{4}-)?\d\d-\d\d[ T]\d\d:\d\d(:[\d.]+Z?)?", "DATE"),
            (r"(?m)(^|  )(\d\.\ds|\d\ds|\dm\d\ds)\b", "${1}SPAN"),
            (r"[\d.]+ on average", "N on average"),
            (r"\d+M at most( \(\d+%\))?", "N at most"),
            (r"[\d.]+[KMG]? now", "N now"),
            (r#"("(run_time|cpu_time|peak_memory)":)[\d.e-]+"#, "${1}N"),
            (r"jobs/\w{4}/\w\w/", "jobs/../"),
            (&host, "${1}HOST"),
            (r"  +", "  "),
        ];
        let text = text.replace(self.0.path().to_str().unwrap(), ".");
        changes
            .iter()
            .fold(text, |text, (from, to)| Regex::new(from).unwrap().replace_all(&text, *to).into())
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        for job in self.executor().jobs().flatten() {
            let _ = job.cancel().and_then(|()| job.wait_timeout(PATIENCE));
        }
    }
}

#[track_caller]
fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
