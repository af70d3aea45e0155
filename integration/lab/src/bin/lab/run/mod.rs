//! `integration/run`: builds the tests, provides a scheduler, and runs them or a command beside it.

mod args;
mod build;
mod child;
mod filter;
mod guest;
mod schedulers;
mod suite;

use std::{env, ffi::OsString, path::Path};

use anyhow::{Context, Result, ensure};
use args::{Args, Target, Work};
use schedulers::Schedulers;
use sendoff_lab::{FileSystem, is_guest, signals};

use crate::exit::Failed;

pub fn main(words: Vec<OsString>) -> Result<()> {
    let args =
        Args::parse(words.clone(), |name| env::var_os(name).is_some_and(|value| value == "1"))?;
    match args.target {
        Target::Flux => ensure!(child::is_on_path("flux"), "flux is not on the PATH"),
        Target::Site { .. } => ensure!(child::is_on_path("sbatch"), "sbatch is not on the PATH"),
        Target::Throwaway { .. } | Target::Qsub(_) => ensure!(
            nix::unistd::geteuid().is_root() || child::is_on_path("sudo"),
            "a throwaway cluster needs root or sudo; see --help for using a site's"
        ),
    }
    let checkout = env::var_os("SENDOFF_IT_CHECKOUT").context("start it with integration/run")?;
    let checkout = Path::new(&checkout);
    let built = match &args.work {
        Work::Command { .. } => None,
        Work::Tests { .. } if is_guest() => Some(guest::built()?),
        Work::Tests { only, .. } => Some(build::build(checkout, args.kafka, only)?),
    };
    if matches!(args.target, Target::Throwaway { file_system: FileSystem::Nfs { .. }, .. })
        && !is_guest()
    {
        signals::catch()?;
        return guest::run(&mut Schedulers::new(checkout, &args)?, &words, built.as_ref());
    }
    with_schedulers(checkout, &args, |schedulers| match (&args.work, &built) {
        (Work::Command { words, is_unprivileged }, _) => {
            let mut command = schedulers.users_command(words, *is_unprivileged)?;
            Ok(Failed::check(child::run(&mut command)?)?)
        }
        (Work::Tests { filter, .. }, built) => {
            suite::run(schedulers, built.as_ref().context("nothing is built")?, filter)
        }
    })
}

/// Starts what the arguments ask for, and stops it again however `work` ends.
fn with_schedulers(
    checkout: &Path,
    args: &Args,
    work: impl FnOnce(&mut Schedulers) -> Result<()>,
) -> Result<()> {
    signals::catch()?;
    let mut schedulers = Schedulers::new(checkout, args)?;
    let worked = schedulers.start().and_then(|()| work(&mut schedulers));
    let stopped = schedulers.stop();
    worked.and(stopped)
}
