//! Loading a job's task, and running it on one item.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use sendoff_job::{CommandLine, Shape, StoredJob};
use sendoff_store::{Codec, Ending, Inputs, PendingFile, Sealed, codec, err, files::READABLE};

use super::{
    command::{self, CommandControl},
    outcome::{catch, run_body},
    parent_results::ParentResults,
};
use crate::{Body, Context, Delivery, FromTask, address, context};

enum Loaded {
    Closure(Body),
    Map(Body, Inputs),
    Closures(Inputs),
    Command(CommandLine),
    Commands(Inputs),
}

pub(crate) struct LoadedTask {
    source: Loaded,
    /// It is `None` inline, where the process is the user's own.
    control: Option<Arc<CommandControl>>,
    parents: Option<ParentResults>,
}

impl LoadedTask {
    pub fn load(job: &StoredJob, control: Option<Arc<CommandControl>>) -> Result<Self, Ending> {
        let (inputs, task) =
            (|| Inputs::open(&job.paths.inputs()), || Sealed::open(&job.paths.task()));
        let body = || task().and_then(|mut task| address::load(&task.label, &mut task.body));
        let source = catch(|| {
            Ok(match job.spec.shape {
                Shape::Closure => Loaded::Closure(body()?),
                Shape::Map => Loaded::Map(body()?, inputs()?),
                Shape::Closures => Loaded::Closures(inputs()?),
                Shape::Command => Loaded::Command(task()?.decode()?),
                Shape::Commands => Loaded::Commands(inputs()?),
            })
        })?;
        Ok(Self { source, control, parents: job.input_array()?.cloned().map(ParentResults::new) })
    }

    /// Says that the items before `end` are next, so that their inputs can be read together.
    pub fn expect_up_to(&mut self, end: u64) {
        self.parents.iter_mut().for_each(|parents| parents.expect_up_to(end));
    }

    fn parent_result(&mut self, context: &Context) -> Result<Option<Vec<u8>>, Ending> {
        self.parents.as_mut().map(|parents| parents.take(context.index)).transpose()
    }

    /// The command of the context's item, if that is a command.
    pub fn command(&mut self, context: &Context) -> Result<Option<CommandLine>, Ending> {
        let line = match &mut self.source {
            Loaded::Command(line) => line.clone(),
            Loaded::Commands(inputs) => {
                context.shared.job.spec.input.decode(inputs.get(context.index)?, &"the command")?
            }
            _ => return Ok(None),
        };
        Ok(Some(match self.parent_result(context)?.zip(self.parents.as_ref()) {
            Some((result, parents)) => command::on_result(&line, context, &parents.array, &result)?,
            None => line,
        }))
    }

    /// Runs the context's item.
    pub fn run(&mut self, context: &Context, to: Delivery) -> Ending {
        self.try_run(context, to).unwrap_or_else(|ending| ending)
    }

    fn try_run(&mut self, context: &Context, to: Delivery) -> Result<Ending, Ending> {
        if let Some(line) = self.command(context)? {
            return catch(|| command::run(&line, context, self.control.as_deref(), to));
        }
        let (label, given) = (&context.shared.job.spec.input, self.parent_result(context)?);
        catch(|| match &mut self.source {
            Loaded::Closure(body) => Ok(run_body(body, context, &[], to)),
            Loaded::Map(body, inputs) => Ok(run_body(
                body,
                context,
                given.as_deref().map_or_else(|| inputs.get(context.index), Ok)?,
                to,
            )),
            Loaded::Closures(inputs) => {
                let mut body = address::load(label, &mut inputs.get(context.index)?)?;
                Ok(run_body(&mut body, context, &[], to))
            }
            Loaded::Command(_) | Loaded::Commands(_) => Err(err!("the job has no closure")),
        })
    }

    /// Runs the one item that this process is for, and writes its result to the item's folder.
    pub fn run_alone(&mut self, context: &Context) -> Ending {
        let shared = &context.shared;
        let result = context.unit().result(context.attempt, context.rank());
        let ending = self.run(context, Delivery::File(&result));
        if ending == Ending::Completed {
            let _ = shared.retire();
        }
        if shared.is_connection_lost.load(SeqCst) {
            shared.tell(&FromTask::ConnectionLost);
        }
        if let Some(bytes) = typed_error(context) {
            let path = context.unit().typed_error(context.attempt, context.rank());
            let _ = PendingFile::holding(&path, READABLE, &bytes).and_then(PendingFile::replace);
        }
        shared.flush_progress();
        shared.finish_metrics(false);
        ending
    }
}

/// The encoded error of a type that the task has named, if its last call has returned one.
pub(super) fn typed_error(context: &Context) -> Option<Vec<u8>> {
    let (typed, mut bytes) = (context::take_typed_error(context)?, Vec::new());
    codec::encode(Codec::MessagePack, &typed, &mut bytes).ok().map(|()| bytes)
}
