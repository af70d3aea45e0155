//! `sendoff submit`.

use std::ffi::OsString;

use sendoff::{Executor, Handle};
use serde_json::json;

use crate::{
    CliError, Exit, Result, Session,
    flags::OptionFlags,
    output, show,
    sweep::{Sweep, SweepFlags},
    waiting,
};

/// This many of a sweep's commands are shown by `--dry-run`.
const SAMPLES: usize = 10;

#[derive(clap::Args)]
pub struct SubmitArgs {
    /// Print the script that the scheduler would get, and queue nothing
    #[arg(long)]
    dry_run: bool,
    /// Ask the scheduler whether it would take the job, and queue nothing
    #[arg(long, conflicts_with = "dry_run")]
    test_only: bool,
    #[command(flatten)]
    work: JobArgs,
}

/// What `submit` and `run` queue.
#[derive(clap::Args)]
pub struct JobArgs {
    /// If a job has this key, use that one and queue nothing, so that this is safe to repeat
    #[arg(long)]
    key: Option<String>,
    /// The program and its arguments, after --. No shell is involved.
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    sweep: SweepFlags,
}

impl JobArgs {
    fn prepare(&self, session: &Session) -> Result<(Executor, Option<Sweep>)> {
        let sweep = self.sweep.read(&self.command)?;
        let executor = session.executor()?;
        let options = sweep.as_ref().map(Sweep::options).unwrap_or_default();
        let executor = executor.with(options.merge(self.options.resolve(&executor)?));
        Ok((self.key.iter().fold(executor, |executor, key| executor.with_key(key)), sweep))
    }

    pub fn submit(&self, session: &Session) -> Result<Handle> {
        let (executor, sweep) = self.prepare(session)?;
        let (sendoff, unsure) = (session.as_typed(), "interrupted while submitting");
        waiting::on_interrupt(format!("{unsure}; `{sendoff} ls` shows whether the job is queued"))?;
        Ok(match &sweep {
            Some(sweep) => (&executor.map_commands(sweep.commands().map(|(_, it)| it))?).into(),
            None => (&executor.command(&self.command[..])?).into(),
        })
    }
}

impl SubmitArgs {
    pub fn run(self, session: &Session) -> Result {
        if self.dry_run {
            self.print_dry_run(session)?;
        } else if self.test_only {
            let (executor, sweep) = self.work.prepare(session)?;
            // The scheduler is asked about one item, so what is wrong with the whole is found here.
            sweep.map(|sweep| executor.script_for_array(sweep.len())).transpose()?;
            let answer = executor.check()?;
            match session.json {
                true => output::json(&json!({ "answer": answer }))?,
                false => output::line(output::printable(answer.trim_end()))?,
            }
        } else {
            let job = self.work.submit(session)?;
            let printed = match session.json {
                true => job.info().map_err(CliError::from).and_then(|info| output::json(&info)),
                false => output::line(job.id()),
            };
            printed.inspect_err(|_| output::complain(&format!("job {} is queued", job.id())))?;
        }
        Ok(Exit::SUCCESS)
    }

    fn print_dry_run(&self, session: &Session) -> Result<()> {
        let (executor, sweep) = self.work.prepare(session)?;
        let len = sweep.as_ref().map(Sweep::len);
        let script = len.map_or_else(|| executor.script(), |len| executor.script_for_array(len))?;
        let commands = sweep.iter().flat_map(Sweep::commands).map(|(words, _)| words);
        let commands = commands.chain(sweep.is_none().then(|| self.work.command.clone()));
        let commands = commands.map(|words| -> Vec<String> {
            words.iter().map(|word| word.to_string_lossy().into()).collect()
        });
        if session.json {
            let commands = Vec::from_iter(commands);
            return output::json(&json!({ "script": script, "commands": commands }));
        }
        output::line(output::printable(script.trim_end()))?;
        for (index, words) in commands.take(SAMPLES).enumerate() {
            let who = if sweep.is_some() { format!("item {index}") } else { "it".into() };
            log::info!("{who} would run: {}", show::command(words));
        }
        if let Some(len) = len.filter(|len| *len > SAMPLES) {
            log::info!("and {} more; --json lists all", len - SAMPLES);
        }
        Ok(())
    }
}
