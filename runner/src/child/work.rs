//! Loading a job's task, and running it on one item.

use std::sync::Arc;

use sendoff_job::{Shape, StoredJob, command::CommandLine};
use sendoff_store::{
    Cause, Error, ErrorKind, Failure, Result, inputs::Inputs, journal::Ending, sealed::Sealed,
};

use super::{
    command::{self, Control},
    panics,
};
use crate::{
    Context,
    address::Code,
    task::{Body, Delivery},
};

enum Source {
    Closure(Body),
    Map(Body, Inputs),
    Closures(Inputs),
    Command(CommandLine),
    Commands(Inputs),
}

pub(crate) struct Work {
    source: Source,
    /// `None` inline, where the process is the user's own.
    control: Option<Arc<Control>>,
}

fn cannot_start(error: Error) -> Failure {
    Failure::Launch { message: error.to_string() }
}

impl Work {
    pub fn load(job: &StoredJob, control: Option<Arc<Control>>) -> Result<Self, Failure> {
        let inputs = || Inputs::open(&job.inputs_path());
        let body = || {
            let mut task = Sealed::open(&job.task_path())?;
            Code::read(&mut task.body)?.enter(&task.label, &mut task.body)
        };
        let load = || {
            Ok(match job.spec.shape {
                Shape::Closure => Source::Closure(body()?),
                Shape::Map => Source::Map(body()?, inputs()?),
                Shape::Closures => Source::Closures(inputs()?),
                Shape::Command => Source::Command(Sealed::open(&job.task_path())?.decode()?),
                Shape::Commands => Source::Commands(inputs()?),
            })
        };
        Ok(Self { source: panics::catch(load)?.map_err(cannot_start)?, control })
    }

    /// Runs the context's item. A stop is given as `Yielded`; the supervisor knows any better cause.
    pub fn run(&mut self, context: &Context, delivery: Delivery) -> Ending {
        let (label, control) = (&context.shared.job.spec.input, self.control.as_deref());
        let call = || -> Result<Ending> {
            Ok(match &mut self.source {
                Source::Closure(body) => ending_of(body(context, &[], delivery)),
                Source::Map(body, inputs) => {
                    ending_of(body(context, inputs.get(context.index)?, delivery))
                }
                Source::Closures(inputs) => {
                    let mut task = inputs.get(context.index)?;
                    ending_of(Code::read(&mut task)?.enter(label, &mut task)?(
                        context,
                        &[],
                        delivery,
                    ))
                }
                Source::Command(line) => command::run(line, context, control, delivery)?,
                Source::Commands(inputs) => {
                    let line = label.decode(inputs.get(context.index)?, &"the command")?;
                    command::run(&line, context, control, delivery)?
                }
            })
        };
        panics::catch(call).and_then(|ran| ran.map_err(cannot_start)).unwrap_or_else(Ending::Failed)
    }
}

pub(crate) fn ending_of(returned: anyhow::Result<()>) -> Ending {
    let is_stop = |cause: &(dyn std::error::Error + 'static)| {
        cause.downcast_ref::<Error>().is_some_and(|error| error.kind() == ErrorKind::Stopped)
    };
    match returned {
        Ok(()) => Ending::Completed,
        Err(error) if error.chain().any(is_stop) => Ending::Interrupted(Cause::Yielded),
        Err(error) => {
            let chain =
                error.chain().take(64).map(|cause| panics::shorten(cause.to_string())).collect();
            Ending::Failed(Failure::Task { chain })
        }
    }
}
