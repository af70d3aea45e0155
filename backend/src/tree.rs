//! The processes below this one: finding, signalling, killing and weighing them.
//!
//! The job monitors of a local queue and all below them are left out, so a job may submit a local job and then end.

#![allow(clippy::disallowed_methods, reason = "it reads only /proc")]

use std::{
    collections::{HashMap, HashSet},
    fs,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};
use rustix::{
    io::retry_on_intr,
    process::{WaitId, WaitIdOptions, WaitOptions, wait, waitid},
};
use sendoff_store::Stat;

use crate::{
    LOCAL_ROLE, ROLE_MARKER,
    program::{ALARM_ROLE, MONITOR_ROLE},
};

/// A process that is stuck in the kernel outlasts SIGKILL, and must not hold up its killer.
const KILL_DEADLINE: Duration = Duration::from_secs(5);
/// How long one scan waits for new processes to show whether they are job monitors.
const EXEC_WAIT: Duration = Duration::from_millis(200);
/// A process that is older than this, in seconds, is not on its way to `exec`.
const EXEC_AGE: f64 = 2.0;

/// Makes this process the parent of any descendant that loses its own.
pub fn adopt_orphans() {
    let _ = nix::sys::prctl::set_child_subreaper(true);
}

/// The living descendants, parents before their children.
pub fn descendants() -> Vec<u32> {
    described().iter().map(|process| process.pid).collect()
}

/// The same, each with what `/proc` says of it.
pub fn described() -> Vec<Stat> {
    own(EXEC_WAIT)
}

/// Sends `signal` to every descendant. Real-time signals are not sent.
pub fn signal_all(signal: i32) {
    if let Ok(signal) = Signal::try_from(signal) {
        descendants().into_iter().for_each(|pid| send(pid, signal));
    }
}

/// Kills every descendant, and reaps every child: take the exit statuses that matter first.
pub fn kill_all() {
    let reap_all = || while reap(false).is_some() {};
    kill_each(|| {
        reap_all();
        if has_children() { descendants() } else { Vec::new() }
    });
    reap_all();
}

/// The anonymous and shared memory that the descendants have in RAM.
pub fn resident_bytes() -> u64 {
    resident_bytes_of(&own(Duration::ZERO))
}

pub fn resident_bytes_of(processes: &[Stat]) -> u64 {
    resident(processes).iter().map(|(_, bytes)| bytes).sum()
}

/// The child that, with its own descendants, has the most memory in RAM.
pub fn largest_of(children: &[u32]) -> Option<u32> {
    let processes = resident(&own(Duration::ZERO));
    children.iter().copied().max_by_key(|child| {
        let mut family = HashSet::from([*child]);
        let own = processes.iter().filter(|(process, _)| {
            process.pid == *child || family.contains(&process.parent) && family.insert(process.pid)
        });
        own.map(|(_, bytes)| bytes).sum::<u64>()
    })
}

fn resident(processes: &[Stat]) -> Vec<(Stat, u64)> {
    // Proportional sizes are slow to read, but do not count a forked child's pages twice.
    let are_several = processes.len() > 1;
    let shares =
        |pid| are_several.then(|| bytes(pid, "smaps_rollup", ["Pss_Anon:", "Pss_Shmem:"]))?;
    let size = |pid| shares(pid).or_else(|| bytes(pid, "status", ["RssAnon:", "RssShmem:"]));
    processes.iter().map(|process| (*process, size(process.pid).unwrap_or(0))).collect()
}

fn bytes(pid: u32, file: &str, fields: [&str; 2]) -> Option<u64> {
    let text = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let kib = |field| {
        text.lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok())
    };
    fields.into_iter().map(|field| kib(field).map(|kib: u64| kib * 1024)).sum()
}

pub fn send(pid: u32, signal: Signal) {
    // Zero and negative numbers stand for groups of processes.
    if let Ok(pid @ 1..) = i32::try_from(pid) {
        let _ = kill(Pid::from_raw(pid), signal);
    }
}

/// Signals the process group that `pid` leads, and says whether there is such a group.
pub fn send_to_group(pid: u32, signal: Option<Signal>) -> bool {
    matches!(i32::try_from(pid), Ok(pid @ 2..) if killpg(Pid::from_raw(pid), signal).is_ok())
}

/// Reaps the next child that has ended. With `block`, `None` means that there is no child.
pub fn reap(block: bool) -> Option<(u32, ExitStatus)> {
    // nix's `waitpid` reaps a child that a real-time signal killed, and does not say which it was.
    let options = if block { WaitOptions::empty() } else { WaitOptions::NOHANG };
    let (pid, status) = retry_on_intr(|| wait(options)).ok()??;
    Some((pid.as_raw_nonzero().get() as u32, ExitStatus::from_raw(status.as_raw())))
}

/// The code that a shell would give: the process's own, or 128 plus the signal that killed it.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

/// Asks the kernel, which is much quicker than a scan of `/proc`.
pub fn has_children() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    retry_on_intr(|| waitid(WaitId::All, options)).is_ok()
}

fn kill_each(mut remaining: impl FnMut() -> Vec<u32>) {
    let deadline = Instant::now() + KILL_DEADLINE;
    let mut pause = Duration::from_micros(200);
    loop {
        let pids = remaining();
        pids.iter().for_each(|pid| send(*pid, Signal::SIGKILL));
        if pids.is_empty() || Instant::now() > deadline {
            return;
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

/// Kills a job that has lost its monitor: whatever has `variable` (`NAME=VALUE`) in its
/// environment, whatever shares the monitor's session with those, and their descendants.
pub(crate) fn kill_strays(variable: &str, monitor: u32) {
    let has_variable = |process: &&Stat| {
        let environment = fs::read(format!("/proc/{}/environ", process.pid)).unwrap_or_default();
        environment.split(|byte| *byte == 0).any(|entry| entry == variable.as_bytes())
    };
    let mut known = HashSet::new();
    kill_each(|| {
        let all = everyone();
        // A dying process has no environment, so each is remembered until it has gone.
        known.extend(all.iter().filter(has_variable).map(identity));
        let is_known = |process: &Stat| known.contains(&identity(process));
        // Only a known member proves that the session's number has not been reused.
        let has_session = all.iter().any(|process| process.session == monitor && is_known(process));
        let is_stray =
            |process: &Stat| is_known(process) || (has_session && process.session == monitor);
        let strays = subtrees(&all, is_stray, EXEC_WAIT);
        known.extend(strays.iter().map(identity));
        strays.iter().map(|process| process.pid).filter(|pid| *pid != std::process::id()).collect()
    });
}

fn identity(process: &Stat) -> (u32, u64) {
    (process.pid, process.started)
}

fn command_line(process: &Stat) -> Vec<u8> {
    fs::read(format!("/proc/{}/cmdline", process.pid)).unwrap_or_default()
}

/// The words after [`ROLE_MARKER`] in the process's command line, if there are any.
pub(crate) fn role_of(process: &Stat) -> Vec<String> {
    role_in(&command_line(process))
}

/// True if the process belongs to a local queue, and not to the job that happened to start it.
/// It is `None` for what may be such a process before its `exec` is complete.
fn is_detached(process: &Stat) -> Option<bool> {
    const EXITING: u64 = 0x4;
    let leads = process.session == process.pid;
    let is_starting = if process.is_fork() {
        // posix_spawn blocks every signal until after it has made the session.
        leads || process.blocked.count_ones() >= 28
    } else if leads && let line @ [_, ..] = &command_line(process)[..] {
        let is_ours = |role: &str| role == MONITOR_ROLE || role == ALARM_ROLE;
        let words = role_in(line);
        return Some(matches!(&words[..], [kind, role, ..] if kind == LOCAL_ROLE && is_ours(role)));
    } else {
        leads
    };
    let is_young = || uptime().is_some_and(|now| now - process.started as f64 / 100.0 < EXEC_AGE);
    if is_starting && process.flags & EXITING == 0 && is_young() { None } else { Some(false) }
}

fn role_in(command_line: &[u8]) -> Vec<String> {
    let words = command_line.strip_suffix(&[0]).unwrap_or(command_line).split(|byte| *byte == 0);
    let role = words.skip_while(|word| *word != ROLE_MARKER.as_bytes()).skip(1);
    role.map(|word| String::from_utf8_lossy(word).into_owned()).collect()
}

fn uptime() -> Option<f64> {
    fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()
}

pub fn everyone() -> Vec<Stat> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Stat::of(entry.file_name().to_str()?.parse().ok()?)).collect()
}

fn own(patience: Duration) -> Vec<Stat> {
    let me = std::process::id();
    subtrees(&everyone(), |process| process.parent == me, patience)
}

/// The descendants that play `role`, and then the same with everything below them.
pub(crate) fn playing(role: &[String]) -> (Vec<Stat>, Vec<Stat>) {
    let all = own(EXEC_WAIT);
    let players: Vec<Stat> =
        all.iter().filter(|process| role_of(process) == role).copied().collect();
    let is_player = |process: &Stat| players.iter().any(|player| player.pid == process.pid);
    let whole = subtrees(&all, is_player, Duration::ZERO);
    (players, whole)
}

/// The roots and all below them, without job monitors. With no patience, a doubtful process is left out.
fn subtrees(all: &[Stat], is_root: impl Fn(&Stat) -> bool, patience: Duration) -> Vec<Stat> {
    let deadline = Instant::now() + patience;
    let belongs = |mut process: Stat| loop {
        match is_detached(&process) {
            Some(is_detached) => return !is_detached,
            None if Instant::now() >= deadline => return !patience.is_zero(),
            None => thread::sleep(Duration::from_millis(1)),
        }
        match Stat::of(process.pid) {
            Some(now) => process = now,
            None => return true,
        }
    };
    let mut children: HashMap<u32, Vec<Stat>> = HashMap::new();
    let mut waiting = Vec::new();
    for process in all {
        if is_root(process) { &mut waiting } else { children.entry(process.parent).or_default() }
            .push(*process);
    }
    let mut found = Vec::new();
    while let Some(process) = waiting.pop() {
        if belongs(process) {
            waiting.extend(children.remove(&process.pid).unwrap_or_default());
            found.push(process);
        }
    }
    found
}
