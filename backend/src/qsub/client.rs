//! Running the commands of one scheduler, among others of the same names.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use nix::unistd::{Uid, User};
use sendoff_options::BackendColumn;
use sendoff_store::{Error, ErrorKind, Result, err, error};

use crate::command::{self, CommandOutput};

/// In a job, the folder in which the submitter found the commands.
pub(super) const BIN_VARIABLE: &str = "SENDOFF_QSUB_BIN";
const DEADLINE: Duration = Duration::from_secs(60);
/// A job that is being stopped has only seconds.
const DEADLINE_IN_A_JOB: Duration = Duration::from_secs(20);
/// Far fewer than a command line can hold.
const IDS_PER_CALL: usize = 20_000;

/// A program that stands beside the `qsub` of PBS, of Grid Engine, and of Slurm, which has one as a wrapper.
const LANDMARKS: [&str; 3] = ["pbs_rstat", "qconf", "sbatch"];

/// The commands get no other variables, since a site may have `qsub` pass them all on, and show them.
const PASSED_ON: [&str; 10] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "TZ",
    "LD_LIBRARY_PATH",
    "PBS_",
    "SGE_",
    "KRB5CCNAME",
    "KRB5_",
];

/// What either scheduler sets for one job. One that ends in `_` stands for all that begin so.
const OF_A_JOB: &str = "PBS_O_ PBS_ARRAY_ PBS_JOBID PBS_JOBNAME PBS_JOBDIR PBS_JOBCOOKIE PBS_NODEFILE PBS_NODENUM PBS_TASKNUM \
    PBS_MOMPORT PBS_QUEUE PBS_ENVIRONMENT NCPUS SGE_O_ SGE_TASK_ SGE_JOB_SPOOL_DIR SGE_CWD_PATH SGE_STDIN_PATH SGE_STDOUT_PATH \
    SGE_STDERR_PATH JOB_ID JOB_NAME JOB_SCRIPT NHOSTS NQUEUES NSLOTS PE PE_HOSTFILE QUEUE RESTARTED TMP TMPDIR";

fn is_among<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> bool {
    let is_start = |known: &str| known.ends_with('_') && name.starts_with(known);
    known.into_iter().any(|known| name == known || is_start(known))
}

pub(crate) fn is_set_by_job(name: &str) -> bool {
    is_among(name, OF_A_JOB.split_whitespace())
}

fn folders() -> impl Iterator<Item = PathBuf> {
    let on_path = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    on_path
        .into_iter()
        .chain(env::var_os(BIN_VARIABLE).map(PathBuf::from))
        .filter_map(|dir| std::path::absolute(dir).ok())
}

#[derive(Clone, Copy)]
pub(crate) struct Client {
    pub column: BackendColumn,
    /// Its entry in [`LANDMARKS`].
    pub landmark: &'static str,
    /// What its commands say when the server has not answered.
    pub silence: &'static [&'static str],
    /// What its `qsub` says when a limit on queued jobs is in the way.
    pub full: &'static [&'static str],
    /// What its commands say of a job that has ended or moved on, which is no fault.
    pub ended: &'static [&'static str],
}

impl Client {
    fn beside(dir: &Path) -> Vec<&'static str> {
        LANDMARKS.into_iter().filter(|name| command::is_runnable(&dir.join(name))).collect()
    }

    fn may_be_in(&self, dir: &Path) -> bool {
        let landmarks = Self::beside(dir);
        landmarks.is_empty() || landmarks.contains(&self.landmark)
    }

    /// Whether the first `qsub` on the `PATH` that is not another scheduler's is this one's, and comes before those.
    pub fn is_first_on_path(&self) -> bool {
        let is_slurms = |dir: &PathBuf| Self::beside(dir) == ["sbatch"];
        let first = folders()
            .filter(|dir| command::is_runnable(&dir.join("qsub")))
            .find(|dir| !is_slurms(dir));
        // A site's own wrapper has no landmark beside it.
        first.is_some_and(|dir| self.may_be_in(&dir)) && command::find(self.landmark).is_some()
    }

    pub fn find(&self, name: &str) -> Result<PathBuf> {
        let title = self.column.title();
        let own = folders()
            .filter(|dir| command::is_runnable(&dir.join(name)))
            .find(|dir| self.may_be_in(dir));
        own.map(|dir| dir.join(name)).ok_or_else(|| {
            err!(
                Unreachable,
                "{title} is not installed here: its {name} is not on PATH; use a login node, load its module, \
                 or choose the local executor"
            )
        })
    }

    pub fn run(
        &self,
        name: &str,
        words: &[impl AsRef<OsStr>],
        input: Option<&str>,
    ) -> Result<CommandOutput> {
        let mut program = Command::new(self.find(name)?);
        let is_passed_on = |name: &str| is_among(name, PASSED_ON) && !is_set_by_job(name);
        let variables = env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_passed_on));
        // Grid Engine reads default options from a file in the directory, which no later process would find.
        program.args(words).env_clear().envs(variables).current_dir("/");
        program.stdin(input.map(command::input).transpose()?.map_or_else(Stdio::null, Stdio::from));
        command::run(
            &mut program,
            if env::var_os(BIN_VARIABLE).is_some() { DEADLINE_IN_A_JOB } else { DEADLINE },
        )
    }

    /// What a command prints, if it succeeds. `action` completes "refused to".
    pub fn call(&self, name: &str, words: &[impl AsRef<OsStr>], action: &str) -> Result<String> {
        let output = self.run(name, words, None)?;
        if output.succeeded() { Ok(output.stdout) } else { Err(self.failure(&output, action)) }
    }

    /// The same for a command on many jobs, of which some may have ended.
    pub fn call_on(
        &self,
        name: &str,
        options: &[&str],
        ids: &[impl AsRef<str>],
        action: &str,
    ) -> Result<String> {
        let call = |ids: &[_]| {
            let words =
                Vec::from_iter(options.iter().copied().chain(ids.iter().map(AsRef::as_ref)));
            let output = self.run(name, &words, None)?;
            // Grid Engine complains on standard output, between what it has done.
            let denials = output.stdout.lines().filter(|line| line.starts_with("denied"));
            let complaints = Vec::from_iter(output.stderr.lines().chain(denials));
            let has_ended = |line: &&str| self.ended.iter().any(|sign| line.contains(sign));
            let is_harmless = complaints.iter().all(has_ended)
                && (!complaints.is_empty() || output.stdout.lines().any(|it| has_ended(&it)));
            // PBS's qstat exits with 0 when it refuses to show a history.
            let is_own =
                |line: &&str| line.strip_prefix(name).is_some_and(|it| it.starts_with(": "));
            let has_refused = complaints.iter().any(|line| is_own(line) && !has_ended(line));
            if output.succeeded() && !has_refused || is_harmless {
                Ok(output.stdout)
            } else {
                Err(self.failure(&output, action))
            }
        };
        ids.chunks(IDS_PER_CALL).map(call).collect()
    }

    pub fn failure(&self, output: &CommandOutput, action: &str) -> Error {
        let (title, words) = (self.column.title(), output.words());
        let words = words.split("; usage:").next().unwrap_or_default();
        match output.code().is_none() || self.silence.iter().any(|sign| words.contains(sign)) {
            true => error::new(
                ErrorKind::Unreachable,
                format!(
                    "could not reach {title} to {action}: {words}; check it with `qstat`, or set SENDOFF_EXECUTOR=local to run new jobs here"
                ),
            ),
            false => err!(Refused, "{title} refused to {action}: {words}"),
        }
    }

    pub fn user(&self, uid: u32) -> Result<String> {
        let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
        user.map(|user| user.name)
            .ok_or_else(|| err!(Unreachable, "this host has no name for the user {uid}"))
    }
}
