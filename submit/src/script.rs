//! A script for sbatch or qsub as a job.

use std::{env, ffi::OsStr, fs::File, io::Read, path::Path, sync::Arc};

use sendoff_backend::{
    BackendKind, Numbers, Options, Settings,
    qsub::{Dialect, QsubScript},
    slurm::batch_script::{BatchScript, MAX_SCRIPT_BYTES, check_form, has_directives},
};
use sendoff_store::{Error, ErrorKind, Result, bail, err, error, files::name_of, warn};
use serde_json::json;

use crate::{Command, Executor, Handle};

/// An existing sbatch script, which is read by sbatch's own rules and runs unchanged.
///
/// Its directives override the executor's options, and [`with`](Self::with) overrides them as
/// sbatch's flags do. Its body runs once, and on Slurm may call srun or mpirun. A script with `#PBS`
/// or `#$` lines is read by the rules of that scheduler's qsub.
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
    source: String,
    /// It is an error only if the script is for qsub.
    for_sbatch: Result<Arc<BatchScript>>,
    for_qsub: Vec<(Dialect, Result<QsubScript>)>,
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
        let get = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        check_form(&source, &bytes)?;
        let dialects =
            [Dialect::Pbs, Dialect::GridEngine].into_iter().filter(|it| it.is_in(&bytes));
        let for_qsub =
            Vec::from_iter(dialects.map(|it| (it, QsubScript::parse(it, &source, &bytes))));
        let is_for_qsub = !for_qsub.is_empty() && !has_directives(&bytes);
        let own_text =
            for_qsub.iter().find_map(|(_, script)| Some(script.as_ref().ok()?.bytes.clone()));
        let mut command = Command::new(path);
        (command.line.is_script, command.script) =
            (true, own_text.filter(|_| is_for_qsub).or(Some(bytes.clone().into())));
        let for_sbatch = BatchScript::parse(&source, bytes, &get).map(Arc::new);
        if for_qsub.is_empty() {
            for_sbatch.clone()?;
        }
        Ok(Self { source, for_sbatch, for_qsub, command, overrides: Options::new() })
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

    /// The script by qsub's rules, unless sbatch's hold for it on this back end.
    fn read_by(&self, backend: BackendKind) -> Result<Option<QsubScript>> {
        let (source, own) = (&self.source, Dialect::of(backend));
        let has_sbatch_lines = self.command.script.as_deref().is_some_and(has_directives);
        let fitting = self.for_qsub.iter().find(|(dialect, _)| Some(*dialect) == own);
        match (fitting, self.for_qsub.first()) {
            (Some((_, script)), _) => script.clone().map(Some),
            (_, None) => Ok(None),
            _ if has_sbatch_lines => Ok(None),
            (_, Some((other, _))) if backend == BackendKind::Slurm => {
                if self.for_sbatch.is_ok() {
                    warn!("{source}: as under sbatch, its {} lines are not read", other.prefix());
                }
                Ok(None)
            }
            (_, Some((other, _))) if own.is_some() => {
                bail!(
                    "{source} has {} lines, and this is the {backend} executor; write them for that one",
                    other.prefix()
                )
            }
            (_, Some((_, script))) => script.clone().map(Some),
        }
    }

    fn with_line(&self, error: Error) -> Error {
        let (message, source) = (error.to_string(), &self.source);
        match self.for_sbatch.as_ref().ok().and_then(|parsed| parsed.line_behind(&message)) {
            Some(line) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Invalid) => {
                error::new(error.kind(), format!("{source}, line {line}: {message}"))
            }
            _ => error,
        }
    }
}

impl std::fmt::Debug for Script {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Script").field("path", &self.source).finish_non_exhaustive()
    }
}

impl Executor {
    /// An executor with the options that [`submit_script`](Self::submit_script) would use.
    ///
    /// # Errors
    ///
    /// If the script calls srun and the back end is not Slurm, or would not work as under its qsub.
    pub fn for_script(&self, script: &Script) -> Result<Self> {
        let (source, name) = (&script.source, name_of(Path::new(&script.source)));
        let (defaults, overrides): (Settings, _) =
            (self.options().into(), script.overrides.clone().into());
        if !script.for_qsub.is_empty()
            && let Some(for_qsub) = script.read_by(self.kind()?)?
        {
            let places =
                env::home_dir().zip(env::current_dir().ok()).filter(|_| defaults.login.is_none());
            let settings = for_qsub.settings(defaults, overrides, &name, places.map(Into::into))?;
            return Ok(self.with_only(settings));
        }
        let parsed = script.for_sbatch.clone()?;
        let settings = parsed.settings(defaults, overrides, &name);
        if let Some(line) = parsed.line_with_srun()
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
