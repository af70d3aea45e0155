//! Running programs, and finding and ending the processes that they leave.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::kill;
pub use nix::{sys::signal::Signal, unistd::Pid};

/// The standard output of a command that must succeed, without the space around it.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed ({}): {}", output.status, said.trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Sends a signal to a process that may have ended already.
pub(crate) fn send(pid: Pid, signal: Signal) {
    // To kill(2), a number below 1 means a whole group.
    if pid.as_raw() > 0 {
        let _ = kill(pid, signal);
    }
}

/// Sends SIGTERM to a process and to all that descend from it.
pub fn terminate_tree(pid: Pid) {
    let children = children(pid);
    send(pid, Signal::SIGTERM);
    children.into_iter().for_each(terminate_tree);
}

/// Kills a process and all that descend from it.
pub fn kill_tree(pid: Pid) {
    // It is stopped first, so that it starts no more children.
    send(pid, Signal::SIGSTOP);
    children(pid).into_iter().for_each(kill_tree);
    send(pid, Signal::SIGKILL);
}

/// A field of `/proc/PID/status`.
pub(crate) fn status_field(pid: Pid, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.map(|value| value.trim().to_owned())
}

/// The processes that have this value in a field of their status.
pub(crate) fn find(field: &str, value: &str) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let matches = |pid: &Pid| status_field(*pid, field).is_some_and(|own| own == value);
    pids.map(Pid::from_raw).filter(matches).collect()
}

fn children(pid: Pid) -> Vec<Pid> {
    find("PPid", &pid.to_string())
}

pub(crate) fn open_files(pid: Pid) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    entries.filter_map(|entry| fs::read_link(entry.path()).ok())
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader},
        process::Stdio,
    };

    use super::*;

    #[test]
    fn ending_a_tree_reaches_a_grandchild() -> Result<()> {
        for end in [terminate_tree, kill_tree] {
            let script = "(sh -c 'echo up; sleep 60; echo survived'; true); true";
            let mut shell =
                Command::new("sh").args(["-c", script]).stdout(Stdio::piped()).spawn()?;
            let mut lines = BufReader::new(shell.stdout.take().unwrap()).lines();
            assert_eq!(lines.next().transpose()?.as_deref(), Some("up"));
            end(Pid::from_raw(shell.id().cast_signed()));
            assert_eq!(lines.next().transpose()?, None);
            assert!(!shell.wait()?.success());
        }
        Ok(())
    }
}
