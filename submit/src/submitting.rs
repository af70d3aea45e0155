//! Turning closures and commands into jobs.

use std::sync::Arc;

use sendoff_backend::Options;
use sendoff_job::{CommandLine, Output, Request, Work, captured};
use sendoff_runner::{Closure, MapTask, Task};
use sendoff_store::{Codec, Fingerprint, Label, Result, bail, err, info};
use serde::Serialize;

use crate::{Array, Command, Executor, Job, advice, job_ref::JobRef};

impl Executor {
    fn codec(&self) -> Codec {
        self.settings.codec.unwrap_or_default()
    }

    /// The request for work that has this key and this cache of its own. `shared` fingerprints what its items share.
    fn request(
        &self,
        (input, result): (Label, Label),
        (key, cache): (Option<String>, Option<String>),
        shared: impl FnOnce() -> Result<Fingerprint>,
    ) -> Result<Request> {
        sendoff_backend::validate(&self.settings)?;
        let (key, cache) = (key.or_else(|| self.key.clone()), cache.or_else(|| self.cache.clone()));
        match (key.as_deref(), cache.as_deref()) {
            (Some(""), _) => bail!("a key is empty; give the job a name of its own, or no key"),
            (_, Some("")) => bail!("a cache's name is empty; give it one, or no cache"),
            (Some(key), Some(cache)) => bail!(
                "the job has the key {key:?}, which names one job, and the cache {cache:?}, which names results; keep one"
            ),
            _ => {}
        }
        let request = Request { key, cache, ..Request::of(input, result) };
        Ok(if request.is_compared() { Request { captures: shared()?, ..request } } else { request })
    }

    fn request_for<I, R>(&self, closure: &mut Closure) -> Result<Request> {
        let labels = (Label::of::<I>(self.codec()), Label::of::<R>(self.codec()));
        self.request(labels, (closure.key.take(), closure.cache.take()), || closure.fingerprint())
    }

    /// `own` is the command, unless each item has its own.
    fn request_for_commands(&self, own: Option<&Command>) -> Result<Request> {
        // A command's JSON needs a codec that describes itself, whichever the options name.
        let labels =
            (Label::of::<CommandLine>(Codec::MessagePack), Label::of::<Output>(Codec::MessagePack));
        let names = own.map(|own| (own.key.clone(), own.cache.clone())).unwrap_or_default();
        let line = || own.map(|own| own.line.fingerprint()).transpose();
        self.request(labels, names, || Fingerprint::of(&(line()?, &self.settings.env)))
    }

    fn start(&self, work: Work, request: Request) -> Result<JobRef> {
        self.announce()?;
        let cache = request.cache.clone();
        let job = self.target().submit(work, request)?;
        if let Some(name) = cache {
            let (id, len) = (job.spec().id, job.spec().len);
            let computed = job.spec().computed.as_ref().map_or(len, |own| own.len());
            let resumed = if job.spec().resumes.is_empty() {
                ""
            } else {
                "; what had failed goes on from what it saved"
            };
            match (job.is_array(), job.spec().reuses.first()) {
                (true, _) => info!(
                    "cache {name:?}: job {id} reuses {} of {len} items, and computes {computed}{resumed}",
                    len - computed
                ),
                (false, Some(origin)) => info!("cache {name:?}: job {id} reuses job {origin}"),
                (false, None) => info!("cache {name:?}: job {id} is computed anew{resumed}"),
            }
        }
        Ok(job)
    }

    /// Queues a closure. The job goes on if its handle is dropped or this process exits.
    ///
    /// # Errors
    ///
    /// If the options are wrong, the folder cannot be written or the scheduler refuses. No job is
    /// left behind then. If the site's limit on queued jobs is reached, it waits.
    pub fn submit<R>(&self, task: Task<R>) -> Result<Job<R>> {
        let mut closure = Closure::from(task);
        let request = self.request_for::<(), R>(&mut closure)?;
        Job::whole(self.start(Work::Closure(closure.into_writer()), request)?)
    }

    /// Queues different closures as one array.
    pub fn submit_all<R>(&self, tasks: impl IntoIterator<Item = Task<R>>) -> Result<Array<R>> {
        let labels = (Label::of::<Task<R>>(self.codec()), Label::of::<R>(self.codec()));
        let request = self.request(labels, (None, None), || Ok(Fingerprint::default()))?;
        let is_compared = request.is_compared();
        let mut source = input_source(tasks, |task, buffer| {
            let closure = Closure::from(task);
            refuse_item_key(&closure.key)?;
            if let Some(name) = closure.cache.as_ref().or(self.cache.as_ref()) {
                bail!(
                    "the cache {name:?} cannot tell the closures of submit_all apart; use map, or submit each"
                );
            }
            closure.append_to(buffer, self.codec())?;
            is_compared.then(|| closure.fingerprint()).transpose()
        });
        self.start(Work::Closures(&mut source), request).map(Array::new)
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
        let request = self.request_for::<I, R>(&mut closure)?;
        let mut source = input_source(inputs, |item, buffer| {
            request.input.encode(&item, buffer)?;
            request.is_compared().then(|| captured::fingerprint(&item)).transpose()
        });
        self.start(Work::Map(closure.into_writer(), &mut source), request.clone()).map(Array::new)
    }

    /// Queues a closure once for each of an array's results. Each item waits for its own parent alone.
    ///
    /// An item whose parent fails or is cancelled fails with [`Failure::Dependency`](crate::Failure::Dependency),
    /// and one whose parent is pruned is pruned. No submitter has to stay alive.
    ///
    /// ```
    /// # sendoff::init();
    /// # let folder = tempfile::tempdir()?;
    /// # let executor = sendoff::Executor::local(&folder)?;
    /// use sendoff::task;
    ///
    /// let squares = executor.map(1..=3, task!(|_, n: u32| Ok(n * n)))?;
    /// let halves = executor.map_results(&squares, task!(|_, n: u32| Ok(n / 2)))?;
    /// // A handle that is captured is waited for.
    /// let sum = executor.submit(task!([halves], |_| Ok(halves.results().sum::<sendoff::Result<u32>>()?)))?;
    /// assert_eq!(sum.result()?, 6);
    /// # anyhow::Ok(())
    /// ```
    pub fn map_results<I, R>(&self, parents: &Array<I>, task: MapTask<I, R>) -> Result<Array<R>> {
        let theirs = parents.target().0.spec().result.codec;
        if let Some(ours) = self.settings.codec.filter(|ours| *ours != theirs) {
            bail!(
                "the results of job {} are in {theirs:?}, and the option codec is {ours:?}; unset it",
                parents.id()
            );
        }
        let (executor, mut closure) =
            (self.with(Options::new().codec(theirs)), Closure::from(task));
        let request = on_results(executor.request_for::<I, R>(&mut closure)?, parents)?;
        let mut source = input_source(0..parents.len(), |_, _| Ok(None));
        executor.start(Work::Map(closure.into_writer(), &mut source), request).map(Array::new)
    }

    /// Like [`map_results`](Self::map_results), for a program.
    ///
    /// In its words, `{result}` stands for its parent's result, and `{NAME}` for a field of that or of
    /// the parent's input. The file `$SENDOFF_INPUT` holds the result as JSON, and `$SENDOFF_INPUT_DIR` is
    /// the parent's own folder.
    pub fn map_command_on_results<I>(
        &self,
        parents: &Array<I>,
        command: impl Into<Command>,
    ) -> Result<Array<Output>> {
        let command = command.into();
        command.line.validate()?;
        if parents.target().0.spec().result.codec != Codec::MessagePack {
            bail!(
                "the results of job {} are in bincode, which no command can read; use map_results",
                parents.id()
            );
        }
        advice::give(&command, &self.settings);
        let request = on_results(self.request_for_commands(Some(&command))?, parents)?;
        let encode = |_, buffer: &mut _| request.input.encode(&command.line, buffer).map(|()| None);
        let mut source = input_source(0..parents.len(), encode);
        let work = with_script(Work::Commands(&mut source), command.script.clone());
        self.start(work, request.clone()).map(Array::new)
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
        let request = self.request_for_commands(Some(&command))?;
        Job::whole(self.start(with_script(Work::Command(command.line), command.script), request)?)
    }

    /// Queues programs as one array.
    pub fn map_commands(
        &self,
        commands: impl IntoIterator<Item: Into<Command>>,
    ) -> Result<Array<Output>> {
        let request = self.request_for_commands(None)?;
        let mut commands = commands.into_iter().map(Into::<Command>::into).peekable();
        commands.peek().into_iter().for_each(|first| advice::give(first, &self.settings));
        let shared = commands.peek().and_then(|first| first.script.clone());
        let mut source = input_source(commands, |Command { line, key, cache, script }, buffer| {
            refuse_item_key(&key)?;
            if let Some(name) = cache.filter(|name| Some(name) != self.cache.as_ref()) {
                bail!(
                    "an item of an array has the cache {name:?}, and only a whole array can have one; use Executor::with_cache"
                );
            }
            if script.is_some() && script != shared {
                bail!("an array can run one script, as its first item; submit the others apart");
            }
            line.validate().and_then(|()| request.input.encode(&line, buffer))?;
            request.is_compared().then(|| line.fingerprint()).transpose()
        });
        let work = with_script(Work::Commands(&mut source), shared.clone());
        self.start(work, request.clone()).map(Array::new)
    }
}

/// Under a key, other parents make other work. A cache compares each item's parent instead.
fn on_results<I>(request: Request, parents: &Array<I>) -> Result<Request> {
    let mut captures = request.captures;
    if request.key.is_some() {
        captures = captures.then(captured::fingerprint(parents)?);
    }
    Ok(Request { each_result: Some(parents.id()), captures, ..request })
}

/// Makes a function that appends the next encoded item to a buffer. `encode` may give its fingerprint.
fn input_source<T>(
    items: impl IntoIterator<Item = T>,
    mut encode: impl FnMut(T, &mut Vec<u8>) -> Result<Option<Fingerprint>>,
) -> impl FnMut(&mut Vec<u8>) -> Result<Option<Fingerprint>> {
    let mut items = items.into_iter();
    move |buffer| {
        items.next().map(|item| encode(item, buffer).map(Option::unwrap_or_default)).transpose()
    }
}

fn with_script(commands: Work, script: Option<Arc<[u8]>>) -> Work {
    match script {
        Some(text) => Work::Script(text, commands.into()),
        None => commands,
    }
}

fn refuse_item_key(key: &Option<String>) -> Result<()> {
    match key {
        None => Ok(()),
        Some(key) => Err(err!(
            "an item of an array has the key {key:?}, and only a whole array can have one; use Executor::with_key"
        )),
    }
}
