//! The throwaway cluster as its administrator sees it, and the campaign's processes on it.

use std::{
    fs,
    os::unix::ffi::OsStrExt,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use sendoff_integration::{setting, until};

use crate::ledger::{Launch, Ledger};

/// The submitter has the campaign's folder in this variable, and so has all that descends from it.
pub const MARK: &str = "SENDOFF_IT_CAMPAIGN";

/// What one of Slurm's real commands printed on both streams, if it succeeded.
pub fn attempt(words: &[&str]) -> Option<String> {
    let output = Command::new(words[0]).args(&words[1..]).output().ok()?;
    let text = [output.stdout, output.stderr].concat();
    output.status.success().then(|| String::from_utf8_lossy(&text).trim().to_owned())
}

/// The job's current launch, or its next if it waits.
pub fn launch_of(id: &str) -> Option<Launch> {
    let row = attempt(&["squeue", "-h", "-t", "all", "-j", id, "-O", "RestartCnt"])?;
    Some(Launch { id: id.to_owned(), restarts: row.parse().ok()? })
}

pub fn is_marked(ledger: &Ledger, pid: u32) -> bool {
    let wanted = [MARK.as_bytes(), b"=", ledger.dir.as_os_str().as_bytes()].concat();
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    environment.split(|byte| *byte == 0).any(|entry| entry == wanted)
}

/// When a process began, in ticks. Pids come round again many times in one campaign.
pub fn birth(pid: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()
}

/// The campaign's processes, each with its command line.
pub fn processes(ledger: &Ledger) -> Result<Vec<String>> {
    let pids =
        fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let describe = |pid: u32| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        format!("process {pid}: {}", words.replace('\0', " "))
    };
    Ok(pids.filter(|pid| is_marked(ledger, *pid)).map(describe).collect())
}

pub fn send(pid: u32, signal: Signal) -> bool {
    kill(Pid::from_raw(pid.cast_signed()), signal).is_ok()
}

/// Whether the node has received the job's script. `id` is the job's own, also in an array.
pub fn has_script(node: &str, id: &str) -> Result<bool> {
    Ok(Path::new(&Daemon::cluster()?).join(format!("spool/{node}/job{id:0>5}")).exists())
}

/// The controller, or a node's slurmd.
pub struct Daemon<'a>(pub Option<&'a str>);

impl Daemon<'_> {
    fn cluster() -> Result<String> {
        setting("CLUSTER").context("the campaign needs the throwaway cluster")
    }

    pub fn stop(&self, signal: Signal) -> Result<()> {
        let name = self.0.map_or("slurmctld".into(), |node| format!("slurmd-{node}"));
        let file = Path::new(&Self::cluster()?).join(format!("run/{name}.pid"));
        let pid: u32 = fs::read_to_string(file)?.trim().parse()?;
        ensure!(send(pid, signal), "{name} does not run");
        // A zombie has no program.
        until(&format!("{name} has ended"), || fs::read_link(format!("/proc/{pid}/exe")).is_err());
        Ok(())
    }

    pub fn start(&self) -> Result<()> {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("cluster");
        let mut start = Command::new(script);
        start.args(["start", &Self::cluster()?, self.0.unwrap_or("slurmctld")]);
        ensure!(start.stdin(Stdio::null()).status()?.success(), "{start:?} failed");
        Ok(())
    }
}
