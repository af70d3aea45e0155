//! A job's description, `job.json`, and which options its build understands.
//!
//! A job runs the build that submitted it, and that build takes a record with an option that it
//! does not know for damage. So the description lists the options that it knows, and a newer
//! build writes no others into the job's folder.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use sendoff_backend::{BackendKind, Program, Settings};
use sendoff_store::{
    Fingerprint, JobId, Label, Process, Result, Selection, bail, err, files, format, id,
};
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
    /// For a job with a key, the fingerprint of its captures and inputs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<String>,
    /// The items that it computes itself, if it reuses the others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub computed: Option<Selection>,
    /// The other jobs that are named in its files `reused` and `resumed`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reuses: Vec<JobId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resumes: Vec<JobId>,
    /// The array whose results are its inputs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub each_result: Option<JobId>,
    /// Whether its build can run it under `sendoff debug`.
    #[serde(default)]
    pub can_debug: bool,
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

/// What a submitter says of its work, beside the options.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub key: Option<String>,
    pub cache: Option<String>,
    pub each_result: Option<JobId>,
    /// The fingerprint of what all items share. It is needed only with a key or a cache.
    pub captures: Fingerprint,
    pub input: Label,
    pub result: Label,
}

impl Request {
    /// A request for work with these types, and nothing else.
    pub fn of(input: Label, result: Label) -> Self {
        let (key, cache, each_result, captures) = Default::default();
        Self { key, cache, each_result, captures, input, result }
    }

    /// Whether its captures and inputs will be compared with another job's.
    pub fn is_compared(&self) -> bool {
        self.key.is_some() || self.cache.is_some()
    }
}

impl JobSpec {
    /// The description of a closure without options, which is in no folder.
    pub fn of_no_job() -> Self {
        let nothing = Label::of::<()>(Default::default());
        Self {
            format: format::VERSION,
            id: id::generate(),
            key: None,
            digest: None,
            cache: None,
            computed: None,
            reuses: Vec::new(),
            resumes: Vec::new(),
            each_result: None,
            can_debug: true,
            backend: BackendKind::Inline,
            shape: Shape::Closure,
            len: 1,
            command: None,
            default_name: None,
            submitted_in: None,
            input: nothing.clone(),
            result: nothing,
            options: Settings::default(),
            known_options: Some(Settings::NAMES.join(" ")),
            program: Program { path: PathBuf::new(), args: Vec::new(), env: Vec::new() },
            submitted: Timestamp::now(),
            submitter: Process::current(),
            owner: nix::unistd::getuid().as_raw(),
        }
    }

    /// The folder, by the path that the job was submitted under.
    pub fn submitted_root(&self) -> Option<&Path> {
        self.program.path.parent()?.parent()
    }

    /// The items that it computes itself.
    pub(crate) fn own_items(&self) -> Selection {
        self.computed.clone().unwrap_or_else(|| (0..self.len).into())
    }

    /// The oldest format whose builds read, control and collect the job rightly.
    pub(crate) fn format_needed(&self) -> u32 {
        let needs_others =
            self.computed.is_some() || self.cache.is_some() && !self.resumes.is_empty();
        let is_new = needs_others || self.each_result.is_some() || self.options.may_grow();
        if is_new || matches!(self.backend, BackendKind::Pbs | BackendKind::GridEngine) {
            format::LATEST
        } else {
            format::VERSION
        }
    }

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
