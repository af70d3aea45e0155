//! The files that say what a job does: its task, its inputs and its frozen paths.
//!
//! They depend on no host, so they can be written on one machine and submitted on another.

use std::{path::Path, sync::Arc};

use sendoff_backend::Settings;
use sendoff_store::{
    Fingerprint, InputWriter, JobDir, JobId, PendingFile, Result, bail, files, notice, sealed,
};
use serde::{Deserialize, Serialize};

use crate::{CommandLine, JobSpec, Request, Shape, captured, environment};

/// Appends the next input to the buffer, if there is one, and gives its fingerprint. That means
/// nothing unless the request [is compared](Request::is_compared).
pub type InputSource<'a> = &'a mut dyn FnMut(&mut Vec<u8>) -> Result<Option<Fingerprint>>;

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
    Uploaded(JobId, Contents),
}

/// What a job's description says of those files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    pub(crate) shape: Shape,
    pub(crate) len: u64,
    pub(crate) command: Option<Vec<String>>,
    /// The first word that the submitting program was started with.
    pub(crate) program: Option<String>,
    /// The jobs whose handles it holds.
    pub(crate) captured: Vec<JobId>,
    pub(crate) digest: Fingerprint,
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
        request: &Request,
    ) -> Result<Contents> {
        if let Self::Uploaded(_, contents) = self {
            return Ok(contents);
        }
        let dir = JobDir::at(dir);
        let (contents, captured) = captured::collect(|| self.write_task(&dir, options, request));
        let contents = Contents { captured, ..contents? };
        if let Some(paths) = &options.snapshot {
            environment::freeze(paths, &dir.frozen(), root)?;
        }
        Ok(contents)
    }

    fn write_task(self, dir: &JobDir, options: &Settings, request: &Request) -> Result<Contents> {
        let (task, codec, mut command) = (dir.task(), request.input.codec, None);
        let (shape, inputs) = match self {
            Self::Uploaded(_, contents) => return Ok(contents),
            Self::Script(text, commands) => {
                PendingFile::holding(&dir.user_script(), files::RUNNABLE, &text)?.replace()?;
                let contents = commands.write_task(dir, options, request)?;
                let digest = contents.digest.then(Fingerprint::of_bytes(&text));
                return Ok(Contents { digest, ..contents });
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
        let (mut len, mut digest, mut fingerprints) = (1, request.captures, Vec::new());
        if let Some(inputs) = inputs {
            let (mut writer, mut bytes) = (InputWriter::create(&dir.inputs())?, Vec::new());
            let mut count = 0;
            while let Some(fingerprint) = inputs(&mut bytes)? {
                if count == 0 && shape == Shape::Commands {
                    let line: CommandLine = request.input.decode(&bytes[..], &"the command")?;
                    command = Some(line.words());
                }
                count += 1;
                // Under a cache, only the items that turn out to be new are counted.
                match request.cache {
                    Some(_) => fingerprints.push(fingerprint),
                    None => check_job_count(
                        count.min(options.workers.map_or(u64::MAX, u64::from)),
                        options,
                    )?,
                }
                if request.key.is_some() {
                    digest = digest.then(fingerprint);
                }
                writer.push(&bytes)?;
                bytes.clear();
            }
            len = writer.finish()?;
        }
        if request.cache.is_some() {
            fingerprints.resize(len as usize, Fingerprint::default());
            Fingerprint::write_all(&dir.fingerprints(), &fingerprints)?;
        }
        let program = std::env::args_os().next().map(|word| word.to_string_lossy().into_owned());
        Ok(Contents { shape, len, command, program, captured: Vec::new(), digest })
    }

    /// The digest that [`write`](Self::write) would give under a key, and the number of items.
    fn digest(self, request: &Request) -> Result<(Fingerprint, u64)> {
        let inputs = match self {
            Self::Uploaded(_, contents) => return Ok((contents.digest, contents.len)),
            Self::Script(text, commands) => {
                let (digest, len) = commands.digest(request)?;
                return Ok((digest.then(Fingerprint::of_bytes(&text)), len));
            }
            Self::Closure(_) | Self::Command(_) => return Ok((request.captures, 1)),
            Self::Map(_, inputs) | Self::Closures(inputs) | Self::Commands(inputs) => inputs,
        };
        let (mut digest, mut len, mut bytes) = (request.captures, 0, Vec::new());
        while let Some(fingerprint) = inputs(&mut bytes)? {
            (digest, len) = (digest.then(fingerprint), len + 1);
            bytes.clear();
        }
        Ok((digest, len))
    }

    /// Tells the user if this is not the work of the job that has its key.
    pub fn compare_with(self, request: &Request, holder: &JobSpec) -> Result<()> {
        let (digest, len) = self.digest(request)?;
        holder.warn_if_other_work(digest, len);
        Ok(())
    }
}

impl JobSpec {
    /// An older build has left no digest, so only the number of its items can be compared.
    pub(crate) fn warn_if_other_work(&self, digest: Fingerprint, len: u64) {
        if len != self.len || self.digest.as_ref().is_some_and(|own| *own != digest.to_string()) {
            let (key, id) = (self.key.as_deref().unwrap_or_default(), self.id);
            notice::alert(format!(
                "this work differs from that of job {id}, which has the key {key:?}, and the results are \
                 that job's; choose another key, or use `cache` to compute only what is new"
            ));
        }
    }
}
