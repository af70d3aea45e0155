//! `sendoff submit`.

use std::{ffi::OsString, path::PathBuf};

use sendoff::{Array, Command, Executor, Handle, Script, Value};
use serde_json::json;

use crate::{
    CliError, Exit, Result, Session,
    flags::OptionFlags,
    output,
    raw_flags::RawFlags,
    show,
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
    /// Compute only the items that are new or failed under this name, and reuse the others
    #[arg(long, value_name = "NAME", conflicts_with = "key")]
    cache: Option<String>,
    /// An sbatch script to run as it is. Flags override its directives, and the words after -- are its arguments.
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    /// The program and its arguments, after --. No shell is involved.
    #[arg(required_unless_present_any = ["script", "commands"], trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    raw: RawFlags,
    #[command(flatten)]
    sweep: SweepFlags,
}

/// A job that has been checked as far as its flags go.
struct Prepared {
    /// It has all of the job's options.
    executor: Executor,
    sweep: Option<Sweep>,
    /// The array of `--each-result`.
    parents: Option<Array<Value>>,
    /// The script, with the executor whose options it overrides.
    script: Option<(Script, Executor)>,
}

impl Prepared {
    /// The number of items, if it is an array.
    fn len(&self) -> Option<usize> {
        self.sweep.as_ref().map(Sweep::len).or(self.parents.as_ref().map(Array::len))
    }

    /// What comes before the words of each command.
    fn start(&self) -> Command {
        self.script.as_ref().map_or(Command::from([""; 0]), |(script, _)| script.command())
    }
}

impl JobArgs {
    fn prepare(&self, session: &Session) -> Result<Prepared> {
        let sweep = self.sweep.read(&self.command)?;
        let executor = session.executor()?;
        let options = sweep.as_ref().map(Sweep::options).unwrap_or_default();
        let options = options.merge(self.raw.options(self.script.is_some())?);
        let flags = options.merge(self.options.resolve(&executor)?);
        let executor = self.key.iter().fold(executor, |executor, key| executor.with_key(key));
        let executor = self.cache.iter().fold(executor, |executor, name| executor.with_cache(name));
        let parents =
            match self.sweep.each_result.as_ref().map(|id| executor.find(id)).transpose()? {
                Some(Handle::Array(array)) => Some(array),
                Some(job) => {
                    return Err(CliError::usage(format!(
                        "job {} is no array; to run after it, use --after",
                        job.id()
                    )));
                }
                None => None,
            };
        let Some(path) = &self.script else {
            return Ok(Prepared { executor: executor.with(flags), sweep, parents, script: None });
        };
        let flag = self.command.iter().find(|word| word.as_encoded_bytes().starts_with(b"-"));
        if let Some(flag) = flag.filter(|_| std::env::args_os().all(|word| word != "--")) {
            log::warn!(
                "{flag:?} is passed to the script; put sendoff's flags before its arguments, and -- between them"
            );
        }
        let script = Script::read(path)?.with(flags);
        Ok(Prepared {
            executor: executor.for_script(&script)?,
            sweep,
            parents,
            script: Some((script, executor)),
        })
    }

    pub fn submit(&self, session: &Session) -> Result<Handle> {
        let job = self.prepare(session)?;
        let (sendoff, unsure) = (session.as_typed(), "interrupted while submitting");
        waiting::on_interrupt(format!("{unsure}; `{sendoff} ls` shows whether the job is queued"))?;
        let (start, executor) = (job.start(), &job.executor);
        if let Some(parents) = &job.parents {
            return Ok(
                (&executor.map_command_on_results(parents, start.args(&self.command))?).into()
            );
        }
        Ok(match (&job.sweep, job.script) {
            (Some(sweep), _) => {
                (&executor.map_commands(sweep.commands(&start).map(|(_, it)| it))?).into()
            }
            (None, Some((script, executor))) => {
                executor.submit_script(&script.args(&self.command))?
            }
            (None, None) => (&executor.command(&self.command[..])?).into(),
        })
    }
}

impl SubmitArgs {
    pub fn run(self, session: &Session) -> Result {
        if self.dry_run {
            self.print_dry_run(session)?;
        } else if self.test_only {
            let job = self.work.prepare(session)?;
            let executor = &job.executor;
            // The scheduler is asked about one item, so what is wrong with the whole is found here.
            job.len().map(|len| executor.script_for_array(len)).transpose()?;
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
        let job = self.work.prepare(session)?;
        let (start, len, Prepared { executor, sweep, .. }) = (job.start(), job.len(), job);
        let script = len.map_or_else(|| executor.script(), |len| executor.script_for_array(len))?;
        let commands =
            sweep.iter().flat_map(|sweep| sweep.commands(&start)).map(|(words, _)| words);
        let commands = commands.chain(sweep.is_none().then(|| self.work.command.clone()));
        let commands = commands.map(|words| -> Vec<String> {
            let script = self.work.script.iter().map(|path| path.as_os_str());
            script
                .chain(words.iter().map(AsRef::as_ref))
                .map(|it| it.to_string_lossy().into())
                .collect()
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
        if let Some(len) = len.filter(|len| *len > SAMPLES && sweep.is_some()) {
            log::info!("and {} more; --json lists all", len - SAMPLES);
        }
        Ok(())
    }
}
