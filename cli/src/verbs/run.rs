//! `sendoff run`.

use sendoff::{Handle, State};
use signal_hook::consts::SIGPIPE;

use super::submit::JobArgs;
use crate::{CliError, Exit, Result, Session, log_printer::LogPrinter, output, show, waiting};

pub fn run(work: JobArgs, session: &Session) -> Result {
    let job = work.submit(session)?;
    let (id, sendoff) = (job.id(), session.as_typed());
    let left = format!(
        "job {id} goes on\n  to reattach: {sendoff} logs -f {id}\n  to cancel:   {sendoff} cancel {id}"
    );
    waiting::on_interrupt(left.clone())?;
    log::info!("following job {id}");
    follow(session, &job).map_err(|error| {
        if !job.state().is_ok_and(State::is_finished) {
            output::complain(&left);
        }
        match error {
            // An exit code of 0 would be mistaken for the command's own.
            CliError::ClosedPipe => CliError::Silent(Exit::signalled(SIGPIPE)),
            other => other,
        }
    })
}

fn follow(session: &Session, job: &Handle) -> Result {
    let ranks = (0..job.info()?.ranks).collect();
    LogPrinter { ranks, stream: None, json: session.json, tail: None }.print(job, true)?;
    let info = job.info()?;
    if session.json {
        output::json(&info)?;
    }
    let Some(failure) = &info.failure else { return Ok(Exit::of_state(info.state)) };
    let (exit, why) = match &info.counts {
        Some(_) => (Exit::FAILED, show::note(&info)),
        None => (Exit::of_failure(failure), show::failure(&info).unwrap_or_default()),
    };
    Err(CliError::new(exit, format!("job {}: {why}", info.id)))
}
