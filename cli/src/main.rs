//! The `sendoff` command. It uses only the public API of the crate `sendoff`.

mod bars;
mod curves;
mod exit;
mod flags;
mod listing;
mod log_lines;
mod log_printer;
mod output;
mod parameters;
mod python;
mod raw_flags;
mod rounds;
mod session;
mod show;
mod svg;
mod sweep;
mod table;
mod timeline;
mod timeout;
mod tips;
mod verbs;
mod waiting;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use serde_json::json;

pub(crate) use exit::{CliError, Exit, Result};
pub(crate) use session::Session;

/// Runs commands as cluster jobs that survive preemption, and inspects and controls any sendoff job.
#[derive(Parser)]
#[command(name = "sendoff", version, after_help = exit::HELP, max_term_width = 110)]
#[command(subcommand_value_name = "VERB", subcommand_help_heading = "Verbs")]
struct Cli {
    #[command(subcommand)]
    verb: AnyVerb,
    #[command(flatten, next_help_heading = "For every verb")]
    session: Session,
}

#[derive(clap::Subcommand)]
enum AnyVerb {
    #[command(flatten)]
    OnJobs(Box<verbs::Verb>),
    /// Print a shell's completion script
    Completions {
        /// The shell; for bash, put `source <(sendoff completions bash)` in ~/.bashrc
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    sendoff::init();
    output::take_notices();
    let Cli { verb, session } =
        Cli::try_parse().unwrap_or_else(|error| tips::improve(error).exit());
    let exit = match verb {
        AnyVerb::OnJobs(verb) => verb.run(&session),
        AnyVerb::Completions { shell } => print_completions(shell, &session),
    };
    exit.unwrap_or_else(output::report).into()
}

fn print_completions(shell: clap_complete::Shell, session: &Session) -> Result {
    // The generator panics if a write fails, so it does not get standard output.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sendoff", &mut script);
    match session.json {
        true => output::json(&json!({ "script": String::from_utf8_lossy(&script) }))?,
        false => output::bytes(&script)?,
    }
    Ok(Exit::SUCCESS)
}
