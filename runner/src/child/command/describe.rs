//! A command's words and variables, as its process gets them.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use sendoff_backend::Signal;
use sendoff_job::{CommandLine, environment, variables};
use sendoff_store::{Result, err, files};

use super::{conventions, shield, step};
use crate::{Context, share, snapshot};

/// `is_inline` is true where this process is the user's own, and so lacks the job's environment.
pub(super) fn describe(
    line: &CommandLine,
    context: &Context,
    (dir, result_file): (&Path, &Path),
    is_inline: bool,
) -> Result<Command> {
    let (job, setup) = (&context.shared.job, &context.shared.setup);
    let mut words = words(line, context).into_iter();
    let mut command = Command::new(words.next().ok_or_else(|| err!("the command is empty"))?);
    command.args(words);
    if is_inline {
        let mut env = environment::read(&job.environment_path(context.index)?)?;
        env.retain(|(name, _)| !name.to_str().is_some_and(variables::is_set_by_jobs));
        let get = |wanted: &str| env.iter().find(|(name, _)| name == wanted).map(|it| it.1.clone());
        command.current_dir(setup.settings.cwd.as_deref().unwrap_or(Path::new(".")));
        command.envs(env.iter().cloned());
        command.envs(share::variables(setup, &|name| get(name).is_some()));
        snapshot::enter(&mut command, job, &setup.settings, get("PYTHONPATH"));
    }
    command.envs(setup.variables(context.attempt));
    command.env(variables::JOB_ID, context.job_id().to_string()).env(variables::DIR, dir);
    command.env(variables::RESULT, result_file).env(variables::PROGRESS, context.unit().progress());
    let script = line.is_script.then(|| files::read(&job.paths.user_script())).transpose()?;
    for name in share::counts_to_leave_to(line, &script.flatten().unwrap_or_default()) {
        command.env_remove(name);
    }
    if line.is_script {
        conventions::add_batch_variables(&mut command, context);
    }
    conventions::add_array_variables(&mut command, line, context);
    if !line.is_script {
        conventions::add_torch_variables(&mut command, context);
    }
    command.envs(line.env());
    if setup.settings.signal_to_stop() != Signal::TERM && !is_inline {
        shield::restore_behind_mamba(&mut command, context)?;
        if setup.is_batch_step && !job.is_packed() {
            let shims = step::write_shim(context)?;
            let path = env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
            let path = env::join_paths([shims.clone()].into_iter().chain(env::split_paths(&path)));
            command.envs(
                path.into_iter()
                    .flat_map(|path| [("PATH", path), (variables::SHIMS, shims.clone().into())]),
            );
        }
    }
    Ok(command)
}

fn words(line: &CommandLine, context: &Context) -> Vec<OsString> {
    let (job, settings) = (&context.shared.job, &context.shared.setup.settings);
    let given = Vec::from_iter(line.argv());
    let is_in_the_copy = settings.run_in_snapshot == Some(true)
        && settings.cwd.as_deref().is_some_and(|cwd| snapshot::copy_of(job, cwd).is_some());
    let argv = line.argv().enumerate().map(|(at, word)| match at {
        0 if line.is_script => job.paths.user_script().into(),
        // A bare program name is looked up in PATH, not in the directory.
        0 if !word.as_encoded_bytes().contains(&b'/') => word,
        // A module's name is no path, though its folder has that name.
        1.. if given[at - 1] == "-m" => word,
        _ if is_in_the_copy && Path::new(&word).is_relative() => word,
        _ => snapshot::copy_of(job, Path::new(&word)).map_or(word, PathBuf::into_os_string),
    });
    let shield = shield::IGNORING.map(OsString::from);
    let shield = shield.into_iter().filter(|_| settings.signal_to_stop() != Signal::TERM);
    shield.chain(settings.launcher.iter().flatten().map(OsString::from)).chain(argv).collect()
}
