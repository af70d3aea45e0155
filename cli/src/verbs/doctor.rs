//! `sendoff doctor`.

use std::time::Duration;

use console::style;
use sendoff::{Finding, Severity};

use crate::{Exit, Result, Session, flags::OptionFlags, output};

/// The width of the two columns before a finding's words.
const INDENT: usize = 21;

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// How long to wait for the probe job; a bare number is minutes
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = sendoff::parse_duration)]
    wait: Duration,
    /// Submit no probe job
    #[arg(long, conflicts_with = "wait")]
    no_probe: bool,
    #[command(flatten)]
    options: OptionFlags,
}

impl DoctorArgs {
    pub fn run(self, session: &Session) -> Result {
        let executor = session.executor()?;
        let executor = executor.with(self.options.resolve(&executor)?);
        let findings = executor.doctor((!self.no_probe).then_some(self.wait));
        let mut exit = Exit::SUCCESS;
        for finding in &findings {
            if session.json { output::json(finding) } else { print(finding) }?;
            exit = exit.max(match (finding.severity, finding.check.as_str()) {
                (Severity::Problem, "scheduler" | "login") => Exit::UNREACHABLE,
                (Severity::Problem, _) => Exit::FAILED,
                _ => Exit::SUCCESS,
            });
        }
        Ok(exit)
    }
}

fn print(finding: &Finding) -> Result<()> {
    let severity = style(finding.severity);
    let severity = match finding.severity {
        Severity::Ok => severity.green(),
        Severity::Problem => severity.red(),
        _ => severity.yellow(),
    };
    let advice = finding.advice.iter().map(|advice| format!("\n-> {advice}")).collect::<String>();
    let words = output::printable(&format!("{}{advice}", finding.found));
    let words = words.replace('\n', &format!("\n{:INDENT$}", ""));
    output::line(format_args!("{severity:9}{:12}{words}", finding.check))
}
