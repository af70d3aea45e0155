//! Where jobs are submitted and found.

use std::{fmt, path::Path, sync::Arc};

use sendoff_backend::{Settings, Slurm, options_of};
use sendoff_runner::{
    Kind, build,
    command::Line,
    job::{Draft, Work},
    task::Closure,
};
use sendoff_store::{Folder, codec, error, sealed::Label};
use serde::Serialize;

use crate::{
    Array, Codec, Command, ErrorKind, Handle, Job, JobId, MapTask, Options, Output, Result, Task,
    core::Core, handle,
};

/// Picks the back end for [`Executor::auto`].
const CHOICE: &str = "SENDOFF_EXECUTOR";

/// Submits jobs to one back end, and keeps them in one folder.
///
/// The folder must be on a file system that the nodes share. It is made when the first job is
/// submitted. Every constructor fails if [`init`](crate::init) has not been called.
#[derive(Clone, Debug)]
pub struct Executor {
    folder: Folder,
    backend: Kind,
    settings: Arc<Settings>,
    key: Option<String>,
}

impl Executor {
    fn new(backend: Kind, folder: &Path) -> Result<Self> {
        build::way_in()?;
        if backend == Kind::Slurm && !Slurm::is_installed() {
            let message = "Slurm is not installed here (no `sbatch` in PATH); run this on a cluster's login node, \
                           or use the local executor";
            return Err(error::new(ErrorKind::Unreachable, message));
        }
        Ok(Self { folder: Folder::new(folder)?, backend, settings: Default::default(), key: None })
    }

    /// The back end that `SENDOFF_EXECUTOR` names, or else the scheduler that is installed, or else
    /// the local one. A scheduler that is installed is picked even if it is failing.
    pub fn auto(folder: impl AsRef<Path>) -> Result<Self> {
        let chosen = std::env::var_os(CHOICE).map(|name| name.to_string_lossy().into_owned());
        let (backend, why) = match chosen.filter(|name| !name.is_empty() && name != "auto") {
            Some(name) => (kind(&name, CHOICE)?, "SENDOFF_EXECUTOR names it"),
            None if Kind::detect() == Kind::Local => (Kind::Local, "no scheduler is installed"),
            None => (Kind::detect(), "it is installed"),
        };
        let executor = Self::new(backend, folder.as_ref())?;
        sendoff_store::info!("using the {backend} executor, since {why}");
        Ok(executor)
    }

    /// Submits to Slurm. Each job's sbatch file stays in its folder.
    pub fn slurm(folder: impl AsRef<Path>) -> Result<Self> {
        Self::new(Kind::Slurm, folder.as_ref())
    }

    /// Runs jobs as detached processes on this machine, queued within its CPUs.
    pub fn local(folder: impl AsRef<Path>) -> Result<Self> {
        Self::new(Kind::Local, folder.as_ref())
    }

    /// Runs each job in the thread that submits it, before `submit` returns, where a debugger can follow.
    ///
    /// A closure prints to this process's own streams, and has its environment and directory. There
    /// are no time limits, setup lines or interruptions.
    pub fn inline(folder: impl AsRef<Path>) -> Result<Self> {
        Self::new(Kind::Inline, folder.as_ref())
    }

    /// The back end with this [`name`](Self::name), or `auto`.
    pub fn named(name: &str, folder: impl AsRef<Path>) -> Result<Self> {
        if name == "auto" {
            Self::auto(folder)
        } else {
            Self::new(kind(name, "the executor")?, folder.as_ref())
        }
    }

    /// The back end's name, such as `slurm` or `local`.
    pub fn name(&self) -> &'static str {
        self.backend.name()
    }

    /// The folder, as an absolute path.
    pub fn folder(&self) -> &Path {
        self.folder.root()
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

    fn draft(&self) -> Result<Draft> {
        Draft::new(&self.folder, self.backend, (*self.settings).clone())
    }

    fn start(
        &self,
        work: Work,
        key: Option<String>,
        input: Label,
        result: Label,
    ) -> Result<Arc<Core>> {
        Core::submit(self.draft()?, work, key.or_else(|| self.key.clone()), input, result)
    }

    /// Queues a closure. The job goes on if its handle is dropped or this process exits.
    ///
    /// # Errors
    ///
    /// If the options are wrong, the folder cannot be written or the scheduler refuses. No job is
    /// left behind then. If the site's limit on queued jobs is reached, it waits.
    pub fn submit<R>(&self, task: Task<R>) -> Result<Job<R>> {
        let mut closure = Closure::from(task);
        let (key, codec) = (closure.key.take(), self.codec());
        Job::whole(self.start(
            Work::Closure(closure),
            key,
            Label::of::<()>(codec),
            Label::of::<R>(codec),
        )?)
    }

    /// Queues different closures as one array.
    pub fn submit_all<R>(&self, tasks: impl IntoIterator<Item = Task<R>>) -> Result<Array<R>> {
        let codec = self.codec();
        let mut feed = feed(tasks, |task, buffer| {
            let closure = Closure::from(task);
            refuse_item_key(&closure.key)?;
            closure.append_to(buffer, codec)
        });
        self.start(
            Work::Closures(&mut feed),
            None,
            Label::of::<Task<R>>(codec),
            Label::of::<R>(codec),
        )
        .map(Array::new)
    }

    /// Queues a closure once for each input, as an array. The captures are stored once.
    ///
    /// Each item is a scheduler job of its own, unless [`Options::workers`] packs them into a few.
    /// The inputs are written as they come, so they need not fit in memory.
    pub fn map<I: Serialize, R>(
        &self,
        inputs: impl IntoIterator<Item = I>,
        task: MapTask<I, R>,
    ) -> Result<Array<R>> {
        let mut closure = Closure::from(task);
        let (key, input) = (closure.key.take(), Label::of::<I>(self.codec()));
        let mut feed = feed(inputs, |item, buffer| encode(&input, &item, buffer));
        self.start(Work::Map(closure, &mut feed), key, input.clone(), Label::of::<R>(self.codec()))
            .map(Array::new)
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
        let Command { line, key } = command.into();
        line.validate()?;
        let (input, result) = command_labels();
        Job::whole(self.start(Work::Command(line), key, input, result)?)
    }

    /// Queues programs as one array.
    pub fn map_commands(
        &self,
        commands: impl IntoIterator<Item: Into<Command>>,
    ) -> Result<Array<Output>> {
        let (input, result) = command_labels();
        let mut feed = feed(commands, |command, buffer| {
            let Command { line, key } = command.into();
            refuse_item_key(&key)?;
            line.validate().and_then(|()| encode(&input, &line, buffer))
        });
        self.start(Work::Commands(&mut feed), None, input.clone(), result).map(Array::new)
    }

    /// The handle of a job or an item in this folder, by its [`JobId`] or that id's text.
    ///
    /// Any build of any program can attach, whichever back end the job is on. Whether the result
    /// decodes as `R` shows when it is read.
    pub fn attach<R>(&self, id: impl fmt::Display) -> Result<Job<R>> {
        let id: JobId = id.to_string().parse()?;
        let core = Core::open(&self.folder, id)?;
        match id.index() {
            Some(index) => Ok(Job::new(core, index)),
            None => Job::whole(core),
        }
    }

    /// The handle of an array in this folder. A single job is an array of one.
    pub fn attach_array<R>(&self, id: impl fmt::Display) -> Result<Array<R>> {
        Core::open(&self.folder, id.to_string().parse()?).map(Array::new)
    }

    /// The folder's jobs and arrays, newest first. They are read as the iterator advances.
    pub fn jobs(&self) -> impl Iterator<Item = Result<Handle>> + use<> {
        handle::newest_first(self.folder.clone(), "")
    }

    /// The job that `text` stands for: its id, its key, the start of its id, its name (the newest
    /// with that name), or its scheduler's id. Any of the first four may end in `_INDEX`.
    pub fn find(&self, text: &str) -> Result<Handle> {
        handle::find(&self.folder, text)
    }

    /// The script that a job with these options would be submitted with. Nothing is written.
    pub fn script(&self) -> Result<String> {
        self.backend.backend(&self.folder).render(&self.draft()?.launch(None)?)
    }

    /// The script that an array of `len` items, or its first part, would be submitted with.
    pub fn script_for_array(&self, len: usize) -> Result<String> {
        self.backend.backend(&self.folder).render(&self.draft()?.launch(Some(len as u64))?)
    }

    /// Asks the scheduler whether it would take a job with these options, and returns its words.
    /// Nothing is queued.
    pub fn check(&self) -> Result<String> {
        self.backend.backend(&self.folder).check(&self.draft()?.launch(None)?)
    }
}

fn kind(name: &str, source: &str) -> Result<Kind> {
    Kind::ALL.into_iter().find(|kind| kind.name() == name).ok_or_else(|| {
        error::invalid(format!(
            "{source} is {name:?}; use one of auto, {}",
            Kind::ALL.map(Kind::name).join(", ")
        ))
    })
}

fn feed<T>(
    items: impl IntoIterator<Item = T>,
    mut encode: impl FnMut(T, &mut Vec<u8>) -> Result<()>,
) -> impl FnMut(&mut Vec<u8>) -> Result<bool> {
    let mut items = items.into_iter();
    move |buffer| items.next().map_or(Ok(false), |item| encode(item, buffer).map(|()| true))
}

fn encode(label: &Label, value: &impl Serialize, buffer: &mut Vec<u8>) -> Result<()> {
    codec::encode(label.codec, value, buffer).map_err(|why| label.cannot_encode(&why))
}

/// A command's JSON needs a codec that describes itself, whichever the options name.
fn command_labels() -> (Label, Label) {
    (Label::of::<Line>(Codec::MessagePack), Label::of::<Output>(Codec::MessagePack))
}

fn refuse_item_key(key: &Option<String>) -> Result<()> {
    match key {
        None => Ok(()),
        Some(key) => Err(error::invalid(format!(
            "an item of an array has the key {key:?}, and only a whole array can have one; use Executor::with_key"
        ))),
    }
}
