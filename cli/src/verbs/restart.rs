//! `sendoff restart`.

use sendoff::{Handle, State};

use super::control::Targets;
use crate::{exit::Result, flags::OptionFlags, session::Session, show};

#[derive(clap::Args)]
pub struct Restart {
    #[command(flatten)]
    targets: Targets,
    /// Only what failed or was cancelled
    #[arg(long)]
    failed: bool,
    #[command(flatten)]
    options: OptionFlags,
}

impl Restart {
    pub fn run(self, session: &Session) -> Result {
        let options = self.options.resolve(&session.executor()?)?;
        self.targets.each(session, |job| {
            match job {
                Handle::Array(array) if self.failed => {
                    let items = show::counted(array.restart_failed(options.clone())?, "item");
                    log::info!("restarted {items} of job {}", job.id());
                }
                _ if self.failed && !matches!(job.state()?, State::Failed | State::Cancelled) => {
                    log::info!("job {} has not failed, and is left as it is", job.id());
                }
                _ => job.restart_with(options.clone())?,
            }
            Ok(())
        })
    }
}
