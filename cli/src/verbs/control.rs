//! The verbs that do one thing to each job: `cancel`, `hold`, `release`, `requeue`, `signal` and `update`.

use sendoff::{Handle, Options, State};

use crate::{
    exit::{Error, Exit, Result},
    flags::OptionFlags,
    output,
    session::Session,
};

#[derive(clap::Args)]
pub struct Targets {
    /// An id or its start, a name, a key or a scheduler's id
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
}

impl Targets {
    /// One job's refusal, or a closed pipe, does not spare the others.
    pub fn each(&self, session: &Session, act: impl Fn(&Handle) -> sendoff::Result<()>) -> Result {
        let (mut exit, mut done) = (Exit::SUCCESS, session.find_all(&self.ids)?);
        done.retain(|job| {
            act(job).map_err(|error| exit = exit.max(Error::from(error).report())).is_ok()
        });
        if session.json {
            let printed = done.iter().try_for_each(|job| output::json(&job.info()?));
            exit = exit.max(printed.map_or_else(Error::report, |()| exit));
        }
        Ok(exit)
    }
}

#[derive(clap::Args)]
pub struct Cancel {
    #[command(flatten)]
    targets: Targets,
}

impl Cancel {
    pub fn run(self, session: &Session) -> Result {
        self.targets.each(session, |job| {
            job.cancel()?;
            if let Ok(state @ (State::Completed | State::Failed)) = job.state() {
                log::info!("job {} has {state}", job.id());
            }
            Ok(())
        })
    }
}

#[derive(clap::Args)]
pub struct Hold {
    #[command(flatten)]
    targets: Targets,
}

impl Hold {
    pub fn run(self, session: &Session) -> Result {
        self.targets.each(session, Handle::hold)
    }
}

#[derive(clap::Args)]
pub struct Release {
    #[command(flatten)]
    targets: Targets,
}

impl Release {
    pub fn run(self, session: &Session) -> Result {
        self.targets.each(session, Handle::release)
    }
}

#[derive(clap::Args)]
pub struct Requeue {
    #[command(flatten)]
    targets: Targets,
    /// Hold it then, until it is released
    #[arg(short = 'H', long)]
    hold: bool,
}

impl Requeue {
    pub fn run(self, session: &Session) -> Result {
        self.targets.each(session, if self.hold { Handle::requeue_held } else { Handle::requeue })
    }
}

#[derive(clap::Args)]
pub struct Signal {
    #[command(flatten)]
    targets: Targets,
    /// Such as USR1, SIGUSR1 or 10
    #[arg(required = true)]
    signal: sendoff::Signal,
}

impl Signal {
    pub fn run(self, session: &Session) -> Result {
        self.targets.each(session, |job| job.signal(self.signal))
    }
}

#[derive(clap::Args)]
pub struct Update {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    options: OptionFlags,
}

impl Update {
    pub fn run(self, session: &Session) -> Result {
        let options = self.options.resolve(&session.executor()?)?;
        if options == Options::new() {
            return Err(Error::usage("say what to change, as in --time 2h or --partition low"));
        }
        self.targets.each(session, |job| job.update(options.clone()))
    }
}
