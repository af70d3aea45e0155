//! Decides which tests can run on this run's schedulers, and runs them.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};
use sendoff_lab::process;

use super::{
    args::Target,
    build::Built,
    child,
    filter::Filter,
    schedulers::{Schedulers, copy_program},
};
use crate::exit::{Failed, say};

/// Tests that need what a throwaway cluster may lack: the setting that announces it, the pattern of
/// their names, and the notice that they are left out.
const OPTIONAL: [(&str, &str, &str); 7] = [
    (
        "PYTORCH",
        "with_pytorch::",
        "SENDOFF_IT_PYTORCH names no environment, so the tests of real PyTorch are left out.",
    ),
    (
        "ACCOUNTING",
        "with_accounting::",
        "This cluster has no accounting, so the tests that need it are left out; see --accounting.",
    ),
    (
        "NEW_SLURM",
        "on_new_slurm::",
        "This Slurm is older than 26, so the tests of what came later are left out; see --slurm sid.",
    ),
    (
        "SHARED",
        "on_a_file_server::",
        "The jobs are on a local disk, so the tests of file servers are left out; see --nfs.",
    ),
    (
        "OOM",
        "an_oom_kill",
        "This cluster does not enforce memory, so the test of an OOM kill is left out.",
    ),
    (
        "HIERARCHY",
        "a_hierarchical_resource",
        "This Slurm has no hierarchical resources, so their test is left out; see --slurm sid.",
    ),
    (
        "KAFKA",
        "a_real_controllers",
        "This Slurm publishes nothing to Kafka, so the test of its records is left out; see --slurm sid.",
    ),
];

/// The schedulers of `integration/qsub/cluster`. A test that needs one ends in its name.
const QSUBS: [&str; 2] = ["gridengine", "pbs"];

/// The ignored tests of one binary that the user's filter lets through.
struct Selection<'a> {
    name: &'a str,
    binary: &'a Path,
    on_slurm: Vec<String>,
    on_flux: Vec<String>,
    on_qsub: Vec<String>,
}

struct Suite<'a> {
    schedulers: &'a mut Schedulers,
    filter: &'a Filter,
    failed: Vec<String>,
}

pub fn run(schedulers: &mut Schedulers, built: &Built, filter: &Filter) -> Result<()> {
    // A build with other features may replace the command while the tests run.
    let built = &built.copied_to(&schedulers.programs(), copy_program)?;
    schedulers.set("SENDOFF_IT_CLI", &built.cli);
    schedulers.set("SENDOFF_IT_SUBMITTER", built.submitter());
    if let Some(released) = schedulers.setting("RELEASED") {
        let copy = schedulers.programs().join("released/sendoff");
        copy_program(released.as_ref(), &copy)?;
        schedulers.set("SENDOFF_IT_RELEASED", copy);
    }

    let mut suite = Suite { schedulers, filter, failed: Vec::new() };
    let selections = built.tests.iter().map(|(name, binary)| suite.select(name, binary));
    let selections = selections.collect::<Result<Vec<_>>>()?;
    if !matches!(suite.schedulers.target, Target::Flux | Target::Qsub(_)) {
        selections.iter().try_for_each(|selection| suite.run_on_slurm(selection))?;
    }
    if !matches!(suite.schedulers.target, Target::Qsub(_)) {
        selections.iter().try_for_each(|selection| suite.run_on_flux(selection))?;
    }
    selections.iter().try_for_each(|selection| suite.run_on_qsub(selection))?;
    if suite.failed.is_empty() {
        return Ok(());
    }
    say(format_args!("Failed: {}", suite.failed.join(" ")));
    Err(Failed(1).into())
}

/// The tests of Flux are its own binary's, and those named `flux` in the others.
fn needs_flux(binary: &str, test: &str) -> bool {
    binary == "flux" || test.ends_with("::flux")
}

impl Suite<'_> {
    fn select<'a>(&self, name: &'a str, binary: &'a Path) -> Result<Selection<'a>> {
        let mut list = self.schedulers.command(binary);
        list.args(["--list", "--ignored"]).args(&self.filter.0);
        let listed = process::output(&mut list)
            .with_context(|| format!("cannot list the tests of {name}"))?;
        let tests = listed.lines().filter_map(|line| line.strip_suffix(": test"));
        let mut tests: Vec<String> = tests.map(String::from).collect();
        if name == "released" && !tests.is_empty() && self.schedulers.setting("RELEASED").is_none()
        {
            say("The tests of a released command's jobs are left out; .ci/released runs them.");
            tests.clear();
        }
        self.leave_out_what_cannot_run(&mut tests);
        let needs_qsub =
            |test: &mut String| QSUBS.iter().any(|qsub| test.ends_with(&format!("::{qsub}")));
        let on_qsub = tests.extract_if(.., needs_qsub).collect();
        let (on_flux, on_slurm) = tests.into_iter().partition(|test| needs_flux(name, test));
        Ok(Selection { name, binary, on_slurm, on_flux, on_qsub })
    }

    fn leave_out_what_cannot_run(&self, tests: &mut Vec<String>) {
        let mut leave_out = |pattern: &str, notice: &str| {
            if tests.extract_if(.., |test| test.contains(pattern)).count() > 0 {
                say(notice);
            }
        };
        match self.schedulers.target {
            Target::Throwaway { .. } => {
                for (setting, pattern, notice) in OPTIONAL {
                    if self.schedulers.setting(setting).is_none() {
                        leave_out(pattern, notice);
                    }
                }
            }
            Target::Site { .. } => {
                tests.retain(|t| !t.contains("admin::") && !t.contains("pool::"))
            }
            Target::Qsub(_) => {}
            Target::Flux => leave_out(
                "within_slurm",
                "== flux: auto_picks_flux_within_slurm is ignored, since it needs Slurm too",
            ),
        }
    }

    fn run_on_slurm(&mut self, selection: &Selection) -> Result<()> {
        let command = self.schedulers.unprivileged(selection.binary);
        self.run_tests(selection.name, command, &selection.on_slurm)
    }

    fn run_on_flux(&mut self, selection: &Selection) -> Result<()> {
        let Selection { name, binary, on_flux: tests, .. } = selection;
        if tests.is_empty() {
            return Ok(());
        }
        let is_site = matches!(self.schedulers.target, Target::Site { .. });
        if is_site || self.schedulers.release().is_some() || !child::is_on_path("flux") {
            let needs = "flux on the PATH and the default cluster or --flux";
            say(format_args!(
                "== {name} on Flux: {} ignored, since they need {needs}",
                tests.len()
            ));
            return Ok(());
        }
        let uri = self.schedulers.flux_uri()?;
        // It does not run as root, since the instance is the caller's own.
        let mut command = self.schedulers.command(binary);
        command.env("FLUX_URI", uri);
        self.run_tests(&format!("{name}-on-flux"), command, tests)
    }

    fn run_on_qsub(&mut self, Selection { name, binary, on_qsub, .. }: &Selection) -> Result<()> {
        for qsub in QSUBS {
            let tests = Vec::from_iter(on_qsub.iter().filter(|test| test.ends_with(qsub)).cloned());
            if self.schedulers.target == Target::Qsub(qsub) {
                let mut command = self.schedulers.unprivileged(binary);
                // These schedulers take a second or two to start any job.
                command.env("RUST_TEST_THREADS", "12");
                self.run_tests(&format!("{name}-on-{qsub}"), command, &tests)?;
            } else if !tests.is_empty() {
                say(format_args!("== {name} on {qsub}: {} ignored; see --{qsub}", tests.len()));
            }
        }
        Ok(())
    }

    fn run_tests(&mut self, label: &str, mut command: Command, tests: &[String]) -> Result<()> {
        // Without a name, a test binary would run all that it has.
        if tests.is_empty() {
            return Ok(());
        }
        say(format_args!("== {label}"));
        command.args(["--ignored", "--exact"]).args(self.filter.flags()).args(tests);
        // This is where cargo would run them.
        command.current_dir(self.schedulers.checkout.join("integration"));
        let log = self.schedulers.logs.join(format!("{label}.log"));
        if !child::run_with_log(command, &log)?.success() {
            self.failed.push(label.to_owned());
        }
        Ok(())
    }
}
