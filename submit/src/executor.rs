//! Choosing a back end, a folder and options.

use std::{
    fmt,
    path::Path,
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use sendoff_backend::{BackendKind, Options, Settings, options_of};
use sendoff_job::build;
use sendoff_store::{Folder, Result, err};

use crate::{
    executor_ref::ExecutorRef,
    local_executor::LocalExecutor,
    ssh::{connection::Connection, forward::AgentClient},
};

/// Picks the back end for [`Executor::auto`].
const CHOICE: &str = "SENDOFF_EXECUTOR";

/// Submits jobs to one back end, and keeps them in one folder.
///
/// The folder must be on a file system that the nodes share. It is made when the first job is
/// submitted. Every constructor fails if [`init`](crate::init) has not been called.
///
/// ```
/// use sendoff::{Executor, Options};
///
/// sendoff::init();
/// let executor = Executor::slurm("logs")?.with(Options::new().partition("low").cpus(4));
/// let larger = executor.with(Options::new().cpus(32));
/// assert_eq!(larger.options(), Options::new().partition("low").cpus(32));
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct Executor {
    pub(crate) folder: Folder,
    /// The folder as it was given, which is what it means on a login node.
    given: Arc<Path>,
    /// It is `None` for whichever is installed, here or on the login node.
    backend: Option<BackendKind>,
    /// True from `auto` until the first submission has said which back end was picked.
    must_announce: Arc<AtomicBool>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) key: Option<String>,
    pub(crate) cache: Option<String>,
}

impl Executor {
    fn new(backend: impl Into<Option<BackendKind>>, folder: &Path) -> Result<Self> {
        build::check_init()?;
        let (backend, (must_announce, settings, key, cache)) = (backend.into(), Default::default());
        let (given, folder) = (folder.into(), Folder::new(folder)?);
        Ok(Self { folder, given, backend, must_announce, settings, key, cache })
    }

    /// The back end that `SENDOFF_EXECUTOR` names, or else the Flux instance that this process is
    /// in, or else Slurm if it is installed, or else the local one. A failing scheduler is picked too.
    ///
    /// When it first submits it says which, unless that variable or the folder's latest job has it too.
    pub fn auto(folder: impl AsRef<Path>) -> Result<Self> {
        let chosen = std::env::var_os(CHOICE).map(|name| name.to_string_lossy().into_owned());
        let chosen = chosen.filter(|name| !name.is_empty() && name != "auto");
        let backend = chosen.map(|name| parse_backend(&name, CHOICE)).transpose()?;
        Ok(Self {
            must_announce: Arc::new(backend.is_none().into()),
            ..Self::new(backend, folder.as_ref())?
        })
    }

    /// What does this executor's work: here, or with a login through the agent.
    pub(crate) fn target(&self) -> ExecutorRef {
        let (root, mut settings) = (self.folder().to_owned(), (*self.settings).clone());
        let connection = settings.login.take().map(|login| Connection::to(&login));
        let agent = connection.map(|connection| AgentClient { connection, folder: root.clone() });
        ExecutorRef { agent, executor: LocalExecutor { root, backend: self.backend, settings } }
    }

    pub(crate) fn kind(&self) -> Result<BackendKind> {
        self.backend.map_or_else(|| self.target().kind(), Ok)
    }

    /// Says which back end `auto` has picked, unless the folder's latest job is on that one too.
    pub(crate) fn announce(&self) -> Result<()> {
        if !self.must_announce.swap(false, SeqCst) {
            return Ok(());
        }
        let kind = self.kind()?;
        if self.target().latest_backend().ok().flatten() != Some(kind) {
            let place = self.settings.login.as_ref().map(|login| format!(" on {login}"));
            let (place, why) = (place.unwrap_or_default(), kind.why_detected());
            sendoff_store::info!("using the {kind} executor{place}, since {why}");
        }
        Ok(())
    }

    /// Submits to Slurm. Each job's sbatch file stays in its folder.
    pub fn slurm(folder: impl AsRef<Path>) -> Result<Self> {
        Self::new(BackendKind::Slurm, folder.as_ref())
    }

    /// Submits to the Flux instance that `FLUX_URI` names, or else to the system's.
    ///
    /// If `flux` is not on `PATH`, or no instance answers, submitting fails and says which.
    pub fn flux(folder: impl AsRef<Path>) -> Result<Self> {
        Self::new(BackendKind::Flux, folder.as_ref())
    }

    /// Submits to PBS, through its `qsub`.
    pub fn pbs(folder: impl AsRef<Path>) -> Result<Self> {
        Self::new(BackendKind::Pbs, folder.as_ref())
    }

    /// Submits to Grid Engine, through its `qsub`.
    pub fn gridengine(folder: impl AsRef<Path>) -> Result<Self> {
        Self::new(BackendKind::GridEngine, folder.as_ref())
    }

    /// Runs jobs as detached processes on this machine, queued within its CPUs.
    pub fn local(folder: impl AsRef<Path>) -> Result<Self> {
        Self::new(BackendKind::Local, folder.as_ref())
    }

    /// Runs each job in the thread that submits it, before `submit` returns, where a debugger can follow.
    ///
    /// A closure prints to this process's own streams, and has its environment and directory. There
    /// are no time limits, setup lines or interruptions.
    pub fn inline(folder: impl AsRef<Path>) -> Result<Self> {
        Self::new(BackendKind::Inline, folder.as_ref())
    }

    /// The back end with this [`name`](Self::name), or `auto`.
    pub fn named(name: &str, folder: impl AsRef<Path>) -> Result<Self> {
        match name {
            "auto" => Self::auto(folder),
            _ => Self::new(parse_backend(name, "the executor")?, folder.as_ref()),
        }
    }

    /// The back end's name, such as `slurm` or `local`; `auto` while a login node that would
    /// decide it cannot be reached.
    pub fn name(&self) -> &'static str {
        self.kind().map_or("auto", BackendKind::name)
    }

    /// The folder, as an absolute path; with a [`login`](Options::login), as it was given.
    pub fn folder(&self) -> &Path {
        if self.settings.login.is_some() { &self.given } else { self.folder.root() }
    }

    /// The options that this executor's jobs get.
    pub fn options(&self) -> Options {
        options_of((*self.settings).clone())
    }

    /// An executor like this one, whose options are overridden by those that `options` sets.
    #[must_use = "this executor is unchanged; use the one returned"]
    pub fn with(&self, options: Options) -> Self {
        Self { settings: Arc::new(self.options().merge(options).into()), ..self.clone() }
    }

    pub(crate) fn with_only(&self, settings: Settings) -> Self {
        Self { settings: Arc::new(settings), ..self.clone() }
    }

    /// An executor that submits under `key` whatever has no key of its own; see [`Task::key`](crate::Task::key).
    ///
    /// This is how an array of commands or of different tasks gets a key.
    #[must_use = "this executor is unchanged; use the one returned"]
    pub fn with_key(&self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self.clone() }
    }

    /// An executor that submits under the cache `name` whatever has none of its own.
    ///
    /// This is how an array of commands gets one; see [`Command::cache`](crate::Command::cache).
    #[must_use = "this executor is unchanged; use the one returned"]
    pub fn with_cache(&self, name: impl Into<String>) -> Self {
        Self { cache: Some(name.into()), ..self.clone() }
    }

    /// The script that a job with these options would be submitted with. Nothing is written.
    pub fn script(&self) -> Result<String> {
        self.target().script(None)
    }

    /// The script that an array of `len` items, or its first part, would be submitted with.
    pub fn script_for_array(&self, len: usize) -> Result<String> {
        self.target().script(Some(len as u64))
    }

    /// Asks the scheduler whether it would take a job with these options, and returns its words.
    /// Nothing is queued.
    pub fn check(&self) -> Result<String> {
        self.target().check()
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor")
            .field("name", &self.backend.map_or("auto", BackendKind::name))
            .field("folder", &self.folder())
            .field("options", &self.options())
            .field("key", &self.key)
            .field("cache", &self.cache)
            .finish()
    }
}

pub(crate) fn parse_backend(name: &str, source: &str) -> Result<BackendKind> {
    BackendKind::ALL.into_iter().find(|kind| kind.name() == name).ok_or_else(|| {
        let names = BackendKind::ALL.map(BackendKind::name).join(", ");
        err!("{source} is {name:?}; use one of auto, {names}")
    })
}
