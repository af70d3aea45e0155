//! `sendoff wait`.

use sendoff::Handle;

use super::ls;
use crate::{
    exit::{Exit, Result},
    output,
    session::Session,
    waiting::{self, Timeout, WaitWithBars},
};

#[derive(clap::Args)]
pub struct WaitArgs {
    /// An id or its start, a name, a key or a scheduler's id
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    #[command(flatten)]
    timeout: Timeout,
}

impl WaitArgs {
    pub fn run(self, session: &Session) -> Result {
        let (deadline, jobs) = (self.timeout.start(), session.find_all(&self.ids)?);
        waiting::on_interrupt("stopped waiting; the jobs go on".into())?;
        let is_over = WaitWithBars::new(&jobs)?.finish(deadline)?;
        let infos = jobs.iter().map(Handle::info).collect::<sendoff::Result<Vec<_>>>()?;
        let printed = match session.json {
            true => infos.iter().try_for_each(output::json),
            false => ls::print(&infos.iter().map(ls::row).collect::<Vec<_>>()),
        };
        let exit =
            infos.iter().map(|info| Exit::of_state(info.state)).max().unwrap_or(Exit::SUCCESS);
        if !is_over && exit == Exit::TIMEOUT {
            output::complain("the timeout has passed; what has not finished goes on");
        }
        // How the jobs ended matters to a script even if nobody reads the table.
        Ok(printed.map_or_else(output::report, |()| exit).max(exit))
    }
}
