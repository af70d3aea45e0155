//! Choosing a back end, and submitting jobs to it.

use std::{
    fmt,
    path::Path,
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use sendoff_backend::{BackendKind, Options, Settings, options_of};
use sendoff_job::{CommandLine, Output, Work, build};
use sendoff_runner::{Closure, MapTask, Task};
use sendoff_store::{Codec, Folder, Label, Result, bail, err};
use serde::Serialize;

use crate::{
    Array, Command, Job, advice,
    executor_ref::ExecutorRef,
    job_ref::JobRef,
    local_executor::{Labels, LocalExecutor},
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
    settings: Arc<Settings>,
    key: Option<String>,
}

impl Executor {
    fn new(backend: impl Into<Option<BackendKind>>, folder: &Path) -> Result<Self> {
        build::way_in()?;
        let (backend, (must_announce, settings, key)) = (backend.into(), Default::default());
        let (given, folder) = (folder.into(), Folder::new(folder)?);
        Ok(Self { folder, given, backend, must_announce, settings, key })
    }

    /// The back end that `SENDOFF_EXECUTOR` names, or else the Flux instance that this process is
    /// in, or else Slurm if it is installed, or else the local one. A failing scheduler is picked too.
    ///
    /// It says which when it first submits.
    pub fn auto(folder: impl AsRef<Path>) -> Result<Self> {
        let chosen = std::env::var_os(CHOICE).map(|name| name.to_string_lossy().into_owned());
        let chosen = chosen.filter(|name| !name.is_empty() && name != "auto");
        let backend = chosen.map(|name| parse_backend(&name, CHOICE)).transpose()?;
        Ok(Self { must_announce: Arc::new(true.into()), ..Self::new(backend, folder.as_ref())? })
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

    fn announce(&self) -> Result<()> {
        let kind = self.kind()?;
        let why = self.backend.map_or(kind.why_detected(), |_| "SENDOFF_EXECUTOR names it");
        let place = self.settings.login.as_ref().map(|login| format!(" on {login}"));
        sendoff_store::info!("using the {kind} executor{}, since {why}", place.unwrap_or_default());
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

    /// An executor that submits under `key` whatever has no key of its own; see [`Task::key`].
    ///
    /// This is how an array of commands or of different tasks gets a key.
    #[must_use = "this executor is unchanged; use the one returned"]
    pub fn with_key(&self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self.clone() }
    }

    fn codec(&self) -> Codec {
        self.settings.codec.unwrap_or_default()
    }

    fn labels<I, R>(&self) -> Labels {
        (Label::of::<I>(self.codec()), Label::of::<R>(self.codec()))
    }

    fn start(&self, work: Work, key: Option<String>, labels: Labels) -> Result<JobRef> {
        sendoff_backend::validate(&self.settings)?;
        if self.must_announce.swap(false, SeqCst) {
            self.announce()?;
        }
        self.target().submit(work, key.or_else(|| self.key.clone()), labels)
    }

    /// Queues a closure. The job goes on if its handle is dropped or this process exits.
    ///
    /// # Errors
    ///
    /// If the options are wrong, the folder cannot be written or the scheduler refuses. No job is
    /// left behind then. If the site's limit on queued jobs is reached, it waits.
    pub fn submit<R>(&self, task: Task<R>) -> Result<Job<R>> {
        let mut closure = Closure::from(task);
        let key = closure.key.take();
        Job::whole(self.start(Work::Closure(closure.into_writer()), key, self.labels::<(), R>())?)
    }

    /// Queues different closures as one array.
    pub fn submit_all<R>(&self, tasks: impl IntoIterator<Item = Task<R>>) -> Result<Array<R>> {
        let mut source = input_source(tasks, |task, buffer| {
            let closure = Closure::from(task);
            refuse_item_key(&closure.key)?;
            closure.append_to(buffer, self.codec())
        });
        self.start(Work::Closures(&mut source), None, self.labels::<Task<R>, R>()).map(Array::new)
    }

    /// Queues a closure once for each input, as an array. The captures are stored once.
    ///
    /// Each item is a scheduler job of its own, unless [`Options::workers`] packs them into a few.
    /// The inputs are written as they come, so they need not fit in memory.
    ///
    /// ```
    /// # sendoff::init();
    /// # let folder = tempfile::tempdir()?;
    /// # let executor = sendoff::Executor::local(&folder)?;
    /// use sendoff::{Options, task};
    ///
    /// let table = vec![1, 10, 100];
    /// let packed = executor.with(Options::new().workers(2));
    /// let array = packed.map(0..3, task!([table], |_, i: usize| Ok(table[i] * 2)))?;
    /// assert_eq!(array.results().sum::<sendoff::Result<u32>>()?, 222);
    /// # anyhow::Ok(())
    /// ```
    pub fn map<I: Serialize, R>(
        &self,
        inputs: impl IntoIterator<Item = I>,
        task: MapTask<I, R>,
    ) -> Result<Array<R>> {
        let mut closure = Closure::from(task);
        let (key, labels) = (closure.key.take(), self.labels::<I, R>());
        let mut source = input_source(inputs, |item, buffer| labels.0.encode(&item, buffer));
        let work = Work::Map(closure.into_writer(), &mut source);
        self.start(work, key, labels.clone()).map(Array::new)
    }

    /// Queues a program. It succeeds if it exits with 0.
    ///
    /// ```
    /// # sendoff::init();
    /// # let folder = tempfile::tempdir()?;
    /// # let executor = sendoff::Executor::local(&folder)?;
    /// let job = executor.command(["echo", "hello"])?;
    /// job.result()?;
    /// assert_eq!(job.stdout()?, "hello\n");
    /// # anyhow::Ok(())
    /// ```
    pub fn command(&self, command: impl Into<Command>) -> Result<Job<Output>> {
        let command = command.into();
        command.line.validate()?;
        advice::give(&command, &self.settings);
        let work = with_script(Work::Command(command.line), command.script);
        Job::whole(self.start(work, command.key, command_labels())?)
    }

    /// Queues programs as one array.
    pub fn map_commands(
        &self,
        commands: impl IntoIterator<Item: Into<Command>>,
    ) -> Result<Array<Output>> {
        let labels = command_labels();
        let mut commands = commands.into_iter().map(Into::<Command>::into).peekable();
        commands.peek().into_iter().for_each(|first| advice::give(first, &self.settings));
        let shared = commands.peek().and_then(|first| first.script.clone());
        let mut source = input_source(commands, |Command { line, key, script }, buffer| {
            refuse_item_key(&key)?;
            if script.is_some() && script != shared {
                bail!("an array can run one script, as its first item; submit the others apart");
            }
            line.validate().and_then(|()| labels.0.encode(&line, buffer))
        });
        let work = with_script(Work::Commands(&mut source), shared.clone());
        self.start(work, None, labels.clone()).map(Array::new)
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
            .finish()
    }
}

pub(crate) fn parse_backend(name: &str, source: &str) -> Result<BackendKind> {
    BackendKind::ALL.into_iter().find(|kind| kind.name() == name).ok_or_else(|| {
        let names = BackendKind::ALL.map(BackendKind::name).join(", ");
        err!("{source} is {name:?}; use one of auto, {names}")
    })
}

/// Makes a function that appends the next encoded item to a buffer, or returns `false`.
fn input_source<T>(
    items: impl IntoIterator<Item = T>,
    mut encode: impl FnMut(T, &mut Vec<u8>) -> Result<()>,
) -> impl FnMut(&mut Vec<u8>) -> Result<bool> {
    let mut items = items.into_iter();
    move |buffer| items.next().map_or(Ok(false), |item| encode(item, buffer).map(|()| true))
}

fn with_script(commands: Work, script: Option<Arc<[u8]>>) -> Work {
    match script {
        Some(text) => Work::Script(text, commands.into()),
        None => commands,
    }
}

/// A command's JSON needs a codec that describes itself, whichever the options name.
fn command_labels() -> Labels {
    (Label::of::<CommandLine>(Codec::MessagePack), Label::of::<Output>(Codec::MessagePack))
}

fn refuse_item_key(key: &Option<String>) -> Result<()> {
    match key {
        None => Ok(()),
        Some(key) => Err(err!(
            "an item of an array has the key {key:?}, and only a whole array can have one; use Executor::with_key"
        )),
    }
}
