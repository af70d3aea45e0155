//! The role that plays `srun --kill-on-bad-exit` for a local job with several ranks.

use std::{env, path::PathBuf, process::Command, sync::Arc, time::Duration};

use sendoff_store::{Result, error::Doing};
use signal_hook::consts::SIGTERM;

use super::{bell::Bell, inside::RANK, shepherd::exit_code};
use crate::{ROLE_MARKER, tree};

/// Starts this program in `role` once per rank, and gives the first code that is not zero.
pub fn main(ranks: u32, role: &[String]) -> Result<i32> {
    tree::adopt_orphans();
    let code = run(ranks, role);
    tree::kill_all();
    code
}

fn run(ranks: u32, role: &[String]) -> Result<i32> {
    let mut words = env::args_os().take_while(|word| word != ROLE_MARKER);
    let program = PathBuf::from(words.next().unwrap_or_default());
    let mut command = Command::new(&program);
    command.args(words).arg(ROLE_MARKER).args(role);

    let bell = Bell::install()?;
    // Caught and not ignored, since the ranks would inherit that.
    signal_hook::flag::register(SIGTERM, Arc::default()).doing("handle signals in", &program)?;
    let start = |rank: u32| command.env(RANK, rank.to_string()).spawn().doing("start", &program);
    let mut running = (0..ranks).map(start).collect::<Result<Vec<_>>>()?;
    while !running.is_empty() {
        bell.wait(Duration::MAX);
        for at in (0..running.len()).rev() {
            match running[at].try_wait().doing("wait for", &program)?.map(exit_code) {
                Some(0) => drop(running.swap_remove(at)),
                Some(code) => return Ok(code),
                None => {}
            }
        }
    }
    Ok(0)
}
