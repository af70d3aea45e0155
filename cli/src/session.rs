//! The flags that every verb has, and the executor that they name.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use sendoff::{Executor, Handle, Options, Profile};

use crate::{Exit, Result, output};

#[derive(clap::Args, serde::Deserialize)]
pub struct Session {
    /// The folder of jobs [default: $SENDOFF_FOLDER, the profile's, or logs]
    #[arg(long, global = true, value_name = "DIR")]
    folder: Option<PathBuf>,
    /// Where new jobs run: auto, slurm, flux, pbs, gridengine, local or inline [default: $SENDOFF_EXECUTOR, the profile's, or auto]
    #[arg(long, global = true, value_name = "NAME")]
    executor: Option<String>,
    /// Start from this profile of sendoff.toml [default: $SENDOFF_PROFILE, or default]
    #[arg(long, global = true, value_name = "NAME")]
    profile: Option<String>,
    /// Work through ssh on this login node, where the folder then is [default: the profile's]
    #[arg(long, global = true, value_name = "[USER@]HOST", value_parser = NonEmptyStringValueParser::new())]
    login: Option<String>,
    /// Print JSON, one value on each line
    #[arg(long, global = true)]
    #[serde(default)]
    pub json: bool,
}

impl Session {
    fn profile(&self) -> Result<Profile> {
        Ok(self.profile.as_deref().map_or_else(Profile::current, Profile::load)?)
    }

    /// The folder's path, which is found without touching the folder.
    pub fn folder(&self) -> Result<PathBuf> {
        self.folder.clone().map_or_else(|| Ok(self.profile()?.folder()), Ok)
    }

    pub fn executor(&self) -> Result<Executor> {
        let (profile, folder) = (self.profile()?, self.folder()?);
        let name = self.executor.as_deref().unwrap_or(profile.executor());
        let executor = Executor::named(name, folder)?.with(profile.options());
        Ok(executor.with(self.login.iter().fold(Options::new(), Options::login)))
    }

    /// The start of a command line that reaches the same jobs.
    pub fn as_typed(&self) -> String {
        let folder = self.folder.as_ref().map(|folder| folder.display().to_string());
        let given = [("--folder", &folder), ("--login", &self.login)];
        let flags = given.into_iter().filter_map(|(flag, value)| Some([flag, value.as_deref()?]));
        crate::show::command(std::iter::once("sendoff").chain(flags.flatten()))
    }

    /// The job that an id, the start of one, a name, a key or a scheduler's id stands for.
    pub fn find(&self, id: &str) -> Result<Handle> {
        Ok(self.executor()?.find(id)?)
    }

    /// Finds the jobs, without repeats. An unknown id fails the call, before anything is done.
    pub fn find_all(&self, ids: &[String]) -> Result<Vec<Handle>> {
        let (executor, mut seen) = (self.executor()?, std::collections::HashSet::new());
        let mut jobs =
            ids.iter().map(|id| executor.find(id)).collect::<sendoff::Result<Vec<_>>>()?;
        jobs.retain(|job| seen.insert(job.id()));
        Ok(jobs)
    }

    /// Asks the schedulers once about all of `jobs`. If one is silent it says so, and the verb can
    /// go on with what the folder knows.
    pub fn refresh(&self, jobs: &[Handle]) -> Result<Exit> {
        Ok(self.executor()?.refresh(jobs).map_or_else(output::report, |()| Exit::SUCCESS))
    }
}
