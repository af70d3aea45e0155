//! The processes below this one: finding, signalling, killing and weighing them.
//!
//! Local shepherds and all below them are left out, so a job may submit a local job and then end.

use std::{
    collections::{HashMap, HashSet},
    fs, thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    sys::{
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};

use crate::{ROLE_MARKER, local};

/// A process that is stuck in the kernel outlasts SIGKILL, and must not hold up its killer.
const KILL_DEADLINE: Duration = Duration::from_secs(5);
/// How long one scan waits for new processes to show whether they are shepherds.
const EXEC_WAIT: Duration = Duration::from_millis(200);
/// A process that is older than this, in seconds, is not on its way to `exec`.
const EXEC_AGE: f64 = 2.0;

/// Makes this process the parent of any descendant that loses its own.
pub fn adopt_orphans() {
    let _ = nix::sys::prctl::set_child_subreaper(true);
}

/// The living descendants, parents before their children.
pub fn descendants() -> Vec<u32> {
    own(EXEC_WAIT).iter().map(|process| process.pid).collect()
}

/// Sends `signal` to every descendant. Real-time signals are not sent.
pub fn signal_all(signal: i32) {
    if let Ok(signal) = Signal::try_from(signal) {
        descendants().into_iter().for_each(|pid| send(pid, signal));
    }
}

/// Kills every descendant, and reaps every child: take the exit statuses that matter first.
pub fn kill_all() {
    kill_each(|| if reap(|_, _| ()) { descendants() } else { Vec::new() });
    reap(|_, _| ());
}

/// The anonymous and shared memory that the descendants have in RAM.
pub fn resident_bytes() -> u64 {
    resident().iter().map(|(_, bytes)| bytes).sum()
}

/// The child that, with its own descendants, has the most memory in RAM.
pub fn greediest_of(children: &[u32]) -> Option<u32> {
    let processes = resident();
    children.iter().copied().max_by_key(|child| {
        let mut family = std::collections::HashSet::from([*child]);
        let own = processes.iter().filter(|(process, _)| {
            process.pid == *child || family.contains(&process.parent) && family.insert(process.pid)
        });
        own.map(|(_, bytes)| bytes).sum::<u64>()
    })
}

fn resident() -> Vec<(Process, u64)> {
    let processes = own(Duration::ZERO);
    // Proportional sizes are slow to read, but do not count a forked child's pages twice.
    let are_several = processes.len() > 1;
    let shares =
        |pid| are_several.then(|| bytes(pid, "smaps_rollup", ["Pss_Anon:", "Pss_Shmem:"]))?;
    let size = |pid| shares(pid).or_else(|| bytes(pid, "status", ["RssAnon:", "RssShmem:"]));
    let sized = processes.into_iter().map(|process| (size(process.pid).unwrap_or(0), process));
    sized.map(|(bytes, process)| (process, bytes)).collect()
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

pub(crate) fn send(pid: u32, signal: Signal) {
    // Zero and negative numbers stand for groups of processes.
    if let Ok(pid @ 1..) = i32::try_from(pid) {
        let _ = kill(Pid::from_raw(pid), signal);
    }
}

/// Reaps the children that have ended, gives each one's pid and code, and says whether any is left.
pub(crate) fn reap(mut ended: impl FnMut(u32, i32)) -> bool {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => return true,
            Ok(WaitStatus::Exited(pid, code)) => ended(pid.as_raw() as u32, code),
            Ok(WaitStatus::Signaled(pid, signal, _)) => {
                ended(pid.as_raw() as u32, 128 + signal as i32)
            }
            // nix answers EINVAL after reaping a child that a real-time signal killed.
            Ok(_) | Err(Errno::EINTR | Errno::EINVAL) => {}
            Err(_) => return false,
        }
    }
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

/// Kills a job that has lost its shepherd: whatever has `variable` (`NAME=VALUE`) in its
/// environment, whatever shares the shepherd's session with those, and their descendants.
pub(crate) fn kill_strays(variable: &str, shepherd: u32) {
    let has_variable = |process: &&Process| {
        let environment = fs::read(format!("/proc/{}/environ", process.pid)).unwrap_or_default();
        environment.split(|byte| *byte == 0).any(|entry| entry == variable.as_bytes())
    };
    let mut known = HashSet::new();
    kill_each(|| {
        let all = everyone();
        // A dying process has no environment, so each is remembered until it has gone.
        known.extend(all.iter().filter(has_variable).map(Process::identity));
        // Only a known member proves that the session's number has not been reused.
        let has_session = all
            .iter()
            .any(|process| process.session == shepherd && known.contains(&process.identity()));
        let is_stray = |process: &Process| {
            known.contains(&process.identity()) || (has_session && process.session == shepherd)
        };
        let strays = subtrees(&all, is_stray, EXEC_WAIT);
        known.extend(strays.iter().map(Process::identity));
        strays.iter().map(|process| process.pid).filter(|pid| *pid != std::process::id()).collect()
    });
}

/// What `/proc` says of a living process.
#[derive(Clone, Copy)]
pub(crate) struct Process {
    pub pid: u32,
    parent: u32,
    session: u32,
    flags: u64,
    /// In hundredths of a second since the boot.
    started: u64,
    blocked: u64,
    caught: u64,
}

impl Process {
    fn read(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        // A main thread that has ended shows as a zombie while other threads still run.
        if matches!(fields[0], "Z" | "X") && field(20)? <= 1 {
            return None;
        }
        let (parent, session) = (field(4)? as u32, field(6)? as u32);
        Some(Self {
            pid,
            parent,
            session,
            flags: field(9)?,
            started: field(22)?,
            blocked: field(32)?,
            caught: field(34)?,
        })
    }

    fn identity(&self) -> (u32, u64) {
        (self.pid, self.started)
    }

    pub fn catches(&self, signal: Signal) -> bool {
        self.caught >> (signal as i32 - 1) & 1 == 1
    }

    fn command_line(&self) -> Vec<u8> {
        fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default()
    }

    /// The words after [`ROLE_MARKER`], if there are any.
    pub fn role(&self) -> Vec<String> {
        role_in(&self.command_line())
    }

    /// `None` for what may be a shepherd whose `exec` is not complete.
    fn is_shepherd(&self) -> Option<bool> {
        const EXITING: u64 = 0x4;
        const FORKED_WITHOUT_EXEC: u64 = 0x40;
        let leads = self.session == self.pid;
        let is_unborn = if self.flags & FORKED_WITHOUT_EXEC != 0 {
            // posix_spawn blocks every signal until after it has made the session.
            leads || self.blocked.count_ones() >= 28
        } else if leads {
            let line = self.command_line();
            if !line.is_empty() {
                return Some(local::is_detached(&role_in(&line)));
            }
            true
        } else {
            false
        };
        let is_young = || uptime().is_some_and(|now| now - self.started as f64 / 100.0 < EXEC_AGE);
        if is_unborn && self.flags & EXITING == 0 && is_young() { None } else { Some(false) }
    }
}

fn role_in(command_line: &[u8]) -> Vec<String> {
    let words = command_line.strip_suffix(&[0]).unwrap_or(command_line).split(|byte| *byte == 0);
    let role = words.skip_while(|word| *word != ROLE_MARKER.as_bytes()).skip(1);
    role.map(|word| String::from_utf8_lossy(word).into_owned()).collect()
}

fn uptime() -> Option<f64> {
    fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()
}

pub(crate) fn everyone() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Process::read(entry.file_name().to_str()?.parse().ok()?)).collect()
}

fn own(patience: Duration) -> Vec<Process> {
    let me = std::process::id();
    subtrees(&everyone(), |process| process.parent == me, patience)
}

/// The descendants that play `role`, and then the same with everything below them.
pub(crate) fn playing(role: &[String]) -> (Vec<Process>, Vec<Process>) {
    let all = own(EXEC_WAIT);
    let players: Vec<Process> =
        all.iter().filter(|process| process.role() == role).copied().collect();
    let whole = subtrees(
        &all,
        |process| players.iter().any(|player| player.pid == process.pid),
        Duration::ZERO,
    );
    (players, whole)
}

/// The roots and all below them, without shepherds. With no patience, a doubtful process is left out.
fn subtrees(
    all: &[Process],
    is_root: impl Fn(&Process) -> bool,
    patience: Duration,
) -> Vec<Process> {
    let deadline = Instant::now() + patience;
    let belongs = |mut process: Process| loop {
        match process.is_shepherd() {
            Some(is_shepherd) => return !is_shepherd,
            None if Instant::now() >= deadline => return !patience.is_zero(),
            None => thread::sleep(Duration::from_millis(1)),
        }
        match Process::read(process.pid) {
            Some(now) => process = now,
            None => return true,
        }
    };
    let mut children: HashMap<u32, Vec<Process>> = HashMap::new();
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
