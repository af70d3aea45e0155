//! What `Options` holds.

use std::{collections::BTreeMap, path::PathBuf};

use sendoff_store::{Codec, JobId};
use serde::{Deserialize, Serialize};

use crate::{Memory, Span};

macro_rules! settings {
    ($($(#[$doc:meta])* $field:ident: $kind:ty,)*) => {
        /// The fields of `Options`, for sendoff's own crates. `None` means unset.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Settings {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$kind>,)*
        }

        impl Settings {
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
    /// Any other sbatch option by its long name; an empty value makes it a flag.
    sbatch: BTreeMap<String, String>,

    env: BTreeMap<String, String>,
    cwd: PathBuf,
    setup: Vec<String>,
    teardown: Vec<String>,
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
    resume_from: JobId,

    workers: u32,
    slots: u32,
    max_running: u32,
    /// The most scheduler jobs that one map may queue.
    max_jobs: u64,
    after: Vec<JobId>,
    after_any: Vec<JobId>,
    max_pending: Span,
}
