//! What a job takes from where it was submitted: the environment, the directory and frozen files.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use sendoff_backend::{Settings, Variables, parse_variables, without_parent_job};
use sendoff_store::{
    IoContext, PendingFile, Result, bail,
    files::{self, RUNNABLE, SECRET},
    unit::BASH_START_FILE,
};

use crate::variables;

/// This process's environment, less what a surrounding job put there.
pub(crate) fn inherited() -> Variables {
    let mut variables = without_parent_job(std::env::vars_os());
    variables
        .retain(|(name, _)| name != variables::PYTHON_COMMAND && name != variables::PYTHON_RANK);
    if [variables::JOB_ID, variables::PYTHON_RANK]
        .iter()
        .any(|name| std::env::var_os(name).is_some())
    {
        let is_the_jobs =
            |name: &str| variables::is_set_by_jobs(name) || variables::is_default(name);
        variables.retain(|(name, _)| !name.to_str().is_some_and(is_the_jobs));
        variables.retain(|(name, file)| {
            name != "BASH_ENV" || !Path::new(file).ends_with(BASH_START_FILE)
        });
        let shims = std::env::var_os(variables::SHIMS).map(PathBuf::from);
        for (_, path) in variables.iter_mut().filter(|(name, _)| name == "PATH" && shims.is_some())
        {
            let kept = std::env::split_paths(path).filter(|dir| Some(dir) != shims.as_ref());
            *path = std::env::join_paths(kept).unwrap_or(path.clone());
        }
        let users = variables.iter_mut().filter(|(name, _)| name == variables::BASH_ENV);
        users.for_each(|(name, _)| *name = "BASH_ENV".into());
    }
    variables
}

/// Moves `env` out of the settings, which others may read, and onto `base`.
pub(crate) fn extract(base: Variables, settings: &mut Settings) -> Variables {
    // Slurm passes on only the variables that `--export` names.
    let own = Vec::from_iter(settings.env.iter().flatten().map(|(name, _)| name.as_str()));
    if let Some(list) = settings.sbatch.as_mut().and_then(|named| named.get_mut("export")) {
        let is_none = |name: &&str| ["NONE", "NIL"].contains(&&*name.to_uppercase());
        let listed = list.split(',').filter(|name| own.is_empty() || !is_none(name));
        let listed = listed.filter(|name| !own.contains(name));
        *list = Vec::from_iter(listed.chain(own.iter().copied())).join(",");
    }
    let added =
        settings.env.take().into_iter().flatten().map(|(name, value)| (name.into(), value.into()));
    base.into_iter().chain(added).collect::<BTreeMap<_, _>>().into_iter().collect()
}

pub(crate) fn write(path: &Path, variables: &Variables) -> Result<()> {
    let entry = |(name, value): &(OsString, OsString)| {
        [name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat()
    };
    PendingFile::holding(path, SECRET, &variables.iter().flat_map(entry).collect::<Vec<u8>>())?
        .replace()
}

/// A job that is only being rendered has no such file, and needs no environment.
pub fn read(path: &Path) -> Result<Variables> {
    let bytes = files::read(path)?;
    Ok(bytes.map_or_else(inherited, |bytes| parse_variables(&bytes)))
}

/// Makes the settings' paths mean the same in any process.
pub(crate) fn anchor_paths(settings: &mut Settings) -> Result<()> {
    for path in settings.cwd.iter_mut().chain(settings.snapshot.iter_mut().flatten()) {
        *path = std::path::absolute(&*path).doing("find", path)?.components().collect();
        if path.to_str().is_none() {
            bail!("the path {path:?} is not UTF-8; rename it, or choose another");
        }
    }
    Ok(())
}

/// Copies the paths of `snapshot` into `frozen`. The folder `jobs` is never copied into itself.
pub(crate) fn freeze(paths: &[PathBuf], frozen: &Path, jobs: &Path) -> Result<()> {
    let jobs = fs::canonicalize(jobs).doing("read", jobs)?;
    for path in paths {
        let Some(name) = path.file_name() else {
            bail!("snapshot: {} has no name of its own; give it without `..`", path.display())
        };
        let copy = frozen.join(name);
        if files::exists(&copy)? {
            bail!("snapshot: two paths are named {name:?}; give their parent folder");
        }
        copy_tree(path, &copy, &mut vec![jobs.clone()])?;
    }
    Ok(())
}

/// Copies through links, so that the copy cannot change. Folders in `skipped` are left out.
#[allow(clippy::disallowed_methods, reason = "it reads a user's files, or a tree just refreshed")]
pub fn copy_tree(from: &Path, to: &Path, skipped: &mut Vec<PathBuf>) -> Result<()> {
    let found = fs::metadata(from).doing("copy", from)?;
    if found.is_file() {
        let copy = PendingFile::new(to, found.permissions().mode() & RUNNABLE)?;
        let mut original = fs::File::open(from).doing("copy", from)?;
        std::io::copy(&mut original, &mut copy.file()).doing("copy", from)?;
        return copy.replace();
    }
    let real = fs::canonicalize(from).doing("copy", from)?;
    if found.is_dir() && !skipped.contains(&real) {
        files::make_dir(to)?;
        // A link back to a folder above would never end.
        skipped.push(real);
        for entry in fs::read_dir(from).doing("list", from)? {
            let path = entry.doing("list", from)?.path();
            if let Some(name) = path.file_name().filter(|_| path.exists()) {
                copy_tree(&path, &to.join(name), skipped)?;
            }
        }
        skipped.pop();
    }
    Ok(())
}
