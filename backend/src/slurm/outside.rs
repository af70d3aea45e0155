//! Slurm as a back end.

use std::{
    path::Path,
    process::Command,
    sync::{Mutex, OnceLock},
    time::Duration,
};

use nix::unistd::geteuid;
use sendoff_options::BackendColumn;
use sendoff_store::{ErrorKind, Result, bail, error, lock};

use super::{
    client::{self, DEADLINE},
    control, options, parse,
    query::{Commands, PACE, QuerySource, SlurmCache},
    render,
};
use crate::{
    Backend, Control, Launch, Queued, Receipt, Report, SchedulerId, Settings, Submitted, command,
};

const DEFAULT_MAX_ARRAY_SIZE: u64 = 1001;

/// Drives Slurm through its commands. Its pace holds for one instance, so a process should share one.
#[derive(Default)]
pub struct Slurm {
    cache: Mutex<SlurmCache>,
    config: OnceLock<String>,
}

impl Slurm {
    /// What `scontrol show config` prints.
    fn config(&self) -> Result<&str> {
        if let Some(config) = self.config.get() {
            return Ok(config);
        }
        let output =
            command::run(client::tool("scontrol", None)?.args(["show", "config"]), DEADLINE)?;
        // scontrol goes on to ping the controller, and fails if a busy one does not answer that.
        let output = match parse::max_array(&output.stdout) {
            Some(_) => output,
            None => client::checked(output, "show its limits")?,
        };
        Ok(self.config.get_or_init(|| output.stdout))
    }

    /// Whether sbatch is on PATH.
    pub fn is_installed() -> bool {
        command::find("sbatch").is_some()
    }

    /// False if Slurm's commands find no configuration at all, as where they are merely installed.
    pub fn is_configured() -> bool {
        // This needs no controller. A variable that leads nowhere is a cluster that fails.
        let ask = || {
            command::run(
                client::tool("scontrol", None)?.args(["show", "hostnames", "n1"]),
                DEADLINE,
            )
        };
        let is_named =
            ["SLURM_CONF", "SLURM_CONF_SERVER"].iter().any(|name| std::env::var_os(name).is_some());
        static IS_FOUND: OnceLock<bool> = OnceLock::new();
        is_named
            || *IS_FOUND.get_or_init(|| {
                !ask().is_ok_and(|output| parse::lacks_configuration(&output.stderr))
            })
    }
}

#[allow(clippy::disallowed_methods, reason = "sbatch must find the directory as this host sees it")]
fn sbatch(launch: &Launch) -> Result<Command> {
    let mut sbatch = client::program("sbatch")?;
    sbatch.env_clear().envs(render::environment(launch)?);
    sbatch.args(render::default_name(launch).map(|name| format!("--job-name={name}")));
    // sbatch fails in a folder that was deleted, as ours may have been.
    sbatch.current_dir(if launch.cwd.is_dir() { &launch.cwd } else { Path::new("/") });
    Ok(sbatch)
}

fn test_only(launch: &Launch) -> Result<command::CommandOutput> {
    let script = command::input(&render::script(launch)?)?;
    command::run(sbatch(launch)?.arg("--test-only").stdin(script), DEADLINE)
}

/// A limit of the user's own that even one job meets, while the user has none queued, is a limit of
/// zero. Many sites say in this way that a job has to name an account.
fn refuse_if_no_job_is_allowed(launch: &Launch, output: &command::CommandOutput) -> Result<()> {
    if launch.slots.is_some_and(|slots| slots > 1) || !parse::is_own_submit_limit(&output.stderr) {
        return Ok(());
    }
    let cluster = render::clusters(launch).and_then(|names| names.split(',').next());
    let has_none =
        || Commands.list((geteuid().as_raw(), cluster)).is_ok_and(|jobs| jobs.have_all_ended());
    // The last job may have ended since the refusal.
    if has_none() && parse::is_own_submit_limit(&test_only(launch)?.stderr) && has_none() {
        let cure =
            "you have no job queued, so no room will come; choose another `account` or `qos`";
        bail!(Refused, "Slurm refused to take the job: {}; {cure}", output.words());
    }
    Ok(())
}

impl Backend for Slurm {
    fn require(&self, _: &Settings) -> Result<()> {
        let message = "Slurm is not installed here (no `sbatch` in PATH); run this on a cluster's login node, \
                       name one with `login`, or use the local executor";
        if Self::is_installed() { Ok(()) } else { Err(error::new(ErrorKind::Unreachable, message)) }
    }

    #[cfg(feature = "kafka")]
    fn subscribe(
        &self,
        settings: &Settings,
        owner: u32,
        wake: fn(),
    ) -> Option<std::sync::Arc<dyn crate::Notifications>> {
        Some(super::kafka::subscribe(settings, owner, wake)?)
    }

    /// A job's last record is sent before the job has left its nodes.
    fn changes_unannounced(&self, status: &crate::Status) -> bool {
        status.state == super::words::STOPPING
    }

    fn script_extension(&self) -> &'static str {
        "sbatch"
    }

    fn column(&self) -> BackendColumn {
        BackendColumn::Slurm
    }

    fn accept_values(&self, settings: &Settings) -> Result<()> {
        options::validate(settings)?;
        options::check_timeout(settings)?;
        settings.check_each_component(options::check_effects)
    }

    fn max_slots(&self) -> Result<u64> {
        // 0 means that the site has no arrays.
        Ok(parse::max_array(self.config()?).unwrap_or(DEFAULT_MAX_ARRAY_SIZE).max(1))
    }

    fn element_numbers_end(&self) -> Result<u64> {
        let size = parse::config_value(self.config()?, "MaxArraySize");
        Ok(size.and_then(|size| size.parse().ok()).unwrap_or(DEFAULT_MAX_ARRAY_SIZE))
    }

    fn appends_to_output(&self) -> Result<bool> {
        let value = parse::config_value(self.config()?, "JobFileAppend");
        Ok(value.is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("yes")))
    }

    fn render(&self, launch: &Launch) -> Result<String> {
        render::script(launch)
    }

    fn check(&self, launch: &Launch) -> Result<String> {
        Ok(client::checked(test_only(launch)?, "take the job")?.words())
    }

    fn would_take(&self, launch: &Launch) -> Result<()> {
        let output = test_only(launch)?;
        match output.succeeded() || parse::is_queue_full(&output.stderr) {
            true => refuse_if_no_job_is_allowed(&Launch { slots: None, ..launch.clone() }, &output),
            false => Err(client::failure(&output, "take the job")),
        }
    }

    fn submit(&self, launch: &Launch) -> Result<Submitted> {
        let mut sbatch = sbatch(launch)?;
        sbatch.arg("--parsable").arg(&launch.script);
        let output = command::run_until(&mut sbatch, DEADLINE, &parse::is_retrying)?;
        // An id from an sbatch that was killed afterwards is still good.
        let id =
            parse::receipt(&output.stdout).filter(|_| output.code().is_none_or(|code| code == 0));
        match id {
            Some(id) => {
                output.stderr.lines().for_each(|line| sendoff_store::info!("{line}"));
                Ok(Submitted::Accepted(launch.receipt(id)))
            }
            None if output.succeeded() => Err(output.lacks_job_id("sbatch")),
            None if parse::is_queue_full(&output.stderr) && !parse::is_silence(&output.stderr) => {
                refuse_if_no_job_is_allowed(launch, &output)?;
                Ok(Submitted::QueueFull(output.words()))
            }
            None => Err(client::failure(&output, "take the job")),
        }
    }

    fn find(&self, launch: &Launch) -> Result<Option<Receipt>> {
        let clusters = render::clusters(launch)
            .map_or(vec![None], |names| names.split(',').map(Some).collect());
        for cluster in clusters {
            if let Some(job) = Commands.list((geteuid().as_raw(), cluster))?.find(&launch.script) {
                let id = SchedulerId { id: job.to_string(), cluster: cluster.map(Into::into) };
                return Ok(Some(launch.receipt(id)));
            }
        }
        Ok(None)
    }

    fn query(&self, jobs: &[Queued], fresh: bool) -> Result<Vec<Report>> {
        lock(&self.cache).query(&Commands, jobs, fresh)
    }

    fn examine(&self, settings: &Settings) -> Result<Vec<crate::finding::Finding>> {
        super::site::examine(settings)
    }

    fn is_launch_failure(&self, log: &str) -> bool {
        log.lines().any(parse::is_slurms_own_fault)
    }

    fn is_out_of_memory(&self, log: &str) -> bool {
        log.lines().any(parse::is_kill_for_memory)
    }

    fn may_have_been_cancelled(&self, log: &str) -> bool {
        // The log of a job that was requeued begins with the ends of its earlier starts.
        let last = log.lines().rfind(|line| line.contains("*** JOB "));
        last.and_then(super::step_log::has_no_reason) == Some(true)
    }

    fn joins_successors(&self) -> bool {
        true
    }

    fn element_id(&self, array: &SchedulerId, slot: u64) -> Option<SchedulerId> {
        Some(SchedulerId { id: format!("{array}_{slot}"), ..array.clone() })
    }

    fn can_unblock(&self) -> bool {
        true
    }

    fn pace(&self) -> Duration {
        PACE
    }

    fn control(&self, jobs: &[Queued], control: &Control) -> Result<()> {
        let outcome = control::apply(jobs, control);
        lock(&self.cache).drop_listings();
        outcome
    }
}
