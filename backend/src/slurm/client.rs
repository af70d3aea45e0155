//! Calling Slurm's commands so that the user's settings cannot change their answers.

use std::{env, path::PathBuf, process::Command, time::Duration};

use sendoff_store::{Error, Result, bail, err};

use super::parse::{self, SEPARATOR};
use crate::command::{self, CommandOutput};

/// Well above Slurm's own MessageTimeout, so that its words come first.
pub(super) const DEADLINE: Duration = Duration::from_secs(45);

const CHANGE_THE_OUTPUT: &[&str] =
    &["SQUEUE_", "SACCT_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_JSON", "SLURM_YAML"];

/// Tells a job whose `--export` drops the submitter's PATH where Slurm's commands are.
pub(super) const FOLDER_VARIABLE: &str = "SENDOFF_SLURM_COMMANDS";

pub(super) fn folder() -> Option<PathBuf> {
    let on_the_path = || Some(command::find("sbatch")?.parent()?.to_owned());
    env::var_os(FOLDER_VARIABLE).map(PathBuf::from).or_else(on_the_path)
}

/// One of Slurm's commands. Each would wait a minute for a configuration file that is missing.
#[allow(clippy::disallowed_methods, reason = "the configuration is not in the folder")]
pub(super) fn program(name: &str) -> Result<Command> {
    let conf = env::var_os("SLURM_CONF").map(PathBuf::from).filter(|conf| conf.is_absolute());
    if let Some(conf) = conf.filter(|conf| conf.try_exists().is_ok_and(|exists| !exists)) {
        bail!(
            Unreachable,
            "SLURM_CONF names {conf:?}, which does not exist; correct it, \
             or set SENDOFF_EXECUTOR=local to run new jobs here"
        );
    }
    let in_folder = |folder| Some(PathBuf::from(folder).join(name).to_str()?.to_owned());
    let path = env::var_os(FOLDER_VARIABLE).filter(|_| command::find(name).is_none());
    command::program("Slurm", &path.and_then(in_folder).unwrap_or(name.into()))
}

/// One of the commands that query or control jobs.
pub(super) fn tool(name: &str, cluster: Option<&str>) -> Result<Command> {
    let mut command = program(name)?;
    for (variable, _) in env::vars_os() {
        if CHANGE_THE_OUTPUT.iter().any(|prefix| variable.to_string_lossy().starts_with(prefix)) {
            command.env_remove(variable);
        }
    }
    command.envs([("LC_ALL", "C"), ("SLURM_TIME_FORMAT", "%s"), ("SLURM_BITSTR_LEN", "0")]);
    command.args(cluster.map(|cluster| format!("--clusters={cluster}")));
    Ok(command)
}

/// An squeue of these fields, uncut, for jobs in any state and partition.
pub(super) fn squeue(cluster: Option<&str>, fields: &[&str]) -> Result<Command> {
    let fields: Vec<_> = fields.iter().map(|field| format!("{field}:{SEPARATOR}")).collect();
    let mut command = tool("squeue", cluster)?;
    let format = format!("--Format={}", fields.join(","));
    command.args(["--noheader", "--all", "--states=all", &format]);
    Ok(command)
}

/// Runs an scontrol that must succeed, and gives what it printed.
pub(super) fn scontrol(cluster: Option<&str>, words: &[&str], action: &str) -> Result<String> {
    Ok(call(tool("scontrol", cluster)?.args(words), action)?.stdout)
}

/// Runs a command that must succeed. `action` follows "could not".
pub(super) fn call(command: &mut Command, action: &str) -> Result<CommandOutput> {
    checked(command::run(command, DEADLINE)?, action)
}

/// The output of a command that succeeded, or its failure.
pub(super) fn checked(output: CommandOutput, action: &str) -> Result<CommandOutput> {
    if output.succeeded() { Ok(output) } else { Err(failure(&output, action)) }
}

/// The error of a failed command, in Slurm's own words.
pub(super) fn failure(output: &CommandOutput, action: &str) -> Error {
    let words = output.words();
    if output.code().is_none() || parse::is_silence(&output.stderr) {
        let cure =
            "check it with `scontrol ping`, or set SENDOFF_EXECUTOR=local to run new jobs here";
        return err!(Unreachable, "could not reach Slurm to {action}: {words}; {cure}");
    }
    err!(Refused, "Slurm refused to {action}: {words}")
}
