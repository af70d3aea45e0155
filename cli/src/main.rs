//! The `sendoff` command. It uses only the public API of the crate `sendoff`.

mod exit;
mod flags;
mod output;
mod session;
mod show;
mod sweep;
mod tails;
mod timeline;
mod tips;
mod verbs;
mod waiting;

use std::process::ExitCode;

use clap::Parser;

use crate::{session::Session, verbs::Verb};

/// Runs commands as cluster jobs that survive preemption, and inspects and controls any sendoff job.
#[derive(Parser)]
#[command(name = "sendoff", version, after_help = exit::HELP, max_term_width = 110)]
#[command(subcommand_value_name = "VERB", subcommand_help_heading = "Verbs")]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten, next_help_heading = "For every verb")]
    session: Session,
}

fn main() -> ExitCode {
    sendoff::init();
    output::take_notices();
    let Cli { verb, session } =
        Cli::try_parse().unwrap_or_else(|error| tips::improve(error).exit());
    verb.run(&session).unwrap_or_else(exit::Error::report).into()
}
