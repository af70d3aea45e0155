//! Pointing a task at the copies that the option `snapshot` has made.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use sendoff_backend::Settings;
use sendoff_job::{StoredJob, frozen, variables};
use sendoff_store::files;

/// The copy of what `path` names from the job's directory, if there is one.
pub(crate) fn copy_of(job: &StoredJob, path: &Path) -> Option<PathBuf> {
    let Settings { snapshot, cwd, .. } = &job.spec.options;
    let place = frozen::place_of(&cwd.as_ref()?.join(path), snapshot.as_ref()?)?;
    let copy = job.paths.frozen().join(place);
    (!path.as_os_str().is_empty() && files::exists(&copy).unwrap_or(false)).then_some(copy)
}

/// Gives a process the copies of its directory and of the folders in `python_path`.
pub(crate) fn enter(
    command: &mut Command,
    job: &StoredJob,
    settings: &Settings,
    python_path: Option<OsString>,
) {
    if job.spec.options.snapshot.is_none() {
        return;
    }
    command.env(variables::SNAPSHOT, job.paths.frozen());
    if settings.run_in_snapshot == Some(true) {
        // A directory that was not copied as a whole may have had its parts copied.
        let cwd = settings.cwd.as_deref().and_then(|cwd| copy_of(job, cwd));
        let cwd = cwd.unwrap_or_else(|| job.paths.frozen());
        command.env("PWD", &cwd).current_dir(cwd);
    }
    let frozen = |list: OsString| {
        env::join_paths(env::split_paths(&list).map(|dir| copy_of(job, &dir).unwrap_or(dir))).ok()
    };
    command.envs(python_path.and_then(frozen).map(|list| ("PYTHONPATH", list)));
}
