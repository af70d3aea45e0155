//! An sbatch script as a job.

use std::{ffi::OsStr, fs::File, io::Read, path::Path, sync::Arc};

use sendoff_backend::{
    BackendKind, Numbers, Options, Settings,
    slurm::batch_script::{BatchScript, MAX_SCRIPT_BYTES},
};
use sendoff_store::{Error, ErrorKind, Result, bail, err, error, files::name_of};
use serde_json::json;

use crate::{Command, Executor, Handle};

/// An existing sbatch script, which is read by sbatch's own rules and runs unchanged.
///
/// Its directives override the executor's options, and [`with`](Self::with) overrides them as
/// sbatch's flags do. Its body runs once, and on Slurm may call srun or mpirun.
///
/// ```
/// # sendoff::init();
/// # let folder = tempfile::tempdir()?;
/// # let executor = sendoff::Executor::local(folder.path().join("logs"))?;
/// # let executor = executor.with(sendoff::Options::new().cwd(folder.path()));
/// # let path = folder.path().join("job.sh");
/// std::fs::write(&path, "#!/bin/sh\n#SBATCH --array=2,5 -o %a.out\necho $1 $SLURM_ARRAY_TASK_ID")?;
/// let script = sendoff::Script::read(&path)?.args(["sample"]);
/// executor.submit_script(&script)?.wait()?;
/// assert_eq!(std::fs::read_to_string(folder.path().join("5.out"))?, "sample 5\n");
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
#[must_use = "a script does nothing until it is submitted"]
pub struct Script {
    parsed: Arc<BatchScript>,
    command: Command,
    overrides: Options,
}

impl Script {
    /// Reads the file now, so that later edits do not reach the job.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, or sbatch would refuse its form, or a directive is wrong or cannot
    /// be honoured. The error names the line.
    #[allow(clippy::disallowed_methods, reason = "it is the user's file, outside the folder")]
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let source = path.display().to_string();
        let read =
            File::open(path).and_then(|it| it.take(MAX_SCRIPT_BYTES + 1).read_to_end(&mut bytes));
        read.map_err(|why| err!("cannot read the script {source}: {why}"))?;
        let get = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let parsed = BatchScript::parse(&source, bytes, &get)?;
        let mut command = Command::new(path);
        (command.line.is_script, command.script) = (true, Some(parsed.bytes.clone()));
        Ok(Self { parsed: parsed.into(), command, overrides: Options::new() })
    }

    /// Adds arguments, which the script has as `$1` and so on.
    pub fn args(self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        Self { command: self.command.args(arguments), ..self }
    }

    /// Overrides its directives with the options that `options` sets.
    pub fn with(self, options: Options) -> Self {
        Self { overrides: self.overrides.merge(options), ..self }
    }

    /// The command that runs its body once, for an executor from [`Executor::for_script`].
    ///
    /// With [`Executor::map_commands`], this runs one script over many arguments.
    pub fn command(&self) -> Command {
        self.command.clone()
    }

    fn with_line(&self, error: Error) -> Error {
        let (message, source) = (error.to_string(), &self.parsed.source);
        match self.parsed.line_behind(&message) {
            Some(line) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Invalid) => {
                error::new(error.kind(), format!("{source}, line {line}: {message}"))
            }
            _ => error,
        }
    }
}

impl std::fmt::Debug for Script {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Script").field("path", &self.parsed.source).finish_non_exhaustive()
    }
}

impl Executor {
    /// An executor with the options that [`submit_script`](Self::submit_script) would use.
    ///
    /// # Errors
    ///
    /// If the script calls srun, and the back end is not Slurm.
    pub fn for_script(&self, script: &Script) -> Result<Self> {
        let source = &script.parsed.source;
        let (defaults, overrides) = (self.options().into(), script.overrides.clone().into());
        let settings = script.parsed.settings(defaults, overrides, &name_of(Path::new(source)));
        if let Some(line) = script.parsed.line_with_srun()
            && settings.ignore_unsupported != Some(true)
            && let kind = self.kind()?
            && kind != BackendKind::Slurm
        {
            bail!(
                "{source}, line {line}: srun needs Slurm, and this is the {kind} executor; \
                 remove the word, or set ignore_unsupported if that line is not reached"
            );
        }
        Ok(self.with_only(settings))
    }

    /// Queues an sbatch script: as one job, or as an array if it has `--array`.
    pub fn submit_script(&self, script: &Script) -> Result<Handle> {
        let executor = self.for_script(script)?;
        let numbers = Settings::from(executor.options()).array.map(|text| text.parse::<Numbers>());
        let numbers =
            numbers.transpose().map_err(|why| err!("the option array is wrong: {why}"))?;
        let item = |number: u64| script.command().input(json!({ "index": number }));
        let submitted = match numbers {
            Some(numbers) => executor.map_commands(numbers.iter().map(item)).map(|it| (&it).into()),
            None => executor.command(script.command()).map(|job| (&job).into()),
        };
        submitted.map_err(|error| script.with_line(error))
    }
}
