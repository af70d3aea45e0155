//! Closures with their captures, as `task!` makes them and as a job rebuilds them.

use std::{fmt, io::Read, marker::PhantomData};

use sendoff_job::WriteClosure;
use sendoff_store::{Codec, Label, Result, Sink, codec, sealed};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Body, Context, address::Code};

/// Captures whose type is forgotten, but which still encode without a call per byte.
trait Captures: Send {
    fn to_file(&self, codec: Codec, sink: &mut Sink) -> Result<(), String>;
    fn to_buffer(&self, codec: Codec, buffer: &mut Vec<u8>) -> Result<(), String>;
    fn label(&self, codec: Codec) -> Label;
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
}

/// A task without its types.
pub struct Closure {
    code: Code,
    captures: Box<dyn Captures>,
    pub key: Option<String>,
}

impl Closure {
    /// What the job model stores this closure with.
    pub fn into_writer(self) -> WriteClosure {
        Box::new(move |path, codec| {
            let encode = |sink: &mut Sink| {
                self.code.write(sink).and_then(|()| self.captures.to_file(codec, sink))
            };
            sealed::pending(path, &self.captures.label(codec), encode)?.replace()
        })
    }

    /// Encodes the task as an array's input.
    pub fn append_to(&self, buffer: &mut Vec<u8>, codec: Codec) -> Result<()> {
        let encoded = self.code.write(buffer).and_then(|()| self.captures.to_buffer(codec, buffer));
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
    /// state, and queues nothing. Neither code nor captures are compared.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.key = Some(key.into());
        self
    }
}

impl<I, R> MapTask<I, R> {
    /// Names the array. Mapping under a key that the folder has attaches to that array, in any
    /// state, and queues nothing. Neither code, captures nor inputs are compared.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.key = Some(key.into());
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

/// What `task!` calls. `rebuild` is a plain function, so the closure can use nothing unlisted.
pub fn task<C, F, R>(captures: C, rebuild: fn(C) -> F) -> Task<R>
where
    C: Serialize + DeserializeOwned + Send + 'static,
    F: FnOnce(&Context) -> anyhow::Result<R> + 'static,
    R: Serialize,
{
    let code = Code::of(enter_task::<C, F, R>, rebuild);
    Task(Closure { code, captures: Box::new(captures), key: None }, PhantomData)
}

/// What `task!` calls for a closure with an input. The marker lets `I` be inferred before the body.
pub fn map_task<I, C, F, R>(_: PhantomData<I>, captures: C, rebuild: fn(C) -> F) -> MapTask<I, R>
where
    I: DeserializeOwned,
    C: Serialize + DeserializeOwned + Send + 'static,
    F: Fn(&Context, I) -> anyhow::Result<R> + 'static,
    R: Serialize,
{
    let code = Code::of(enter_map::<I, C, F, R>, rebuild);
    MapTask(Closure { code, captures: Box::new(captures), key: None }, PhantomData)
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
    rebuild: fn(C) -> F,
    label: &Label,
    captures: &mut dyn Read,
) -> Result<Body>
where
    I: DeserializeOwned,
    C: DeserializeOwned,
    F: Fn(&Context, I) -> anyhow::Result<R> + 'static,
    R: Serialize,
{
    let closure = rebuild(label.decode(captures, &"the task")?);
    let input_label = Label::of::<I>(label.codec);
    Ok(Box::new(move |context, input, delivery| {
        let result = closure(context, input_label.decode(input, &"the input")?)?;
        Ok(delivery.deliver(input_label.codec, &result)?)
    }))
}
