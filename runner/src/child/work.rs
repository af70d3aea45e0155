//! Loading a job's task, and running it on one item.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use sendoff_job::{CommandLine, Shape, StoredJob};
use sendoff_store::{Ending, Inputs, Sealed};

use super::{
    command::{self, CommandControl},
    outcome::{catch, run_body},
};
use crate::{Body, Context, Delivery, FromTask, address};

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
        Ok(Self { source, control })
    }

    /// Runs the context's item.
    pub fn run(&mut self, context: &Context, to: Delivery) -> Ending {
        let (label, control) = (&context.shared.job.spec.input, self.control.as_deref());
        let ran = catch(|| match &mut self.source {
            Loaded::Closure(body) => Ok(run_body(body, context, &[], to)),
            Loaded::Map(body, inputs) => {
                Ok(run_body(body, context, inputs.get(context.index)?, to))
            }
            Loaded::Closures(inputs) => {
                let mut body = address::load(label, &mut inputs.get(context.index)?)?;
                Ok(run_body(&mut body, context, &[], to))
            }
            Loaded::Command(line) => command::run(line, context, control, to),
            Loaded::Commands(inputs) => {
                let line = label.decode(inputs.get(context.index)?, &"the command")?;
                command::run(&line, context, control, to)
            }
        });
        ran.unwrap_or_else(|ending| ending)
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
        shared.flush_progress();
        ending
    }
}
