//! `sendoff wait`.

use sendoff::Handle;

use super::ls;
use crate::{
    exit::{Error, Exit, Result},
    output,
    session::Session,
    waiting::{self, Timeout, Waiting},
};

#[derive(clap::Args)]
pub struct Wait {
    /// An id or its start, a name, a key or a scheduler's id
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    #[command(flatten)]
    timeout: Timeout,
}

impl Wait {
    pub fn run(self, session: &Session) -> Result {
        let (deadline, jobs) = (self.timeout.start(), session.find_all(&self.ids)?);
        waiting::on_interrupt("stopped waiting; the jobs go on".into())?;
        let is_over = Waiting::new(&jobs)?.finish(deadline)?;
        conclude(session, &jobs, is_over)
    }
}

/// Shows how the jobs stand after a wait.
pub fn conclude(session: &Session, jobs: &[Handle], is_over: bool) -> Result {
    let infos = jobs.iter().map(Handle::info).collect::<sendoff::Result<Vec<_>>>()?;
    let printed = match session.json {
        true => infos.iter().try_for_each(output::json),
        false => ls::print(&infos.iter().map(ls::row).collect::<Vec<_>>()),
    };
    let exit = infos.iter().map(|info| Exit::of_state(info.state)).max().unwrap_or(Exit::SUCCESS);
    if !is_over && exit == Exit::TIMEOUT {
        output::complain("the timeout has passed; what has not finished goes on");
    }
    // How the jobs ended matters to a script even if nobody reads the table.
    Ok(printed.map_or_else(Error::report, |()| exit).max(exit))
}
