//! The files that say what a job does: its task, its inputs and its frozen paths.
//!
//! They depend on no host, so they can be written on one machine and submitted on another.

use std::path::Path;

use sendoff_backend::Settings;
use sendoff_store::{
    Error, Result, error,
    inputs::InputWriter,
    job_dir::JobDir,
    sealed::{self, Label},
};
use serde::{Deserialize, Serialize};

use crate::{Shape, command::CommandLine, environment};

/// Appends the next input to the buffer, or says that there is none.
pub type InputSource<'a> = &'a mut dyn FnMut(&mut Vec<u8>) -> Result<bool>;

/// Writes a closure and its captures to a file.
pub type WriteClosure = Box<dyn FnOnce(&Path, sendoff_store::Codec) -> Result<()>>;

pub enum Work<'a> {
    Closure(WriteClosure),
    Command(CommandLine),
    Map(WriteClosure, InputSource<'a>),
    Closures(InputSource<'a>),
    Commands(InputSource<'a>),
    /// Its files are already in the folder of this reserved id.
    Uploaded(sendoff_store::JobId, Contents),
}

/// What a job's description says of those files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    pub(crate) shape: Shape,
    pub(crate) len: u64,
    pub(crate) command: Option<Vec<String>>,
}

pub(crate) fn too_many_jobs(allowed: u64) -> Error {
    error::invalid(format!(
        "this would queue more than {allowed} scheduler jobs; pack the items into fewer `workers`, \
         or raise `max_jobs`"
    ))
}

impl Work<'_> {
    /// Writes the files into `dir`, which is somewhere in `root`.
    pub fn write(
        self,
        dir: &Path,
        root: &Path,
        options: &Settings,
        input: &Label,
    ) -> Result<Contents> {
        let dir = JobDir::at(dir);
        let (task, codec, mut command) = (dir.task(), input.codec, None);
        let (shape, inputs) = match self {
            Self::Uploaded(_, contents) => return Ok(contents),
            Self::Closure(closure) => closure(&task, codec).map(|()| (Shape::Closure, None))?,
            Self::Map(closure, inputs) => {
                closure(&task, codec).map(|()| (Shape::Map, Some(inputs)))?
            }
            Self::Command(line) => {
                command = Some(line.words());
                sealed::write(&task, codec, &line).map(|()| (Shape::Command, None))?
            }
            Self::Closures(inputs) => (Shape::Closures, Some(inputs)),
            Self::Commands(inputs) => (Shape::Commands, Some(inputs)),
        };
        let mut contents = Contents { shape, len: 1, command };
        if let Some(inputs) = inputs {
            contents.write_inputs(&dir.inputs(), inputs, options, input)?;
        }
        if let Some(paths) = &options.snapshot {
            environment::freeze(paths, &dir.frozen(), root)?;
        }
        Ok(contents)
    }
}

impl Contents {
    fn write_inputs(
        &mut self,
        path: &Path,
        inputs: InputSource,
        options: &Settings,
        label: &Label,
    ) -> Result<()> {
        let (allowed, jobs_at_most) =
            (options.jobs_allowed(), options.workers.map_or(u64::MAX, u64::from));
        let (mut writer, mut input, mut count) = (InputWriter::create(path)?, Vec::new(), 0);
        while inputs(&mut input)? {
            if count == 0 && self.shape == Shape::Commands {
                self.command =
                    Some(label.decode::<CommandLine>(&input[..], &"the command")?.words());
            }
            count += 1;
            if count.min(jobs_at_most) > allowed {
                return Err(too_many_jobs(allowed));
            }
            writer.push(&input)?;
            input.clear();
        }
        self.len = writer.finish()?;
        Ok(())
    }
}
