//! A job's description, `job.json`, and which options its build understands.
//!
//! A job runs the build that submitted it, and that build takes a record with an option that it
//! does not know for damage. So the description lists the options that it knows, and a newer
//! build writes no others into the job's folder.

use std::{path::Path, time::Duration};

use jiff::Timestamp;
use sendoff_backend::{BackendKind, Program, Settings};
use sendoff_store::{JobId, Label, Process, Result, bail, err, files, format};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

/// The options of the builds that did not list theirs. This never changes.
const FIRST_RELEASE_OPTIONS: &str = "name partition constraint timeout cpus memory memory_per_cpu \
    memory_per_gpu gpus gpus_per_node gpus_per_task gpu_type gres nodes tasks_per_node account qos \
    reservation nodelist exclude exclusive comment mail_user mail_type begin hold licenses \
    components sbatch ignore_unsupported login env cwd setup teardown node_prolog node_epilog \
    rank_prolog rank_epilog hook_timeout launcher srun_args no_srun merge_stderr snapshot codec \
    resumable stop_signal checkpoint_interval warning_lead max_timeouts max_requeues retries \
    requeue_on_exit hold_on_exit max_exit_requeues resume_from workers slots max_running max_jobs \
    after after_any max_pending kafka_brokers kafka_topics";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    pub format: u32,
    pub id: JobId,
    pub key: Option<String>,
    pub backend: BackendKind,
    pub shape: Shape,
    pub len: u64,
    /// The command, or an array's first, for people to read.
    pub command: Option<Vec<String>>,
    /// What the scheduler shows for the job if it has no name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_name: Option<String>,
    /// The submitter's directory, if the job has another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitted_in: Option<String>,
    pub input: Label,
    pub result: Label,
    pub options: Settings,
    /// The names of the options that `program` knows, with spaces between them.
    #[serde(default)]
    pub known_options: Option<String>,
    pub program: Program,
    pub submitted: Timestamp,
    pub submitter: Process,
    pub owner: u32,
}

/// What is in the files `task` and `inputs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// A closure in `task`.
    Closure,
    /// A command in `task`.
    Command,
    /// A closure in `task`, and a value per item in `inputs`.
    Map,
    /// A closure per item in `inputs`.
    Closures,
    /// A command per item in `inputs`.
    Commands,
}

impl Shape {
    pub fn is_array(self) -> bool {
        !matches!(self, Self::Closure | Self::Command)
    }

    pub fn is_command(self) -> bool {
        matches!(self, Self::Command | Self::Commands)
    }
}

impl JobSpec {
    /// Refuses, by name, an option that the job's own build could not read.
    pub(crate) fn check_options_are_known(&self, settings: &Settings) -> Result<()> {
        let known = self.known_options.as_deref().unwrap_or(FIRST_RELEASE_OPTIONS);
        let is_unknown = |name: &&str| !known.split(' ').any(|known| known == *name);
        if let Some(name) = settings.names().into_iter().find(is_unknown) {
            bail!(
                "job {} runs the older build of sendoff that submitted it, which has no option \
                 `{name}`; leave it out, or submit a new job with resume_from",
                self.id
            );
        }
        // The builds that lack this option also refuse a job without a limit.
        if is_unknown(&"array") && settings.timeout.is_some_and(|limit| limit.0 == Duration::MAX) {
            bail!("job {} runs an older build of sendoff; give its timeout as a time", self.id);
        }
        settings.components.iter().flatten().try_for_each(|part| self.check_options_are_known(part))
    }
}

/// Reads a record that has a member `options`. What a newer build wrote is not called damaged.
pub(crate) fn read_with_options<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    files::read_json(path).or_else(|unreadable| {
        let record: Value = files::expect_json(path)?;
        if let Ok(version) = u32::deserialize(&record["format"]) {
            format::check(version, path)?;
        }
        let components = record["options"]["components"].as_array().into_iter().flatten();
        let all = components.chain([&record["options"]]).filter_map(Value::as_object);
        let mut names = all.flat_map(|options| options.keys());
        let name = names.find(|name| !Settings::NAMES.contains(&&name[..])).ok_or(unreadable)?;
        let path = path.display();
        Err(err!(Data, "{path} has the option {name:?}, which this sendoff lacks; upgrade sendoff"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_option_of_the_first_release_has_been_removed() {
        let names: Vec<&str> = FIRST_RELEASE_OPTIONS.split(' ').collect();
        assert_eq!(names.len(), 66);
        assert!(names.iter().all(|name| Settings::NAMES.contains(name)));
    }
}
