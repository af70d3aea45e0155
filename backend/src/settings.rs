//! What `Options` holds.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use sendoff_store::{Codec, JobId};
use serde::{Deserialize, Serialize};

use crate::{License, Memory, Span};

/// A node can die unannounced, so a task saves this often.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(600);
/// Time to save and requeue before the time limit.
const WARNING_LEAD: Duration = Duration::from_secs(90);
/// A task that makes no progress must not be requeued for ever.
const MAX_TIMEOUTS: u32 = 3;
/// More jobs than this hurt a scheduler, and belong in workers.
const MAX_JOBS: u64 = 10_000;
/// A task that always exits with a chosen code must not be requeued for ever.
const MAX_EXIT_REQUEUES: u32 = 10;
/// Time to stage data, yet an end to a hook that hangs.
const HOOK_TIMEOUT: Duration = Duration::from_secs(300);

macro_rules! settings {
    ($($(#[$doc:meta])* $field:ident: $kind:ty,)*) => {
        /// The fields of `Options`, for sendoff's own crates. `None` means unset.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Settings {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$kind>,)*
        }

        impl Settings {
            /// The names of all fields.
            pub const NAMES: &[&str] = &[$(stringify!($field),)*];

            /// The names of the fields that are set.
            pub fn names(&self) -> Vec<&'static str> {
                [$(self.$field.is_some().then_some(stringify!($field)),)*].into_iter().flatten().collect()
            }

            /// Takes each field that `later` sets.
            fn replace_fields(&mut self, later: Settings) {
                $(self.$field = later.$field.or(self.$field.take());)*
            }
        }
    };
}

settings! {
    name: String,
    partition: String,
    constraint: String,
    timeout: Span,
    /// Per rank.
    cpus: u32,
    /// Per node.
    memory: Memory,
    memory_per_cpu: Memory,
    memory_per_gpu: Memory,
    /// For the whole job.
    gpus: u32,
    gpus_per_node: u32,
    gpus_per_task: u32,
    gpu_type: String,
    gres: String,
    nodes: u32,
    tasks_per_node: u32,
    account: String,
    qos: String,
    reservation: String,
    nodelist: String,
    exclude: String,
    exclusive: bool,
    comment: String,
    mail_user: String,
    mail_type: String,
    /// As sbatch's `--begin` takes it.
    begin: String,
    hold: bool,
    licenses: Vec<License>,
    /// Each is laid over the other settings.
    components: Vec<Settings>,
    /// Any other sbatch option by its long name; an empty value makes it a flag.
    sbatch: BTreeMap<String, String>,
    ignore_unsupported: bool,

    /// Where the executor works, as ssh names it. It never reaches a back end.
    login: String,
    env: BTreeMap<String, String>,
    cwd: PathBuf,
    setup: Vec<String>,
    teardown: Vec<String>,
    node_prolog: String,
    node_epilog: String,
    rank_prolog: String,
    rank_epilog: String,
    hook_timeout: Span,
    /// The supervisor puts these words before the task or the command.
    launcher: Vec<String>,
    srun_args: Vec<String>,
    no_srun: bool,
    merge_stderr: bool,
    snapshot: Vec<PathBuf>,
    codec: Codec,

    resumable: bool,
    /// What a resumable command is sent when it should save and exit.
    stop_signal: crate::Signal,
    checkpoint_interval: Span,
    warning_lead: Span,
    max_timeouts: u32,
    /// How many preemptions and node failures a run survives.
    max_requeues: u32,
    retries: u32,
    requeue_on_exit: Vec<u8>,
    hold_on_exit: Vec<u8>,
    max_exit_requeues: u32,
    resume_from: JobId,

    workers: u32,
    slots: u32,
    max_running: u32,
    /// The most scheduler jobs that one map may queue.
    max_jobs: u64,
    after: Vec<JobId>,
    after_any: Vec<JobId>,
    max_pending: Span,

    kafka_brokers: Vec<String>,
    kafka_topics: Vec<String>,
}

impl Settings {
    /// Lays `later` over these settings, as `Options::merge` describes.
    pub fn overlay(&mut self, mut later: Settings) {
        if later.memory.or(later.memory_per_cpu).or(later.memory_per_gpu).is_some() {
            (self.memory, self.memory_per_cpu, self.memory_per_gpu) = (None, None, None);
        }
        if later.gpus.or(later.gpus_per_node).or(later.gpus_per_task).is_some() {
            (self.gpus, self.gpus_per_node, self.gpus_per_task) = (None, None, None);
            if !later.counts_gpus() {
                (self.gpu_type, self.memory_per_gpu) = (None, None);
            }
        }
        for (earlier, later) in
            [(&mut self.env, &mut later.env), (&mut self.sbatch, &mut later.sbatch)]
        {
            if let Some(later) = later.take() {
                earlier.get_or_insert_default().extend(later);
            }
        }
        self.replace_fields(later);
    }

    /// How often a task saves while nothing stops it.
    pub fn checkpoint_every(&self) -> Duration {
        self.checkpoint_interval.map_or(CHECKPOINT_INTERVAL, |span| span.0)
    }

    /// How long before the time limit `limit` a resumable task is told to stop.
    pub fn lead(&self, limit: Duration) -> Duration {
        // The limit may be the site's, which `validate` never saw.
        let chosen = self.warning_lead.map(|span| span.0).filter(|&lead| lead < limit);
        chosen
            .unwrap_or_else(|| self.warning_lead.map_or(WARNING_LEAD, |span| span.0).min(limit / 2))
    }

    /// How often a resumable job is requeued at its time limit.
    pub fn timeouts_allowed(&self) -> u32 {
        self.max_timeouts.unwrap_or(MAX_TIMEOUTS)
    }

    /// The ranks of one attempt.
    pub fn ranks(&self) -> u32 {
        if self.is_heterogeneous() {
            return self.each_component().iter().map(Self::ranks).fold(0, u32::saturating_add);
        }
        self.nodes.unwrap_or(1).saturating_mul(self.tasks_per_node.unwrap_or(1))
    }

    /// Whether a task that exits with `code` is requeued, and if so whether it is held.
    pub fn requeue_after_exit(&self, code: i32) -> Option<bool> {
        let has = |codes: &Option<Vec<u8>>| codes.iter().flatten().any(|&c| i32::from(c) == code);
        let is_held = has(&self.hold_on_exit);
        (is_held || has(&self.requeue_on_exit)).then_some(is_held)
    }

    /// How often a run is requeued for its exit code.
    pub fn exit_requeues_allowed(&self) -> u32 {
        self.max_exit_requeues.unwrap_or(MAX_EXIT_REQUEUES)
    }

    /// How long each prolog and epilog may take.
    pub fn hook_limit(&self) -> Duration {
        self.hook_timeout.map_or(HOOK_TIMEOUT, |span| span.0)
    }

    /// The hooks that are set, each with its option's name.
    pub fn hooks(&self) -> impl Iterator<Item = (&'static str, &str)> {
        [
            ("node_prolog", &self.node_prolog),
            ("rank_prolog", &self.rank_prolog),
            ("rank_epilog", &self.rank_epilog),
            ("node_epilog", &self.node_epilog),
        ]
        .into_iter()
        .filter_map(|(name, script)| Some((name, script.as_deref()?)))
    }

    /// The most scheduler jobs that one map may queue.
    pub fn jobs_allowed(&self) -> u64 {
        self.max_jobs.unwrap_or(MAX_JOBS)
    }

    pub fn is_resumable(&self) -> bool {
        self.resumable == Some(true)
    }

    pub fn is_held(&self) -> bool {
        self.hold == Some(true)
    }

    /// Whether one of the typed options asks for a GPU.
    pub(crate) fn counts_gpus(&self) -> bool {
        [self.gpus, self.gpus_per_node, self.gpus_per_task]
            .into_iter()
            .flatten()
            .any(|count| count > 0)
    }

    /// The value of an sbatch option that was given by name.
    pub(crate) fn by_name(&self, name: &str) -> Option<&str> {
        self.sbatch.as_ref()?.get(name).map(String::as_str)
    }
}
