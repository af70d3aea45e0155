//! Decides which tests can run on this run's schedulers, and runs them.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result};
use sendoff_lab::process;

use super::{args::Target, build::Built, child, filter::Filter, schedulers::Schedulers};
use crate::exit::{Failed, say};

/// Root passes every permission check, so this test of the binary `slurm` also runs as nobody.
const UNPRIVILEGED_TEST: &str = "preemption::resumes_from_its_checkpoint";

/// Tests that need what a throwaway cluster may lack: the setting that announces it, the pattern of
/// their names, and the notice that they are left out.
const OPTIONAL: [(&str, &str, &str); 3] = [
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

/// The ignored tests of one binary that the user's filter lets through.
struct Selection<'a> {
    name: &'a str,
    binary: &'a Path,
    on_slurm: Vec<String>,
    on_flux: Vec<String>,
}

struct Suite<'a> {
    schedulers: &'a mut Schedulers,
    filter: &'a Filter,
    failed: Vec<String>,
}

pub fn run(schedulers: &mut Schedulers, built: &Built, filter: &Filter) -> Result<()> {
    // A build with other features may replace the command while the tests run.
    let cli = schedulers.logs.join("sendoff");
    fs::copy(&built.cli, &cli).context("cannot copy the sendoff command")?;
    schedulers.set("SENDOFF_IT_CLI", cli);

    let mut suite = Suite { schedulers, filter, failed: Vec::new() };
    let selections = built.tests.iter().map(|(name, binary)| suite.select(name, binary));
    let selections = selections.collect::<Result<Vec<_>>>()?;
    if suite.schedulers.target != Target::Flux {
        selections.iter().try_for_each(|selection| suite.run_on_slurm(selection))?;
    }
    if let Some(selection) = selections.iter().find(|selection| selection.name == "slurm") {
        suite.run_unprivileged(selection)?;
    }
    selections.iter().try_for_each(|selection| suite.run_on_flux(selection))?;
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
        let (on_flux, on_slurm) = tests.into_iter().partition(|test| needs_flux(name, test));
        Ok(Selection { name, binary, on_slurm, on_flux })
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
            Target::Flux => leave_out(
                "within_slurm",
                "== flux: auto_picks_flux_within_slurm is ignored, since it needs Slurm too",
            ),
        }
    }

    fn run_on_slurm(&mut self, selection: &Selection) -> Result<()> {
        let command = self.schedulers.beside_slurm(selection.binary);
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

    fn run_unprivileged(&mut self, selection: &Selection) -> Result<()> {
        let (Some(cluster), Some(scratch)) = (&self.schedulers.cluster, &self.schedulers.scratch)
        else {
            return Ok(());
        };
        if !selection.on_slurm.iter().any(|test| test == UNPRIVILEGED_TEST) {
            if self.filter.0.is_empty() {
                self.failed.push(format!("slurm-nobody (there is no {UNPRIVILEGED_TEST})"));
            }
            return Ok(());
        }
        // That user may be unable to read the checkout, and gets a copy of the binary.
        let (binary, home) = (scratch.join("slurm"), cluster.home("nobody"));
        fs::copy(selection.binary, &binary)?;
        fs::set_permissions(&binary, Permissions::from_mode(0o755))?;
        let home = home.display();
        let mut command = self.schedulers.beside_slurm("setpriv");
        command
            .args(["--reuid=nobody", "--regid=nogroup", "--clear-groups"])
            .args(["env", &format!("--chdir={home}"), "-u", "TMPDIR", &format!("HOME={home}")])
            .args(["USER=nobody", "LOGNAME=nobody", "PATH=/usr/local/bin:/usr/bin:/bin"])
            .arg(format!("SENDOFF_IT_FOLDER={home}"))
            .arg(binary);
        self.run_tests("slurm-nobody", command, &[UNPRIVILEGED_TEST.to_owned()])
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
