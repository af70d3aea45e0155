//! The verbs that do one thing to each job, such as `cancel`, `hold` and `restart`.

use sendoff::{Handle, Options, State};

use crate::{
    CliError, Exit, Result, Session,
    flags::OptionFlags,
    listing::{PAGE, visit_all},
    output, show,
};

#[derive(clap::Args)]
pub struct Targets {
    /// An id or its start, a name, a key or a scheduler's id
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
}

impl Targets {
    /// Acts on every job, even if one of them refuses or the output's reader has gone.
    pub fn each(&self, session: &Session, act: impl Fn(&Handle) -> sendoff::Result<()>) -> Result {
        act_on_each(session, session.find_all(&self.ids)?, act)
    }
}

fn act_on_each(
    session: &Session,
    mut done: Vec<Handle>,
    act: impl Fn(&Handle) -> sendoff::Result<()>,
) -> Result {
    let mut exit = Exit::SUCCESS;
    done.retain(|job| act(job).map_err(|error| exit = exit.max(output::report(error))).is_ok());
    if session.json {
        let printed = done.iter().try_for_each(|job| output::json(&job.info()?));
        exit = exit.max(printed.map_or_else(output::report, |()| exit));
    }
    Ok(exit)
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct CancelArgs {
    /// An id or its start, a name, a key or a scheduler's id
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Every unfinished job of the folder
    #[arg(short, long)]
    all: bool,
    /// Every unfinished job that has this name, key or cache
    #[arg(short = 'J', long)]
    name: Option<String>,
}

pub fn cancel(CancelArgs { ids, all, name }: CancelArgs, session: &Session) -> Result {
    let (mut jobs, mut listed) = (session.find_all(&ids)?, Exit::SUCCESS);
    let mut cancelled = Vec::new();
    if all || name.is_some() {
        let mut is_name_known = all;
        // The newest go first, so that a job is cancelled before its parent's end fails it.
        listed =
            visit_all(session, session.executor()?.jobs(), PAGE, Handle::info, |job, info| {
                if all || [&info.name, &info.key, &info.cache].contains(&&name) {
                    is_name_known = true;
                    jobs.extend((!info.state.is_finished()).then(|| job.clone()));
                    cancelled.extend((info.state == State::Cancelled).then(|| job.clone()));
                }
                Ok(true)
            })?;
        if !is_name_known && listed == Exit::SUCCESS {
            let name = name.unwrap_or_default();
            return Err(CliError::usage(format!(
                "no job has the name {name:?}; `sendoff ls` shows the names"
            )));
        }
        log::info!("cancelling {}", show::counted(jobs.len(), "unfinished job"));
    }
    let cancel = |job: &Handle| {
        job.cancel()?;
        if let Ok(state @ (State::Completed | State::Failed)) = job.state() {
            log::info!("job {} has {state}", job.id());
        }
        Ok(())
    };
    let exit = act_on_each(session, jobs, cancel)?.max(listed);
    // An earlier cancel may not have reached the scheduler. One that did costs no call now.
    Ok(cancelled
        .iter()
        .filter_map(|job| job.cancel().err())
        .map(output::report)
        .fold(exit, Exit::max))
}

pub fn prune(targets: Targets, session: &Session) -> Result {
    targets.each(session, |job| {
        job.prune()?;
        if matches!(job, Handle::Job(_)) && job.state()? == State::Completed {
            log::info!("job {} has completed, and keeps its result", job.id());
        }
        Ok(())
    })
}

#[derive(clap::Args)]
pub struct RequeueArgs {
    #[command(flatten)]
    targets: Targets,
    /// Hold it then, until it is released
    #[arg(short = 'H', long)]
    hold: bool,
}

pub fn requeue(RequeueArgs { targets, hold }: RequeueArgs, session: &Session) -> Result {
    targets.each(session, if hold { Handle::requeue_held } else { Handle::requeue })
}

#[derive(clap::Args)]
pub struct SignalArgs {
    #[command(flatten)]
    targets: Targets,
    /// Such as USR1, SIGUSR1 or 10
    #[arg(required = true)]
    signal: sendoff::Signal,
}

pub fn signal(SignalArgs { targets, signal }: SignalArgs, session: &Session) -> Result {
    targets.each(session, |job| job.signal(signal))
}

#[derive(clap::Args)]
pub struct UpdateArgs {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    options: OptionFlags,
}

pub fn update(UpdateArgs { targets, options }: UpdateArgs, session: &Session) -> Result {
    let options = options.resolve(&session.executor()?)?;
    if options == Options::new() {
        return Err(CliError::usage("say what to change, as in --time 2h or --partition low"));
    }
    targets.each(session, |job| job.update(options.clone()))
}

#[derive(clap::Args)]
pub struct RestartArgs {
    #[command(flatten)]
    targets: Targets,
    /// Only what failed or was cancelled
    #[arg(long)]
    failed: bool,
    /// Then also what has failed for want of these jobs
    #[arg(long)]
    dependents: bool,
    #[command(flatten)]
    options: OptionFlags,
}

pub fn restart(
    RestartArgs { targets, failed, dependents, options }: RestartArgs,
    session: &Session,
) -> Result {
    let options = options.resolve(&session.executor()?)?;
    targets.each(session, |job| {
        match job {
            Handle::Array(array) if failed => {
                let items = show::counted(array.restart_failed(options.clone())?, "item");
                log::info!("restarted {items} of job {}", job.id());
            }
            _ if failed && !matches!(job.state()?, State::Failed | State::Cancelled) => {
                log::info!("job {} has not failed, and is left as it is", job.id());
            }
            Handle::Array(array) => {
                let completed = array.counts()?.completed;
                array.restart_with(options.clone())?;
                if completed > 0 {
                    let items = show::counted(completed, "completed item");
                    log::info!(
                        "this runs {items} of job {} again too; --failed would leave them",
                        job.id()
                    );
                }
            }
            _ => job.restart_with(options.clone())?,
        }
        if dependents {
            let count = job.restart_dependents()?;
            log::info!(
                "restarted {} that had failed for want of job {}",
                show::counted(count, "dependent"),
                job.id()
            );
        }
        Ok(())
    })
}
