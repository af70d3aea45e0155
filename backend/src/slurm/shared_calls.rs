//! A supervisor's calls of Slurm. Jobs are stopped by the hundred, and a site may allow a user two
//! calls a second, so each call is made in [turns](sendoff_store::Turns) for all who need it.

use std::{env, process::Command, time::Duration};

use sendoff_store::{Folder, JobDir, Result, err};

use super::{client, parse};
use crate::{
    Span,
    command::{self, CommandOutput},
};

/// Several calls must fit between SIGTERM and SIGKILL, which are 30 s apart by default.
const DEADLINE: Duration = Duration::from_secs(8);
/// Slurm signals every process of a step, our commands too, up to three times.
const TRIES: u32 = 4;

/// Other builds' jobs read these rows too, so other fields need another name for the turns.
pub(super) const FIELDS: [&str; 9] = [
    "State",
    "Reason",
    "RestartCnt",
    "PreemptTime",
    "EndTime",
    "TimeLimit",
    "TimeLeft",
    "PriorityLong",
    "JobID",
];

type IsAnswered<'a> = &'a dyn Fn() -> bool;

pub(super) struct SharedCalls {
    pub folder: Folder,
    pub job: JobDir,
    /// The job's id, or `ARRAY_INDEX` for an element.
    pub id: String,
}

pub(super) fn is_held(row: &str) -> bool {
    matches!(parse::fields(row), Some([_, _, _, _, _, _, _, "0"]))
}

/// The variable's value, as far as a file's name can hold it.
fn word(variable: &str) -> String {
    env::var(variable).unwrap_or_default().replace(['/', '\0'], "_").chars().take(64).collect()
}

impl SharedCalls {
    /// This job's row of [`FIELDS`], as of now.
    pub fn own_row(&self, with_others: bool) -> Result<String> {
        // By `ARRAY_INDEX`, squeue would fetch the whole array.
        let own = word("SLURM_JOB_ID");
        let turns = self.folder.turns(&format!("squeue.{}", word("SLURM_CLUSTER_NAME")));
        let is_own = |row: &&str| parse::fields(row).is_some_and(|[.., id]: [&str; 9]| id == own);
        let pick = |rows: String| rows.lines().find(is_own).map(String::from);
        let row = match with_others.then(|| turns.share(&own, &rows_of)).transpose()?.and_then(pick)
        {
            // The turn may have been another user's.
            None => pick(rows_of(&[&own], &|| false)?),
            row => row,
        };
        row.ok_or_else(|| err!(Unreachable, "squeue does not tell the state of job {}", self.id))
    }

    /// Requeues the job if it still runs.
    ///
    /// Without `Incomplete`, scontrol also takes a job that is ending. That revives a cancelled job,
    /// counts its usage twice before Slurm 25.11.3, and can crash the controller before 26.05.4.
    pub fn requeue(&self, hold: bool) -> Result<()> {
        let verb = if hold { "requeuehold" } else { "requeue" };
        let call = |id: &str, is_answered: IsAnswered| {
            let output = persist(
                client::tool("scontrol", None)?.args([verb, "Incomplete", id]),
                is_answered,
            )?;
            // If it is pending, an earlier try was first.
            match output.stderr.contains("pending execution") {
                true => Ok(String::new()),
                false => client::checked(output, "requeue the job").map(|_| String::new()),
            }
        };
        let Some((array, index)) = self.id.split_once('_') else {
            return call(&self.id, &|| false).map(drop);
        };
        let of_all = |indices: &[&str], is_answered: IsAnswered| {
            call(&format!("{array}_[{}]", indices.join(",")), is_answered)
        };
        self.job.turns(&format!("{verb}.{array}")).share(index, &of_all).map(drop)
    }

    /// Without `--batch` or `--full`, scancel signals the steps alone.
    pub fn signal_steps(&self, signal: i32) -> Result<()> {
        let mut scancel = client::tool("scancel", None)?;
        let output = persist(scancel.args([&format!("--signal={signal}"), &self.id]), &|| false)?;
        client::checked(output, "signal the job's steps").map(drop)
    }

    /// The number that the job's next step gets. Only accounting remembers steps that have ended.
    pub fn next_step(&self) -> Result<u32> {
        let mut srun = client::tool("srun", None)?;
        srun.args(["--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--export=ALL"]);
        let output = persist(srun.args(["/bin/sh", "-c", "echo $SLURM_STEP_ID"]), &|| false)?;
        let number = output.stdout.lines().next_back().and_then(|line| line.parse().ok());
        number.ok_or_else(|| client::failure(&output, "start a step"))
    }

    pub fn kill_wait(&self) -> Result<Duration> {
        let find = |_: &[&str], is_answered: IsAnswered| {
            let mut scontrol = client::tool("scontrol", None)?;
            let output = persist(scontrol.args(["--local", "show", "config"]), is_answered)?;
            Ok(parse::config_value(&output.stdout, "KillWait").unwrap_or_default().to_owned())
        };
        let turns = self.folder.turns(&format!("kill-wait.{}", word("SLURM_CLUSTER_NAME")));
        Ok(turns.share("", &find)?.parse::<Span>()?.0)
    }

    /// The OverTimeLimit of the job's partition, or else the cluster's.
    pub fn overtime(&self) -> Result<Duration> {
        let partition = env::var("SLURM_JOB_PARTITION").unwrap_or_default();
        let find = |_: &[&str], is_answered: IsAnswered| {
            let show = |words: &[&str]| -> Result<String> {
                let mut scontrol = client::tool("scontrol", None)?;
                let output =
                    persist(scontrol.args(["--local", "--all", "show"]).args(words), is_answered)?;
                // A site may keep its partitions private.
                Ok(if parse::is_silence(&output.stderr) {
                    client::checked(output, "show its limits")?
                } else {
                    output
                }
                .stdout)
            };
            let own = show(&["partition", &partition])?;
            let own = own.split_whitespace().find_map(|word| word.strip_prefix("OverTimeLimit="));
            Ok(match own.filter(|minutes| *minutes != "NONE") {
                Some(minutes) => minutes.to_owned(),
                None => parse::config_value(&show(&["config"])?, "OverTimeLimit")
                    .unwrap_or_default()
                    .to_owned(),
            })
        };
        let name =
            format!("overtime.{}.{}", word("SLURM_CLUSTER_NAME"), word("SLURM_JOB_PARTITION"));
        Ok(match self.folder.turns(&name).share("", &find)?.split(' ').next() {
            Some("UNLIMITED") => Duration::MAX,
            minutes => {
                Duration::from_secs(60)
                    * minutes.and_then(|it| it.parse::<u16>().ok()).unwrap_or(0).into()
            }
        })
    }
}

fn rows_of(ids: &[&str], is_answered: IsAnswered) -> Result<String> {
    let mut squeue = client::squeue(None, &FIELDS)?;
    // In a federation, the row of the job's origin says nothing of what happens to it here.
    squeue.args(["--local", &format!("--jobs={}", ids.join(","))]);
    // For several ids, squeue would fetch everybody's jobs.
    squeue.args((ids.len() > 1).then_some("--me"));
    Ok(client::checked(persist(&mut squeue, is_answered)?, "show the job")?.stdout)
}

/// Runs a command again if a signal ended it, or the program behind a site's wrapper script.
fn persist(command: &mut Command, is_answered: IsAnswered) -> Result<CommandOutput> {
    let mut run = || command::run_until(command, DEADLINE, &|_| is_answered());
    for _ in 1..TRIES {
        let output = run()?;
        if output.status.is_none() || output.code().is_some_and(|code| code <= 128) {
            return Ok(output);
        }
    }
    run()
}
