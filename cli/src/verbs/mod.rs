//! The verbs, a file each.

mod ls;
mod result;
mod status;
mod submit;
mod wait;

use crate::{exit::Result, session::Session};

/// Each line is a verb's help, and its type, which has `fn run(self, &Session) -> Result`.
macro_rules! verbs {
    ($($(#[$about:meta])* $name:ident($kind:ty),)*) => {
        #[derive(clap::Subcommand)]
        pub enum Verb {
            $($(#[$about])* $name($kind),)*
        }

        impl Verb {
            pub fn run(self, session: &Session) -> Result {
                match self {
                    $(Self::$name(verb) => verb.run(session),)*
                }
            }
        }
    };
}

verbs! {
    /// Queue a command, or a sweep of commands, and print its id
    Submit(submit::Submit),
    /// List the latest jobs, or the items of an array
    Ls(ls::Ls),
    /// Show a job's state, attempts and use of resources
    Status(status::Status),
    /// Wait until jobs have finished
    Wait(wait::Wait),
    /// Wait for a job and print its value as JSON; for an array, a line for each item
    Result(result::Results),
}

fn no_such_rank(job: sendoff::JobId, ranks: usize) -> crate::exit::Error {
    let ranks = crate::show::counted(ranks, "rank");
    crate::exit::Error::usage(format!("job {job} has {ranks}, counted from 0"))
}
