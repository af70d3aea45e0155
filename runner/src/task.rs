//! Closures with their captures, as `task!` makes them and as a job rebuilds them.

use std::{
    error::Error,
    fmt,
    io::{Read, Write},
    marker::PhantomData,
};

use sendoff_job::{WriteClosure, captured};
use sendoff_store::{
    Codec, Fingerprint, Label, Result, Sink, TypedError, codec, lock, notice::log, sealed,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Body, Context,
    address::{self, Code},
};

/// Captures whose type is forgotten, but which still encode without a call per byte.
trait Captures: Send {
    fn to_file(&self, codec: Codec, sink: &mut Sink) -> Result<(), String>;
    fn to_buffer(&self, codec: Codec, buffer: &mut Vec<u8>) -> Result<(), String>;
    fn label(&self, codec: Codec) -> Label;
    fn fingerprint(&self) -> Result<Fingerprint>;
}

impl<C: Serialize + Send> Captures for C {
    fn to_file(&self, codec: Codec, sink: &mut Sink) -> Result<(), String> {
        codec::encode(codec, self, sink)
    }

    fn to_buffer(&self, codec: Codec, buffer: &mut Vec<u8>) -> Result<(), String> {
        codec::encode(codec, self, buffer)
    }

    fn label(&self, codec: Codec) -> Label {
        Label::of::<C>(codec)
    }

    fn fingerprint(&self) -> Result<Fingerprint> {
        captured::fingerprint(self)
    }
}

/// A task without its types.
pub struct Closure {
    code: Code,
    /// Each of these loads what follows it, and returns that inside a closure of its own.
    wrappers: Vec<Code>,
    captures: Box<dyn Captures>,
    pub key: Option<String>,
    pub cache: Option<String>,
}

impl Closure {
    fn new(code: Code, captures: impl Captures + 'static) -> Self {
        Self { code, wrappers: Vec::new(), captures: Box::new(captures), key: None, cache: None }
    }

    pub fn fingerprint(&self) -> Result<Fingerprint> {
        self.captures.fingerprint()
    }

    fn write_code(&self, to: &mut impl Write) -> Result<(), String> {
        self.wrappers.iter().chain([&self.code]).try_for_each(|code| code.write(to))
    }

    fn keep_errors<E: Error + Serialize + Send + Sync + 'static>(&mut self) {
        self.wrappers.push(Code::of(enter_keeping::<E>, |()| ()));
    }

    /// What the job model stores this closure with.
    pub fn into_writer(self) -> WriteClosure {
        Box::new(move |path, codec| {
            let encode = |sink: &mut Sink| {
                self.write_code(sink).and_then(|()| self.captures.to_file(codec, sink))
            };
            sealed::pending(path, &self.captures.label(codec), encode)?.replace()
        })
    }

    /// Encodes the task as an array's input.
    pub fn append_to(&self, buffer: &mut Vec<u8>, codec: Codec) -> Result<()> {
        let encoded = self.write_code(buffer).and_then(|()| self.captures.to_buffer(codec, buffer));
        encoded.map_err(|why| self.captures.label(codec).cannot_encode(&why))
    }
}

/// A closure with its captures, ready to be submitted. `task!` makes one.
#[must_use = "a task does nothing until it is submitted"]
pub struct Task<R>(Closure, PhantomData<fn() -> R>);

/// A closure over inputs, with its captures, ready to be mapped. `task!` makes one.
#[must_use = "a task does nothing until it is mapped"]
pub struct MapTask<I, R>(Closure, PhantomData<fn(I) -> R>);

impl<R> Task<R> {
    /// Names the job. Submitting under a key that the folder has attaches to that job, in any
    /// state, and queues nothing. If its captures differ, that gives a warning.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.key = Some(key.into());
        self
    }

    /// Computes the result once for each `name` and captures. See [`MapTask::cache`].
    pub fn cache(mut self, name: impl Into<String>) -> Self {
        self.0.cache = Some(name.into());
        self
    }

    /// Keeps an error of the type `E`, anywhere in the chain that the closure returns, for `Error::downcast`.
    ///
    /// Call it once for each type.
    pub fn fails_with<E: Error + Serialize + Send + Sync + 'static>(mut self) -> Self {
        self.0.keep_errors::<E>();
        self
    }
}

impl<I, R> MapTask<I, R> {
    /// Names the array. Mapping under a key that the folder has attaches to that array, in any
    /// state, and queues nothing. If its captures or inputs differ, that gives a warning.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.key = Some(key.into());
        self
    }

    /// Computes each item once for each `name`, captures and input.
    ///
    /// An item that an earlier job has completed, pruned or is still running is reused. One that has
    /// failed, was cancelled or is stale runs again with this build: a stale one from the start, and
    /// the others from their checkpoints. Code is not compared, so change the name when its meaning changes.
    pub fn cache(mut self, name: impl Into<String>) -> Self {
        self.0.cache = Some(name.into());
        self
    }

    /// Like [`Task::fails_with`], for each item.
    pub fn fails_with<E: Error + Serialize + Send + Sync + 'static>(mut self) -> Self {
        self.0.keep_errors::<E>();
        self
    }
}

#[doc(hidden)]
impl<R> From<Task<R>> for Closure {
    fn from(task: Task<R>) -> Self {
        task.0
    }
}

#[doc(hidden)]
impl<I, R> From<MapTask<I, R>> for Closure {
    fn from(task: MapTask<I, R>) -> Self {
        task.0
    }
}

impl<R> fmt::Debug for Task<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("key", &self.0.key).finish_non_exhaustive()
    }
}

impl<I, R> fmt::Debug for MapTask<I, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MapTask").field("key", &self.0.key).finish_non_exhaustive()
    }
}

/// `rebuild` is a plain function, so the closure can use nothing unlisted.
pub fn task<C, F, R>(captures: C, rebuild: fn(C) -> F) -> Task<R>
where
    C: Serialize + DeserializeOwned + Send + 'static,
    F: FnOnce(&Context) -> anyhow::Result<R> + 'static,
    R: Serialize,
{
    Task(Closure::new(Code::of(enter_task::<C, F, R>, rebuild), captures), PhantomData)
}

/// Stands for the types of a map's inputs and results.
pub struct Types<I, R>(PhantomData<fn(I) -> R>);

impl<I, R> Default for Types<I, R> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<I, R> Clone for Types<I, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I, R> Copy for Types<I, R> {}

#[diagnostic::on_unimplemented(
    message = "a map's closure cannot change or give away a capture, since its items share them; begin it with `let mut name = name.clone();`",
    label = "this closure has to be an `Fn(&Context, {I}) -> anyhow::Result<{R}>`"
)]
pub trait MapBody<I, R> {
    fn run(&self, context: &Context, input: I) -> anyhow::Result<R>;
}

#[diagnostic::do_not_recommend]
impl<I, R, F: Fn(&Context, I) -> anyhow::Result<R>> MapBody<I, R> for F {
    fn run(&self, context: &Context, input: I) -> anyhow::Result<R> {
        self(context, input)
    }
}

/// The same for a closure with an input.
pub(crate) fn map_task<I, C, F, R>(captures: C, rebuild: fn((Types<I, R>, C)) -> F) -> MapTask<I, R>
where
    I: DeserializeOwned,
    C: Serialize + DeserializeOwned + Send + 'static,
    F: MapBody<I, R> + 'static,
    R: Serialize,
{
    MapTask(Closure::new(Code::of(enter_map::<I, C, F, R>, rebuild), captures), PhantomData)
}

fn enter_keeping<E>(_: fn(()), label: &Label, rest: &mut dyn Read) -> Result<Body>
where
    E: Error + Serialize + Send + Sync + 'static,
{
    let mut body = address::load(label, rest)?;
    Ok(Box::new(move |context, input, delivery| {
        body(context, input, delivery).inspect_err(|error| {
            let own =
                error.downcast_ref().or_else(|| error.chain().find_map(|it| it.downcast_ref()));
            match own.map(TypedError::of::<E>) {
                Some(Ok(typed)) => *lock(&context.shared.typed_error) = Some(typed),
                Some(Err(why)) => {
                    log(format_args!("the task's error is kept only as text, since {why}"))
                }
                None => {}
            }
        })
    }))
}

fn enter_task<C, F, R>(rebuild: fn(C) -> F, label: &Label, captures: &mut dyn Read) -> Result<Body>
where
    C: DeserializeOwned,
    F: FnOnce(&Context) -> anyhow::Result<R> + 'static,
    R: Serialize,
{
    let (mut closure, codec) = (Some(rebuild(label.decode(captures, &"the task")?)), label.codec);
    Ok(Box::new(move |context, _, delivery| {
        let closure =
            closure.take().ok_or_else(|| anyhow::anyhow!("the closure has already run"))?;
        Ok(delivery.deliver(codec, &closure(context)?)?)
    }))
}

fn enter_map<I, C, F, R>(
    rebuild: fn((Types<I, R>, C)) -> F,
    label: &Label,
    captures: &mut dyn Read,
) -> Result<Body>
where
    I: DeserializeOwned,
    C: DeserializeOwned,
    F: MapBody<I, R> + 'static,
    R: Serialize,
{
    let closure = rebuild((Types::default(), label.decode(captures, &"the task")?));
    let input_label = Label::of::<I>(label.codec);
    Ok(Box::new(move |context, input, delivery| {
        let result = closure.run(context, input_label.decode(input, &"the input")?)?;
        Ok(delivery.deliver(input_label.codec, &result)?)
    }))
}
