//! `sendoff debug`.

use sendoff::Handle;

use crate::{CliError, Exit, Result, Session};

#[derive(clap::Args)]
pub struct DebugArgs {
    /// An id or its start, a name, a key or a scheduler's id; for an item, with _N after it
    id: String,
    /// What to start its program with, after --, such as gdb --args
    #[arg(last = true, value_name = "WRAPPER")]
    wrapper: Vec<String>,
}

impl DebugArgs {
    pub fn run(self, session: &Session) -> Result {
        match session.find(&self.id)? {
            Handle::Job(job) => Ok(Exit::own(job.debug(self.wrapper)?)),
            array => {
                let id = array.id();
                Err(CliError::usage(format!(
                    "job {id} is an array; name an item, as in {id}_0, and see `sendoff ls {id} --state failed`"
                )))
            }
        }
    }
}
