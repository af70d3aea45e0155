//! Prologs and epilogs. A node's are run by its first rank, and ranks wait for each other in the folder.

use std::{
    ffi::OsStr,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use sendoff_backend::tree;
use sendoff_job::variables;
use sendoff_store::{
    Cause, Ending, Failure, HooksDir, IoContext, PendingFile, Result, Stream,
    files::{self, SECRET},
};

use super::{
    conclusion::WAIT_FOR_RANKS,
    link::Audience,
    state::{Supervisor, TICK, log_if_failed},
};
use crate::{
    context::{self, make_work_dir},
    pipes::Pipes,
    snapshot,
};

/// The kernel refuses to start a program with a longer variable.
const MAX_HANDED_BYTES: u64 = 128 << 10;

/// `Err` is how the attempt ends instead of going on.
type HookResult = Result<(), Ending>;

/// The value of `$SENDOFF_ENDING`.
fn ending_name(ending: &Ending) -> String {
    match ending {
        Ending::Completed => "completed".into(),
        Ending::Failed(Failure::Cancelled) => Cause::Cancelled.to_string(),
        Ending::Failed(_) => "failed".into(),
        Ending::Interrupted(cause) => cause.to_string().replace(' ', "_"),
    }
}

/// The `NAME=VALUE` lines of `text`, or the number of the first that is none. A line may be a secret.
fn parse(text: &str) -> Result<Vec<(String, String)>, usize> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let pair = |(number, line): (usize, &str)| match line.split_once('=') {
        Some((name, value)) if is_name(name) && !value.contains('\0') => {
            Ok((name.into(), value.into()))
        }
        _ => Err(number),
    };
    (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).map(pair).collect()
}

impl Supervisor<'_> {
    fn script(&self, hook: &str) -> Option<String> {
        self.setup.settings.hooks().find(|(name, _)| *name == hook).map(|(_, text)| text.into())
    }

    fn dir(&self) -> HooksDir {
        self.unit.hooks(self.setup.attempt.number)
    }

    fn mark(&mut self, stage: &str) -> Result<()> {
        self.dir().mark(stage, self.setup.rank.node_rank, self.setup.rank.rank)?;
        self.tell_ranks(Audience::All);
        Ok(())
    }

    fn marks(&self, stage: &str) -> Result<(u32, u32)> {
        self.dir().count(stage, self.setup.rank.node_rank)
    }

    /// Runs this rank's prologs, and waits until every other rank has passed its own.
    pub(super) fn run_prologs(&mut self) -> HookResult {
        let (rank, world_size) = (self.setup.rank.clone(), self.setup.attempt.world_size);
        self.hooks.has_reached_node = true;
        if self.script("node_prolog").is_some() {
            let handed = self.dir().variables("node", rank.node_rank);
            if rank.local_rank == 0 {
                self.run_prolog("node_prolog", &handed)?;
                self.mark("staged")?;
            } else {
                self.await_prologs(|this| Ok(this.marks("staged")?.0 > 0))?;
                self.take_variables("node_prolog", &handed)?;
            }
        }
        self.hooks.has_reached_rank = true;
        if self.script("rank_prolog").is_some() {
            let handed = self.dir().variables("rank", rank.rank);
            self.run_prolog("rank_prolog", &handed)?;
        }
        if world_size > 1 && self.script("node_prolog").or(self.script("rank_prolog")).is_some() {
            self.mark("ready")?;
            self.await_prologs(|this| Ok(this.marks("ready")?.1 >= world_size))?;
        }
        Ok(())
    }

    fn run_prolog(&mut self, hook: &str, handed: &Path) -> HookResult {
        PendingFile::holding(handed, SECRET, b"")?.replace()?;
        let ran = self.run_hook(hook, (variables::ENV, handed.as_ref()), Self::may_go_on);
        // Even after a failure, the epilog needs to know what there is to clean up.
        let taken = self.take_variables(hook, handed);
        ran.and(taken)
    }

    fn take_variables(&mut self, hook: &str, handed: &Path) -> HookResult {
        let wrong = |what: String| {
            Ending::launch_failure(format!("its {hook} wrote {what} to ${}", variables::ENV))
        };
        let file = files::require(handed)?;
        if file.metadata().doing("read", handed)?.len() >= MAX_HANDED_BYTES {
            return Err(wrong("128 KiB or more".into()));
        }
        let text = std::io::read_to_string(file).doing("read", handed)?;
        let not_a_pair = |line| wrong(format!("line {line}, which is not NAME=VALUE,"));
        self.hooks.variables.extend(parse(&text).map_err(not_a_pair)?);
        Ok(())
    }

    /// Waits a moment, and sees whether the task is still to start.
    fn may_go_on(&mut self) -> HookResult {
        self.step(TICK);
        if let Some(cause) = self.policy.cause() {
            return Err(Ending::Interrupted(cause));
        }
        if let Some(failure) = self.forced.take() {
            return Err(Ending::Failed(failure));
        }
        let has_peers = self.setup.attempt.world_size > 1;
        self.looks.first_exit.clone().filter(|_| has_peers).map_or(Ok(()), Err)
    }

    fn first_exit(&self) -> Option<Ending> {
        Some(self.look().ok()?.first_exit(self.setup.attempt.number).ok()??.ending)
    }

    fn await_prologs(&mut self, have_passed: impl Fn(&Self) -> Result<bool>) -> HookResult {
        let (began, patience) = (self.now(), self.setup.settings.hook_limit().saturating_mul(2));
        let mut looked = None;
        while std::mem::replace(&mut looked, self.looks.last) == looked || !have_passed(self)? {
            self.may_go_on()?;
            if self.now() - began > patience.saturating_add(WAIT_FOR_RANKS) {
                return Err(Ending::launch_failure("another rank never reported on its prolog"));
            }
        }
        Ok(())
    }

    /// The longest that a node's epilogs can take.
    pub(super) fn epilog_allowance(&self) -> Duration {
        let count = ["rank_epilog", "node_epilog"].iter().filter_map(|hook| self.script(hook));
        self.setup.settings.hook_limit().saturating_mul(count.count() as u32)
    }

    /// Runs this rank's epilogs. Nothing that happens in them changes the attempt's ending.
    pub(super) fn run_epilogs(&mut self, own: &Ending) {
        if self.epilog_allowance().is_zero() {
            return;
        }
        let world_size = self.setup.attempt.world_size;
        if world_size == 1 && *own != Ending::Completed {
            // The scheduler's SIGKILL may come before the epilogs end.
            self.record_first_exit(own);
        }
        // If the task has ended by itself, a stop during an epilog changes nothing.
        let heeds_stops = matches!(own, Ending::Interrupted(_));
        if self.hooks.has_reached_rank {
            self.run_epilog("rank_epilog", own, heeds_stops);
        }
        if world_size > 1 && self.script("node_epilog").is_some() {
            log_if_failed(self.mark("done"));
        }
        if self.hooks.has_reached_node && self.setup.rank.local_rank == 0 {
            let ending = self.await_tasks().unwrap_or_else(|| own.clone());
            self.run_epilog("node_epilog", &ending, heeds_stops);
        }
    }

    /// Waits until this node's ranks are done and the attempt's ending is known, and gives it
    /// unless every rank completed.
    fn await_tasks(&mut self) -> Option<Ending> {
        let world_size = self.setup.attempt.world_size;
        if world_size == 1 || self.script("node_epilog").is_none() {
            return None;
        }
        let patience = WAIT_FOR_RANKS.saturating_add(self.setup.settings.hook_limit());
        let (mut stopped, mut has_news, mut here, mut all, mut first_exit) =
            (None, true, 0, 0, None);
        loop {
            if has_news {
                (here, all) = self.marks("done").unwrap_or_default();
                first_exit = self.first_exit();
            }
            let forced = self.forced.clone().map(Ending::Failed);
            if all >= world_size || first_exit.is_some() && here >= self.setup.rank.local_size {
                return first_exit;
            }
            if let Some(ending) = first_exit.clone().or(self.policy.cut_short()).or(forced)
                && self.now() - *stopped.get_or_insert(self.now()) > patience
            {
                return Some(ending);
            }
            // Other ranks still work, so a stop does matter.
            has_news = self.wait_for_news();
        }
    }

    fn run_epilog(&mut self, hook: &str, ending: &Ending, heeds_stops: bool) {
        let wait = |this: &mut Self| {
            this.sleep(TICK);
            if heeds_stops {
                this.handle_signals();
            }
            Ok(())
        };
        let ran = self.run_hook(hook, (variables::ENDING, ending_name(ending).as_ref()), wait);
        if let Err(Ending::Failed(Failure::Launch { message })) = ran {
            self.log(message);
        }
    }

    /// Runs a hook, if it is set, with one more variable and for as long as `wait` lets it.
    /// Nothing that it starts outlives it.
    fn run_hook(
        &mut self,
        hook: &str,
        (name, value): (&str, &OsStr),
        mut wait: impl FnMut(&mut Self) -> HookResult,
    ) -> HookResult {
        let Some(script) = self.script(hook) else { return Ok(()) };
        let mut bash = self.describe(hook, &script)?;
        let log = |stream| files::append(&self.unit.log(stream, self.setup.rank.rank));
        let errors = Some(self.setup.settings.error_stream()).filter(|own| *own == Stream::Stderr);
        let (output, errors) = (vec![log(Stream::Stdout)?], errors.map(log).transpose()?);
        let pipes =
            Pipes::connect(&mut bash, output, Vec::from_iter(errors), String::new(), |_| {});
        let started = pipes.and_then(|mut pipes| {
            pipes.start()?;
            Ok((pipes, bash.env(name, value).spawn()?))
        });
        let (_pipes, child) = started.doing("start", Path::new("bash"))?;
        self.hooks.process = Some((child.id(), None));
        let (began, limit) = (self.now(), self.setup.settings.hook_limit());
        let fault = |what: String| Err(Ending::launch_failure(format_args!("its {hook} {what}")));
        let result = loop {
            if let Err(ending) = wait(self) {
                break Err(ending);
            }
            let status = self.hooks.process.and_then(|(_, status)| status);
            match status.map(|status| (status.code(), status.signal().unwrap_or(0))) {
                Some((Some(0), _)) => break Ok(()),
                Some((Some(code), _)) => break fault(format!("exited with code {code}")),
                Some((None, signal)) => break fault(format!("was killed by signal {signal}")),
                None if self.now() - began >= limit => {
                    let limit = sendoff_backend::Span(limit);
                    break fault(format!("did not end within the hook_timeout of {limit}"));
                }
                None => {}
            }
        };
        self.hooks.process = None;
        tree::kill_all();
        result
    }

    fn describe(&self, hook: &str, script: &str) -> Result<Command> {
        let (setup, rank) = (&self.setup, self.setup.rank.rank);
        // A prolog stops at its first failing command. An epilog cleans up all that it can, and
        // outlives the SIGTERM that a scheduler repeats to every process.
        let preamble = if hook.ends_with("prolog") { "set -e" } else { "trap '' TERM" };
        let mut bash = sendoff_backend::bash();
        bash.args(["-c", &format!("{preamble}; {script}"), hook]).process_group(0);
        bash.stdin(Stdio::null());
        snapshot::enter(&mut bash, self.job, &setup.settings, std::env::var_os("PYTHONPATH"));
        bash.envs(self.hooks.variables.iter().cloned());
        bash.env(variables::JOB_ID, self.job.spec.id.to_string());
        bash.envs(setup.variables(setup.attempt.number));
        // A worker's hooks belong to no one item.
        if !self.job.is_packed() {
            let (generation, writer) = (setup.attempt.generation, (setup.attempt.number, rank));
            let sources =
                (generation == 1).then(|| context::sources(self.job, setup.unit, 1)).transpose()?;
            let dir = make_work_dir(&self.unit, generation, &sources.unwrap_or_default(), writer)?;
            bash.env(variables::DIR, dir);
            bash.env(variables::JOB_ID, self.job.item_id(setup.unit).to_string());
            if self.job.spec.shape.is_array() {
                bash.env(variables::INDEX, self.job.number_of(setup.unit).to_string());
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
