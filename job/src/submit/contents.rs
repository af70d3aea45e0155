//! The files that say what a job does: its task, its inputs and its frozen paths.
//!
//! They depend on no host, so they can be written on one machine and submitted on another.

use std::{path::Path, sync::Arc};

use sendoff_backend::Settings;
use sendoff_store::{InputWriter, JobDir, Label, PendingFile, Result, bail, files, sealed};
use serde::{Deserialize, Serialize};

use crate::{CommandLine, Shape, environment};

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
    /// Commands that run this sbatch script.
    Script(Arc<[u8]>, Box<Work<'a>>),
    /// Its files are already in the folder of this reserved id.
    Uploaded(sendoff_store::JobId, Contents),
}

/// What a job's description says of those files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    pub(crate) shape: Shape,
    pub(crate) len: u64,
    pub(crate) command: Option<Vec<String>>,
    /// The first word that the submitting program was started with.
    pub(crate) program: Option<String>,
}

/// Refuses a batch of more scheduler jobs than `max_jobs` allows.
pub(crate) fn check_job_count(count: u64, options: &Settings) -> Result<()> {
    let allowed = options.jobs_allowed();
    if count > allowed {
        let cure = "pack the items into fewer `workers`, or raise `max_jobs`";
        bail!("this would queue more than {allowed} scheduler jobs; {cure}");
    }
    Ok(())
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
            Self::Script(text, commands) => {
                PendingFile::holding(&dir.user_script(), files::RUNNABLE, &text)?.replace()?;
                return commands.write(dir.path(), root, options, input);
            }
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
        let mut len = 1;
        if let Some(inputs) = inputs {
            let (mut writer, mut bytes) = (InputWriter::create(&dir.inputs())?, Vec::new());
            let mut count = 0;
            while inputs(&mut bytes)? {
                if count == 0 && shape == Shape::Commands {
                    command =
                        Some(input.decode::<CommandLine>(&bytes[..], &"the command")?.words());
                }
                count += 1;
                check_job_count(count.min(options.workers.map_or(u64::MAX, u64::from)), options)?;
                writer.push(&bytes)?;
                bytes.clear();
            }
            len = writer.finish()?;
        }
        if let Some(paths) = &options.snapshot {
            environment::freeze(paths, &dir.frozen(), root)?;
        }
        let program = std::env::args_os().next().map(|word| word.to_string_lossy().into_owned());
        Ok(Contents { shape, len, command, program })
    }
}
