//! `sendoff wait`.

use sendoff::Info;

use super::ls;
use crate::{
    Exit, Result, Session, output,
    parameters::ItemLabels,
    timeout::Timeout,
    waiting::{self, JobErrors, WaitWithBars},
};

#[derive(clap::Args)]
pub struct WaitArgs {
    /// An id or its start, a name, a key or a scheduler's id
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    /// Only until one of them has finished, and list that one
    #[arg(long)]
    any: bool,
    #[command(flatten)]
    timeout: Timeout,
}

impl WaitArgs {
    pub fn run(self, session: &Session) -> Result {
        let (deadline, mut jobs) = (self.timeout.start(session)?, session.find_all(&self.ids)?);
        waiting::on_interrupt("stopped waiting; the jobs go on".into())?;
        let (mut waiting, mut errors) = (WaitWithBars::new(&jobs)?, JobErrors::default());
        let mut has_first = false;
        while !has_first && let Some((job, state)) = waiting.next(deadline.left()) {
            if errors.check(state).is_none() {
                jobs.retain(|other| other.id() != job.id());
            } else if self.any {
                (jobs, has_first) = (vec![job], true);
            }
        }
        let is_over = has_first || waiting.unfinished().len() == 0;
        drop(waiting);
        let infos: Vec<_> = jobs.iter().filter_map(|job| errors.check(job.info())).collect();
        if infos.is_empty() {
            return Ok(errors.exit);
        }
        let mut labels = ItemLabels::new(session.executor()?);
        let row = |info: &Info| ls::row(info, labels.get(info.id));
        let printed = match session.json {
            true => infos.iter().try_for_each(output::json),
            false => ls::print(&infos.iter().map(row).collect::<Vec<_>>()),
        };
        let exit =
            infos.iter().map(|info| Exit::of_state(info.state)).max().unwrap_or(Exit::SUCCESS);
        if !is_over && exit == Exit::TIMEOUT {
            output::complain("the timeout has passed; what has not finished goes on");
        }
        // How the jobs ended matters to a script even if nobody reads the table.
        Ok(printed.map_or_else(output::report, |()| exit).max(exit).max(errors.exit))
    }
}
