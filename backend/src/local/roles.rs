//! The processes that the local queue starts the user's program as.

use std::{env, path::PathBuf, process::Command, time::Duration};

use sendoff_store::{IoContext, LocalQueueDir, Result, err};
use signal_hook::consts::SIGTERM;

use super::{disk::Disk, job_monitor, queue::LocalId, variables::RANK};
use crate::{
    ROLE_MARKER, Wakeup,
    program::{ALARM_ROLE, MONITOR_ROLE},
    tree,
};

pub(super) const RANKS_ROLE: &str = "ranks";

/// Plays the role that the words after `LOCAL_ROLE` name, and gives the exit code.
pub fn main(args: &[String]) -> Result<i32> {
    let unknown = || err!("{args:?} is not a role of the local queue; do not start it by hand");
    let detach = |dir: &str| {
        // A working directory would keep its file system from being unmounted.
        let _ = env::set_current_dir("/");
        Disk(LocalQueueDir(dir.into()))
    };
    match args {
        [role, dir, name, _restarts] if role == MONITOR_ROLE => {
            job_monitor::main(&detach(dir), LocalId::parse(name).ok_or_else(unknown)?).map(|()| 0)
        }
        [role, dir] if role == ALARM_ROLE => job_monitor::alarm(&detach(dir)).map(|()| 0),
        [role, count, words @ ..] if role == RANKS_ROLE => {
            tree::adopt_orphans();
            let code = run_ranks(count.parse().map_err(|_| unknown())?, words);
            tree::kill_all();
            code
        }
        _ => Err(unknown()),
    }
}

/// Starts this program in `role` once per rank, and gives the first exit code that is not zero.
fn run_ranks(ranks: u32, role: &[String]) -> Result<i32> {
    let mut words = env::args_os().take_while(|word| word != ROLE_MARKER);
    let program = PathBuf::from(words.next().unwrap_or_default());
    let mut command = Command::new(&program);
    command.args(words).arg(ROLE_MARKER).args(role);

    let wakeup = Wakeup::install()?;
    // The ranks get this signal too, and decide what it means.
    wakeup.on(SIGTERM)?;
    let start = |rank: u32| command.env(RANK, rank.to_string()).spawn().doing("start", &program);
    let mut running = (0..ranks).map(start).collect::<Result<Vec<_>>>()?;
    while !running.is_empty() {
        wakeup.sleep(Vec::new(), Duration::MAX);
        for at in (0..running.len()).rev() {
            match running[at].try_wait().doing("wait for", &program)?.map(tree::exit_code) {
                Some(0) => drop(running.swap_remove(at)),
                Some(code) => return Ok(code),
                None => {}
            }
        }
    }
    Ok(0)
}
