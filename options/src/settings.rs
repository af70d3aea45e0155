//! Laying settings over each other, and reading those that have a default.

use std::time::Duration;

use sendoff_store::Stream;

use crate::{Settings, Signal};

/// A job may set only one of these.
pub const MEMORY_AMOUNTS: &[&str] = &["memory", "memory_per_cpu", "memory_per_gpu"];
/// A job may set only one of these.
pub const GPU_COUNTS: &[&str] = &["gpus", "gpus_per_node", "gpus_per_task"];
/// The one key of the option `sbatch` that every back end understands.
pub const NO_REQUEUE: &str = "no-requeue";

/// A node can die unannounced, so a task saves this often.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(600);
/// This leaves time to save and requeue before the time limit.
const WARNING_LEAD: Duration = Duration::from_secs(90);
/// A task that makes no progress must not be requeued for ever.
const MAX_TIMEOUTS: u32 = 3;
/// More jobs than this hurt a scheduler, and belong in workers.
const MAX_JOBS: u64 = 10_000;
/// A task that always exits with a chosen code must not be requeued for ever.
const MAX_EXIT_REQUEUES: u32 = 10;
/// This is long enough to stage data, and still ends a hook that hangs.
const HOOK_TIMEOUT: Duration = Duration::from_secs(300);

/// Whether a `--gres` value asks for GPUs.
pub fn names_gpus(gres: &str) -> bool {
    gres.split(',')
        .any(|entry| entry.split([':', '/', '=']).find(|&part| part != "gres") == Some("gpu"))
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
        let maps = [(&mut self.env, &mut later.env), (&mut self.sbatch, &mut later.sbatch)];
        for (earlier, later) in maps {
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

    /// The log that a task's standard error goes to.
    pub fn error_stream(&self) -> Stream {
        // The order of the two streams in one file can be kept only if they are one from the start.
        let shares_a_file =
            self.output.is_some() && (self.error.is_none() || self.error == self.output);
        if self.merge_stderr == Some(true) || shares_a_file {
            Stream::Stdout
        } else {
            Stream::Stderr
        }
    }

    pub fn is_stepless(&self) -> bool {
        self.no_srun == Some(true)
    }

    /// Whether srun is asked to put each rank's number before its lines.
    pub fn labels_lines(&self) -> bool {
        let is_label = |word: &String| {
            let letters = word.strip_prefix('-').unwrap_or_default();
            word.len() > 3 && "--label".starts_with(word)
                || letters.trim_start_matches(['u', 'v', 'Q']).starts_with('l')
        };
        self.srun_args.iter().flatten().any(is_label)
    }

    /// What tells a command to stop.
    pub fn signal_to_stop(&self) -> Signal {
        self.stop_signal.filter(|_| self.is_resumable()).unwrap_or(Signal::TERM)
    }

    /// Whether a command that exits after this signal may have done so without finishing.
    pub fn is_a_stop(&self, signal: i32) -> bool {
        let warning = self.scheduler_warning().filter(|_| self.is_resumable()).map(|it| it.0);
        [Signal::TERM, self.signal_to_stop()]
            .into_iter()
            .chain(warning)
            .any(|it| it.number() == signal)
    }

    /// The signal that sbatch's `--signal` asks for, and how long before the time limit.
    pub fn scheduler_warning(&self) -> Option<(Signal, Duration)> {
        let request = self.by_name("signal")?.rsplit(':').next()?;
        let (signal, seconds) = request.split_once('@').unwrap_or((request, "60"));
        Some((signal.parse().ok()?, Duration::from_secs(seconds.parse::<u16>().ok()?.into())))
    }

    /// Whether any option asks for a GPU, also in sbatch's own terms.
    pub fn asks_for_gpus(&self) -> bool {
        let mut named = self.sbatch.iter().flatten();
        self.counts_gpus()
            || self.gres.as_deref().or(self.by_name("gres")).is_some_and(names_gpus)
            || named.any(|(name, _)| name.starts_with("gpus"))
    }

    pub fn is_resumable(&self) -> bool {
        self.resumable == Some(true)
    }

    pub fn is_held(&self) -> bool {
        self.hold == Some(true)
    }

    /// Whether one of the typed options asks for a GPU.
    pub fn counts_gpus(&self) -> bool {
        [self.gpus, self.gpus_per_node, self.gpus_per_task].iter().any(|count| *count > Some(0))
    }

    /// Whether the user has asked that the scheduler never requeues the job.
    pub fn forbids_requeue(&self) -> bool {
        self.by_name(NO_REQUEUE).is_some()
    }

    /// The value that the option `sbatch` has under this key.
    pub fn by_name(&self, name: &str) -> Option<&str> {
        self.sbatch.as_ref()?.get(name).map(String::as_str)
    }
}
