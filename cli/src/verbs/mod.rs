//! The verbs. Each has a file, except that those which control jobs share one.

mod control;
mod debug;
mod doctor;
mod events;
mod gc;
mod logs;
mod ls;
mod metrics;
mod plot;
mod result;
mod run;
mod status;
mod submit;
mod wait;
mod watch;

use sendoff::Handle;

use crate::{Result, Session, python};

/// Each entry has a verb's help, the type of its arguments, and the function that runs it.
macro_rules! verbs {
    ($($(#[$about:meta])* $name:ident($kind:ty) => $run:expr,)*) => {
        #[derive(clap::Subcommand)]
        pub enum Verb {
            $($(#[$about])* $name($kind),)*
        }

        impl Verb {
            pub fn run(self, session: &Session) -> Result {
                match self {
                    $(Self::$name(arguments) => ($run)(arguments, session),)*
                }
            }
        }
    };
}

verbs! {
    /// Queue a command, or a sweep of commands, and print its id
    Submit(submit::SubmitArgs) => submit::SubmitArgs::run,
    /// Submit, print the logs until the job has finished, and exit with the command's code
    Run(submit::JobArgs) => run::run,
    /// List the latest jobs, or the items of an array
    Ls(ls::LsArgs) => ls::LsArgs::run,
    /// Show a job's state, attempts and use of resources
    Status(status::StatusArgs) => status::StatusArgs::run,
    /// Wait until jobs have finished
    Wait(wait::WaitArgs) => wait::WaitArgs::run,
    /// Show the progress of all unfinished jobs, or of some, until they have finished
    Watch(watch::WatchArgs) => watch::WatchArgs::run,
    /// Wait for a job and print its value as JSON; for an array, a line for each item
    Result(result::ResultArgs) => result::ResultArgs::run,
    /// Print what a job has printed
    Logs(logs::LogsArgs) => logs::LogsArgs::run,
    /// Print what a job has reported, as a line of JSON for each record
    Metrics(metrics::MetricsArgs) => metrics::MetricsArgs::run,
    /// Print the history of a job, or of the whole folder
    Events(events::EventsArgs) => events::EventsArgs::run,
    /// Cancel jobs; one that is resumable saves first
    Cancel(control::CancelArgs) => control::cancel,
    /// Give jobs up for good: they fail no dependent, and restart --failed and --cache leave them
    Prune(control::Targets) => control::prune,
    /// Keep waiting jobs from starting
    Hold(control::Targets) => |jobs: control::Targets, session| jobs.each(session, Handle::hold),
    /// Let held jobs start
    Release(control::Targets) => |jobs: control::Targets, session| jobs.each(session, Handle::release),
    /// Interrupt running jobs and queue them again, as a preemption would
    Requeue(control::RequeueArgs) => control::requeue,
    /// Run finished jobs again, from their checkpoints unless they had completed
    Restart(control::RestartArgs) => control::restart,
    /// Change the options of waiting jobs
    Update(control::UpdateArgs) => control::update,
    /// Send a signal to every process of running jobs
    Signal(control::SignalArgs) => control::signal,
    /// Draw a timeline of queueing, attempts and interruptions, or a metric's curves, as SVG
    Plot(plot::PlotArgs) => plot::PlotArgs::run,
    /// Run one job or item here in the foreground, from its checkpoint, and change nothing of it
    Debug(debug::DebugArgs) => debug::DebugArgs::run,
    /// Check the scheduler, the folder and the nodes, and say what to change
    Doctor(doctor::DoctorArgs) => doctor::DoctorArgs::run,
    /// Remove old finished jobs, with their results, and what no job needs any more
    Gc(gc::GcArgs) => gc::GcArgs::run,
    #[command(hide = true)]
    ServePython(python::ServeArgs) => python::ServeArgs::run,
}
