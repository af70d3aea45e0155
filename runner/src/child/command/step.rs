//! The shield and the stop signal for the steps that a script starts with srun.
//!
//! Neither passes through srun, and Slurm's notice of a preemption goes to the steps alone. So each
//! task of such a step gets a parent of ours, which does for it what the task process does for a command.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::Ordering::SeqCst,
    time::Instant,
};

use nix::sys::signal::Signal;
use sendoff_backend::{Wakeup, slurm::srun_shim, tree};
use sendoff_store::{
    IoContext, PendingFile, Result, err,
    files::{self, RUNNABLE},
};

use super::{
    member::{STEP_MARKER, STEP_STOP},
    shield::{self, SEARCH_EVERY},
    stop::{Stop, TICK},
};
use crate::{Context, signals::USERS_OWN};

pub(crate) const STEP_ROLE: &str = "step";

/// No word of a role may start with `-`, and under libtest the role's own output is not the task's.
const INTO_THE_ROLE: &str = r#"printf -v SENDOFF_STEP '%q ' "$@"; exec {SENDOFF_STEP_OUTPUT}>&1 >/dev/null
export SENDOFF_STEP SENDOFF_STEP_OUTPUT; exec"#;
const OUT_OF_THE_ROLE: &str = r#"trap '' TERM; exec >&"$SENDOFF_STEP_OUTPUT" {SENDOFF_STEP_OUTPUT}>&-
eval "unset SENDOFF_STEP SENDOFF_STEP_OUTPUT; exec -- $SENDOFF_STEP""#;

/// Writes the stand-in for srun, and gives the folder that holds it.
pub(super) fn write_shim(context: &Context) -> Result<PathBuf> {
    let (job, setup) = (&context.shared.job, &context.shared.setup);
    let signal = setup.settings.signal_to_stop().number().to_string();
    let dir = job.unit(setup.unit).shim_dir(&signal);
    if !files::exists(&dir.join("srun"))? {
        let words = job.spec.program.argv(&[STEP_ROLE, &signal]);
        let role = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
        let shim = srun_shim(&["/bin/bash", "-c", &format!("{INTO_THE_ROLE} {role}"), STEP_MARKER]);
        files::make_dir(&dir)?;
        PendingFile::holding(&dir.join("srun"), RUNNABLE, shim.as_bytes())?.claim()?;
    }
    Ok(dir)
}

pub(crate) fn main(args: &[String]) -> Result<i32> {
    let signal = args.first().and_then(|it| Signal::try_from(it.parse::<i32>().ok()?).ok());
    let signal = signal.filter(|_| env::var_os("SENDOFF_STEP").is_some());
    let signal = signal.ok_or_else(|| err!("a step cannot be started with {args:?}"))?;
    let wakeup = Wakeup::install()?;
    let (sigterm, order) = (wakeup.on(Signal::SIGTERM as i32)?, wakeup.on(STEP_STOP as i32)?);
    USERS_OWN.into_iter().try_for_each(|own| wakeup.on(own).map(drop))?;
    tree::adopt_orphans();
    let mut bash = Command::new("/bin/bash");
    let pid = shield::spawn(bash.args(["-c", OUT_OF_THE_ROLE, "sendoff"]), true);
    let pid = pid.doing("start", Path::new("bash"))?;

    let (mut status, mut stop, mut next_search) = (None, None, Instant::now() + SEARCH_EVERY);
    let has_sigterm = || sigterm.load(SeqCst);
    loop {
        while let Some((ended, own)) = tree::reap(false) {
            status = status.or((ended == pid).then_some(own));
        }
        if stop.is_none() && status.is_none() && (has_sigterm() || order.load(SeqCst)) {
            stop = Some(Stop::savers(signal, &|_| false));
        }
        stop.iter_mut().for_each(Stop::advance);
        if stop.as_mut().map_or(status.is_some(), |stop| stop.is_over(status.is_some())) {
            tree::kill_all();
            return Ok(status.map_or(128 + signal as i32, tree::exit_code));
        }
        if !has_sigterm() && next_search <= Instant::now() {
            next_search = shield::search(pid, &has_sigterm).0;
        }
        wakeup.sleep(Vec::new(), if stop.is_some() { TICK } else { SEARCH_EVERY });
    }
}
