//! The throwaway cluster as its administrator sees it, and the campaign's processes on it.

use std::{fs, os::unix::ffi::OsStrExt, process::Command};

use anyhow::Result;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::trace::{Launch, Trace};

/// The submitter has the campaign's folder in this variable, and so has all that descends from it.
pub const MARK: &str = "SENDOFF_IT_CAMPAIGN";

/// What one of Slurm's real commands printed on both streams, if it succeeded.
pub fn try_slurm(words: &[&str]) -> Option<String> {
    let output = Command::new(words[0]).args(&words[1..]).output().ok()?;
    let text = [output.stdout, output.stderr].concat();
    output.status.success().then(|| String::from_utf8_lossy(&text).trim().to_owned())
}

/// The job's current launch, or its next if it waits.
pub fn launch_of(id: &str) -> Option<Launch> {
    let row = try_slurm(&["squeue", "-h", "-t", "all", "-j", id, "-O", "RestartCnt"])?;
    Some(Launch { id: id.to_owned(), restarts: row.parse().ok()? })
}

pub fn is_marked(trace: &Trace, pid: u32) -> bool {
    let wanted = [MARK.as_bytes(), b"=", trace.dir.as_os_str().as_bytes()].concat();
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    environment.split(|byte| *byte == 0).any(|entry| entry == wanted)
}

/// When a process began, in ticks. Pids come round again many times in one campaign.
pub fn start_ticks(pid: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()
}

/// The campaign's processes, each with its command line.
pub fn processes(trace: &Trace) -> Result<Vec<String>> {
    let pids =
        fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let describe = |pid: u32| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        format!("process {pid}: {}", words.replace('\0', " "))
    };
    Ok(pids.filter(|pid| is_marked(trace, *pid)).map(describe).collect())
}

pub fn send(pid: u32, signal: Signal) -> bool {
    kill(Pid::from_raw(pid.cast_signed()), signal).is_ok()
}
