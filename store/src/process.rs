//! Naming a process so that a reused pid or a reboot is not mistaken for it.

#![allow(clippy::disallowed_methods, reason = "it reads only /proc")]

use std::{fs, sync::LazyLock};

use serde::{Deserialize, Serialize};

/// This machine's name.
pub fn host() -> &'static str {
    static HOST: LazyLock<String> = LazyLock::new(|| {
        nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
    });
    &HOST
}

fn boot() -> &'static str {
    static BOOT: LazyLock<String> =
        LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    BOOT.trim()
}

/// What `/proc` says of a process that has not ended.
#[derive(Clone, Copy)]
pub struct Stat {
    pub pid: u32,
    pub parent: u32,
    pub session: u32,
    pub flags: u64,
    /// In hundredths of a second since the boot.
    pub started: u64,
    /// The signals that it blocks, ignores and catches, with a bit for each.
    pub blocked: u64,
    pub ignored: u64,
    pub caught: u64,
    /// The CPU time that it has used, in the kernel's ticks.
    pub ticks: u64,
    /// The same for the children that it has reaped.
    pub ticks_of_children: u64,
    /// True while it runs, or waits for a disk or a file server.
    pub is_active: bool,
}

impl Stat {
    /// The bit that stands for a signal.
    pub fn bit(signal: i32) -> u64 {
        1 << (signal - 1).clamp(0, 63)
    }

    /// Whether it is a copy of its parent, and has not started a program of its own.
    pub fn is_fork(&self) -> bool {
        const FORKED_WITHOUT_EXEC: u64 = 0x40;
        self.flags & FORKED_WITHOUT_EXEC != 0
    }

    pub fn of(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name, in brackets, may hold spaces and brackets itself.
        let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
        // The fields are numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        // A main thread that has ended shows as a zombie while other threads still run.
        if matches!(fields[0], "Z" | "X") && field(20)? <= 1 {
            return None;
        }
        let (parent, session) = (field(4)? as u32, field(6)? as u32);
        let (flags, started, blocked, caught) = (field(9)?, field(22)?, field(32)?, field(34)?);
        let (ignored, ticks) = (field(33)?, field(14)? + field(15)?);
        let is_active = matches!(fields[0], "R" | "D");
        Some(Self {
            pid,
            parent,
            session,
            flags,
            started,
            blocked,
            ignored,
            caught,
            ticks,
            ticks_of_children: field(16)? + field(17)?,
            is_active,
        })
    }
}

/// One process, among all that ever ran anywhere.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub host: String,
    boot: String,
    pub pid: u32,
    started: u64,
}

impl Process {
    pub fn of(pid: u32) -> Self {
        let started = Stat::of(pid).map_or(0, |stat| stat.started);
        Self { host: host().to_owned(), boot: boot().to_owned(), pid, started }
    }

    pub fn current() -> Self {
        Self::of(std::process::id())
    }

    /// Whether it still runs; `None` if it is on another machine.
    pub fn is_alive(&self) -> Option<bool> {
        let same = |stat: Stat| stat.started == self.started;
        (self.host == host())
            .then(|| !self.is_from_earlier_boot() && Stat::of(self.pid).is_some_and(same))
    }

    pub fn is_from_earlier_boot(&self) -> bool {
        self.host == host() && self.boot != boot()
    }
}
