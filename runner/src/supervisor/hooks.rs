//! Prologs and epilogs. A node's are run by its first rank, and ranks wait for each other in the folder.

use std::{
    fs,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use nix::unistd::Pid;
use sendoff_backend::tree;
use sendoff_job::variables;
use sendoff_store::{
    Cause, Failure, Result,
    error::{self, Doing},
    files::{self, PendingFile, SECRET},
    journal::Ending,
    unit::{FirstRankExit, Stream},
};

use super::{Supervisor, TICK, complain, conclusion::STRAGGLERS, process};
use crate::context::make_work_dir;

/// The kernel refuses to start a program with a longer variable.
const MAX_HANDED_BYTES: u64 = 128 << 10;

/// `Err` is how the attempt ends instead of going on.
type Passage = std::result::Result<(), Ending>;

#[derive(Default)]
pub(super) struct Hooks {
    /// What the prologs have handed on.
    pub variables: Vec<(String, String)>,
    /// The task has ended by itself, so a stop that comes during an epilog changes nothing.
    pub is_settled: bool,
    running: Option<Pid>,
    status: Option<ExitStatus>,
    /// An epilog runs only if the attempt got as far as its prolog.
    has_reached_node: bool,
    has_reached_rank: bool,
}

impl Hooks {
    pub fn reaped(&mut self, pid: Pid, status: ExitStatus) {
        if self.running == Some(pid) {
            self.status = Some(status);
        }
    }
}

/// The value of `$SENDOFF_ENDING`.
fn word(ending: &Ending) -> String {
    match ending {
        Ending::Completed => "completed".into(),
        Ending::Failed(Failure::Cancelled) => Cause::Cancelled.to_string(),
        Ending::Failed(_) => "failed".into(),
        Ending::Interrupted(cause) => cause.to_string().replace(' ', "_"),
    }
}

/// The `NAME=VALUE` lines of `text`, or the number of the first that is none. A line may be a secret.
fn parse(text: &str) -> std::result::Result<Vec<(String, String)>, usize> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    lines
        .map(|(number, line)| match line.split_once('=') {
            Some((name, value)) if is_name(name) && !value.contains('\0') => {
                Ok((name.to_owned(), value.to_owned()))
            }
            _ => Err(number),
        })
        .collect()
}

fn unlaunched(message: impl ToString) -> Ending {
    Ending::Failed(Failure::Launch { message: message.to_string() })
}

impl Supervisor<'_> {
    fn script(&self, hook: &str) -> Option<String> {
        self.brief.settings.hooks().find(|(name, _)| *name == hook).map(|(_, text)| text.into())
    }

    fn meeting_place(&self) -> PathBuf {
        self.unit.dir().join(format!("hooks.{}", self.brief.attempt.number))
    }

    /// Tells the other ranks that this one has got this far.
    fn mark(&self, stage: &str) -> Result<()> {
        let rank = self.brief.rank;
        files::touch(
            &self.meeting_place().join(format!("{stage}.{}.{}", rank.node_rank, rank.rank)),
        )
    }

    /// How many ranks have got this far: on this node, and in all.
    fn marks(&self, stage: &str) -> Result<(u32, u32)> {
        let names = files::list(&self.meeting_place())?;
        let count = |prefix: String| names.iter().filter(|name| name.starts_with(&prefix)).count();
        let here = count(format!("{stage}.{}.", self.brief.rank.node_rank));
        Ok((here as u32, count(format!("{stage}.")) as u32))
    }

    /// Runs this rank's prologs, and waits until every other rank has passed its own.
    pub(super) fn run_prologs(&mut self) -> Passage {
        let (rank, world_size) = (self.brief.rank, self.brief.attempt.world_size);
        self.hooks.has_reached_node = true;
        if self.script("node_prolog").is_some() {
            let handed = self.meeting_place().join(format!("env.node.{}", rank.node_rank));
            if rank.local_rank == 0 {
                self.run_prolog("node_prolog", &handed)?;
                self.mark("staged").map_err(unlaunched)?;
            } else {
                self.await_prologs(|this| Ok(this.marks("staged")?.0 > 0))?;
                self.take_variables("node_prolog", &handed).map_err(unlaunched)?;
            }
        }
        self.hooks.has_reached_rank = true;
        if self.script("rank_prolog").is_some() {
            let handed = self.meeting_place().join(format!("env.rank.{}", rank.rank));
            self.run_prolog("rank_prolog", &handed)?;
        }
        if world_size > 1 && self.script("node_prolog").or(self.script("rank_prolog")).is_some() {
            self.mark("ready").map_err(unlaunched)?;
            self.await_prologs(|this| Ok(this.marks("ready")?.1 >= world_size))?;
        }
        Ok(())
    }

    fn run_prolog(&mut self, hook: &str, handed: &Path) -> Passage {
        PendingFile::holding(handed, SECRET, b"")
            .and_then(PendingFile::replace)
            .map_err(unlaunched)?;
        let ran = self.run_hook(hook, |bash| _ = bash.env(variables::ENV, handed), Self::may_go_on);
        // Even after a failure, the epilog needs to know what there is to clean up.
        let taken = self.take_variables(hook, handed);
        ran.and(taken.map_err(unlaunched))
    }

    fn take_variables(&mut self, hook: &str, handed: &Path) -> Result<()> {
        let wrong = |what: String| {
            error::invalid(format!("its {hook} wrote {what} to ${}", variables::ENV))
        };
        if fs::metadata(handed).doing("read", handed)?.len() >= MAX_HANDED_BYTES {
            return Err(wrong("128 KiB or more".into()));
        }
        let text = fs::read_to_string(handed).doing("read", handed)?;
        let not_a_pair = |line| wrong(format!("line {line}, which is not NAME=VALUE,"));
        self.hooks.variables.extend(parse(&text).map_err(not_a_pair)?);
        Ok(())
    }

    /// Waits a moment, and sees whether the task is still to start.
    fn may_go_on(&mut self) -> Passage {
        self.step(TICK);
        if let Some(cause) = self.policy.cause() {
            return Err(Ending::Interrupted(cause));
        }
        if let Some(failure) = self.forced.take() {
            return Err(Ending::Failed(failure));
        }
        self.first_exit().map_or(Ok(()), Err)
    }

    fn first_exit(&self) -> Option<Ending> {
        let has_peers = self.brief.attempt.world_size > 1;
        let view = has_peers.then(|| self.look())?.ok()?;
        Some(view.first_exit(self.brief.attempt.number).ok()??.ending)
    }

    fn await_prologs(&mut self, have_passed: impl Fn(&Self) -> Result<bool>) -> Passage {
        let (began, patience) =
            (Instant::now(), self.brief.settings.hook_limit().saturating_mul(2));
        while !have_passed(self).map_err(unlaunched)? {
            self.may_go_on()?;
            if began.elapsed() > patience.saturating_add(STRAGGLERS) {
                return Err(unlaunched("another rank never reported on its prolog"));
            }
        }
        Ok(())
    }

    /// The longest that a node's epilogs can take.
    pub(super) fn epilog_allowance(&self) -> Duration {
        let count = ["rank_epilog", "node_epilog"].iter().filter_map(|hook| self.script(hook));
        self.brief.settings.hook_limit().saturating_mul(count.count() as u32)
    }

    /// Runs this rank's epilogs. Nothing that happens in them changes the attempt's ending.
    pub(super) fn run_epilogs(&mut self, own: &Ending) {
        if self.epilog_allowance().is_zero() {
            return;
        }
        let (rank, attempt) = (self.brief.rank, self.brief.attempt.clone());
        if attempt.world_size == 1 && *own != Ending::Completed {
            // The scheduler's SIGKILL may come before the epilogs end.
            let node = attempt.hosts.first().cloned().unwrap_or_default();
            let first_exit = FirstRankExit { rank: 0, node, ending: own.clone() };
            complain(self.unit.claim(attempt.number, &first_exit).map(drop));
        }
        self.hooks.is_settled = !matches!(own, Ending::Interrupted(_));
        if self.hooks.has_reached_rank {
            self.run_epilog("rank_epilog", own);
        }
        if attempt.world_size > 1 && self.script("node_epilog").is_some() {
            complain(self.mark("done"));
        }
        if self.hooks.has_reached_node && rank.local_rank == 0 {
            let ending = self.await_tasks().unwrap_or_else(|| own.clone());
            self.run_epilog("node_epilog", &ending);
        }
        self.hooks.is_settled = false;
    }

    /// Waits until this node's ranks are done and the attempt's ending is known, and gives it
    /// unless every rank completed.
    fn await_tasks(&mut self) -> Option<Ending> {
        let world_size = self.brief.attempt.world_size;
        if world_size == 1 || self.script("node_epilog").is_none() {
            return None;
        }
        // Other ranks still work, so a stop does matter.
        let was_settled = std::mem::take(&mut self.hooks.is_settled);
        let patience = STRAGGLERS.saturating_add(self.brief.settings.hook_limit());
        let mut stopped = None;
        let ending = loop {
            let (here, all) = self.marks("done").unwrap_or_default();
            let cut = self.policy.cause().filter(|_| self.policy.is_cutting_short());
            let forced = self.forced.clone().map(Ending::Failed);
            let first_exit = self.first_exit();
            if all >= world_size || first_exit.is_some() && here >= self.brief.rank.local_size {
                break first_exit;
            }
            if let Some(ending) = first_exit.or(cut.map(Ending::Interrupted)).or(forced)
                && stopped.get_or_insert_with(Instant::now).elapsed() > patience
            {
                break Some(ending);
            }
            self.step(TICK);
        };
        self.hooks.is_settled = was_settled;
        ending
    }

    fn run_epilog(&mut self, hook: &str, ending: &Ending) {
        let wait = |this: &mut Self| {
            this.signals.sleep(Vec::new(), TICK);
            while let Some((pid, status)) = process::reap(false) {
                this.hooks.reaped(pid, status);
            }
            if !this.hooks.is_settled {
                this.hear_signals();
            }
            Ok(())
        };
        let ran = self.run_hook(hook, |bash| _ = bash.env(variables::ENDING, word(ending)), wait);
        if let Err(Ending::Failed(Failure::Launch { message })) = ran {
            self.log(format_args!("{message}"));
        }
    }

    /// Runs a hook, if it is set, for as long as `wait` lets it. Nothing that it starts outlives it.
    fn run_hook(
        &mut self,
        hook: &str,
        adjust: impl FnOnce(&mut Command),
        mut wait: impl FnMut(&mut Self) -> Passage,
    ) -> Passage {
        let Some(script) = self.script(hook) else { return Ok(()) };
        let mut bash = self.describe(hook, &script).map_err(unlaunched)?;
        adjust(&mut bash);
        let child = bash.spawn().doing("start", Path::new("bash")).map_err(unlaunched)?;
        (self.hooks.running, self.hooks.status) = (Some(Pid::from_raw(child.id() as i32)), None);
        let (began, limit) = (Instant::now(), self.brief.settings.hook_limit());
        let fault = |what: String| Err(unlaunched(format_args!("its {hook} {what}")));
        let passage = loop {
            if let Err(ending) = wait(self) {
                break Err(ending);
            }
            match self.hooks.status.map(|status| (status.code(), status.signal())) {
                Some((Some(0), _)) => break Ok(()),
                Some((Some(code), _)) => break fault(format!("exited with code {code}")),
                Some((None, signal)) => {
                    break fault(format!("was killed by signal {}", signal.unwrap_or(0)));
                }
                None if began.elapsed() >= limit => {
                    let limit = sendoff_backend::Span(limit);
                    break fault(format!("did not end within the hook_timeout of {limit}"));
                }
                None => {}
            }
        };
        self.hooks.running = None;
        tree::kill_all();
        passage
    }

    fn describe(&self, hook: &str, script: &str) -> Result<Command> {
        let (brief, rank) = (&self.brief, self.brief.rank.rank);
        // A prolog stops at its first failing command. An epilog cleans up all that it can, and
        // outlives the SIGTERM that a scheduler repeats to every process.
        let preamble = if hook.ends_with("prolog") { "set -e" } else { "trap '' TERM" };
        let errors =
            if brief.settings.merge_stderr == Some(true) { Stream::Stdout } else { Stream::Stderr };
        let mut bash =
            Command::new(if Path::new("/bin/bash").exists() { "/bin/bash" } else { "bash" });
        bash.args(["-c", &format!("{preamble}; {script}"), hook]).process_group(0);
        bash.stdin(Stdio::null()).stdout(files::append(&self.unit.log(Stream::Stdout, rank))?);
        bash.stderr(files::append(&self.unit.log(errors, rank))?);
        bash.envs(self.hooks.variables.iter().cloned());
        bash.env(variables::JOB_ID, self.job.spec.id.to_string());
        bash.envs(
            [
                (variables::ATTEMPT, brief.attempt.number),
                (variables::RANK, rank),
                (variables::WORLD_SIZE, brief.attempt.world_size),
                (variables::COMPONENT, brief.settings.component_of(rank).0),
            ]
            .map(|(name, number)| (name, number.to_string())),
        );
        // A worker's hooks belong to no one item.
        if !self.job.is_packed() {
            let (generation, writer) = (brief.attempt.generation, (brief.attempt.number, rank));
            bash.env(
                variables::DIR,
                make_work_dir(self.job, (&self.unit, brief.unit), generation, writer)?,
            );
            bash.env(variables::JOB_ID, self.job.item_id(brief.unit).to_string());
            if self.job.spec.shape.is_array() {
                bash.env(variables::INDEX, brief.unit.to_string());
            }
        }
        Ok(bash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_with_values_are_handed_on() {
        let pairs = [("A", "x=$y z"), ("_b2", "")].map(|(a, b)| (a.to_owned(), b.to_owned()));
        assert_eq!(parse("A=x=$y z\n\n_b2=\n"), Ok(pairs.into()));
        for line in ["A", "=1", "2A=1", "export A=1", "A=\0"] {
            assert_eq!(parse(&format!("B=1\n{line}")), Err(2), "{line:?}");
        }
    }
}
