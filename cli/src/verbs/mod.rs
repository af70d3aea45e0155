//! The verbs, a file each.

mod completions;
mod control;
mod doctor;
mod events;
mod gc;
mod logs;
pub mod ls;
mod plot;
mod restart;
mod result;
mod run;
mod status;
mod submit;
mod wait;
mod watch;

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
    /// Submit, print the logs until the job has finished, and exit with the command's code
    Run(run::Run),
    /// List the latest jobs, or the items of an array
    Ls(ls::Ls),
    /// Show a job's state, attempts and use of resources
    Status(status::Status),
    /// Wait until jobs have finished
    Wait(wait::Wait),
    /// Show the progress of all unfinished jobs, or of some, until they have finished
    Watch(watch::Watch),
    /// Wait for a job and print its value as JSON; for an array, a line for each item
    Result(result::Results),
    /// Print what a job has printed
    Logs(logs::Logs),
    /// Print the history of a job, or of the whole folder
    Events(events::Events),
    /// Cancel jobs; one that is resumable saves first
    Cancel(control::Cancel),
    /// Keep waiting jobs from starting
    Hold(control::Hold),
    /// Let held jobs start
    Release(control::Release),
    /// Interrupt running jobs and queue them again, as a preemption would
    Requeue(control::Requeue),
    /// Run finished jobs again, from their checkpoints unless they had completed
    Restart(restart::Restart),
    /// Change the options of waiting jobs
    Update(control::Update),
    /// Send a signal to every process of running jobs
    Signal(control::Signal),
    /// Draw a timeline of queueing, attempts and interruptions, as SVG
    Plot(plot::Plot),
    /// Check the scheduler, the folder and the nodes, and say what to change
    Doctor(doctor::Doctor),
    /// Remove old finished jobs, with their results, and what no job needs any more
    Gc(gc::Gc),
    /// Print a shell's completion script
    Completions(completions::Completions),
}

/// Reads a value of one of the SDK's enums by its name in JSON.
fn by_name<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    let value = serde_json::from_value(text.trim().to_lowercase().into());
    value.map_err(|why| why.to_string().replace("unknown variant", "there is no"))
}

fn no_such_rank(job: sendoff::JobId, ranks: usize) -> crate::exit::Error {
    let ranks = crate::show::counted(ranks, "rank");
    crate::exit::Error::usage(format!("job {job} has {ranks}, counted from 0"))
}
