//! The public builder of a job's settings.
#![warn(missing_docs)]

use std::{fmt, path::PathBuf, time::Duration};

use sendoff_store::{Codec, JobId};
use serde::{Deserialize, Serialize};

use crate::{License, Memory, Settings, Signal};

/// What a job asks for, and how it is run.
///
/// An option that is not set is not sent to the scheduler, so the site's default holds. No method
/// here fails: a wrong value or a conflict is reported, by name, when a job is submitted.
///
/// ```
/// # use {sendoff_backend::{Memory, Options}, std::time::Duration};
/// let site = Options::new().partition("low").timeout(Duration::from_secs(900));
/// let mine = Options::new().partition("gpu").gpus(1).memory(Memory::gib(32));
/// let both = serde_json::to_string(&site.merge(mine)).unwrap();
/// assert_eq!(both, r#"{"partition":"gpu","timeout":"15m","memory":"32G","gpus":1}"#);
/// ```
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
#[must_use = "options do nothing until an executor is given them"]
pub struct Options(Box<Settings>);

/// The options that are set, without the values of `env`, which may be secrets.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = self.0.clone();
        shown.env.iter_mut().flatten().for_each(|(_, value)| *value = "..".into());
        match serde_json::to_string(&shown) {
            Ok(json) => write!(f, "Options {json}"),
            // JSON has no word for a path that is not UTF-8.
            Err(_) => shown.fmt(f),
        }
    }
}

#[doc(hidden)]
impl From<Options> for Settings {
    fn from(options: Options) -> Self {
        *options.0
    }
}

/// A free function, so that it stays out of the public API.
pub fn options_of(settings: Settings) -> Options {
    Options(Box::new(settings))
}

macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident($argument:ident: $kind:ty);)*) => {$(
        $(#[$doc])*
        pub fn $field(mut self, $argument: $kind) -> Self {
            self.0.$field = Some($argument.into());
            self
        }
    )*};
}

macro_rules! appenders {
    ($($(#[$doc:meta])* $field:ident($argument:ident: $kind:ty);)*) => {$(
        $(#[$doc])*
        pub fn $field(mut self, $argument: $kind) -> Self {
            self.0.$field.get_or_insert_default().push($argument.into());
            self
        }
    )*};
}

impl Options {
    /// Options with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lays `later` over these options, field by field.
    ///
    /// `env` and `sbatch` merge key by key, and a list replaces a list. A request for memory, or a
    /// count of GPUs, replaces the earlier one of any kind.
    pub fn merge(mut self, later: Options) -> Self {
        self.0.overlay(*later.0);
        self
    }

    setters! {
        /// The job's name, in sendoff's listings and the scheduler's.
        name(name: impl Into<String>);
        /// The partition, or several with commas between.
        partition(partition: impl Into<String>);
        /// The features that the nodes must have, such as `"pascal|volta"`.
        constraint(constraint: impl Into<String>);
        /// The time limit of each attempt.
        timeout(limit: Duration);
        /// CPUs for each rank.
        cpus(count: u32);
        /// Memory on each node.
        memory(amount: Memory);
        /// Memory for each CPU, instead of [`memory`](Self::memory).
        memory_per_cpu(amount: Memory);
        /// Memory for each GPU, instead of [`memory`](Self::memory).
        memory_per_gpu(amount: Memory);
        /// GPUs for the whole job. 0 asks for none, which undoes an earlier layer's request.
        gpus(count: u32);
        /// GPUs on each node, instead of [`gpus`](Self::gpus).
        gpus_per_node(count: u32);
        /// GPUs for each rank, instead of [`gpus`](Self::gpus).
        gpus_per_task(count: u32);
        /// The type of the GPUs asked for, such as `"a100"`.
        gpu_type(name: impl Into<String>);
        /// Generic resources on each node, such as `"gpu:a100:2"`.
        gres(resources: impl Into<String>);
        /// How many nodes the job runs on. The default is 1.
        nodes(count: u32);
        /// How many ranks run on each node. The default is 1.
        tasks_per_node(count: u32);
        /// The account to charge.
        account(account: impl Into<String>);
        /// The quality of service.
        qos(qos: impl Into<String>);
        /// The reservation to run in.
        reservation(name: impl Into<String>);
        /// The nodes to run on, such as `"n[1-2]"`.
        nodelist(nodes: impl Into<String>);
        /// The nodes to stay off.
        exclude(nodes: impl Into<String>);
        /// Whether the job has its nodes to itself.
        exclusive(exclusive: bool);
        /// Works through ssh on this login node, given as `user@host` or as a host of ssh's configuration.
        ///
        /// The executor's folder and the job's directory are then paths there, and a relative one
        /// starts at the login's home.
        login(destination: impl Into<String>);
        /// A comment for the scheduler to keep with the job.
        comment(text: impl Into<String>);
        /// Who gets the scheduler's mail.
        mail_user(address: impl Into<String>);
        /// When the scheduler sends mail, such as `"END,FAIL"`.
        mail_type(types: impl Into<String>);
        /// The earliest start, as sbatch takes it: `"now+1hour"`, `"16:00"`, `"2030-01-20T12:00"`.
        begin(time: impl Into<String>);
        /// Whether the job is held from the start, until it is released.
        hold(hold: bool);
        /// Whether options that the back end cannot honour, such as memory on Flux, are ignored
        /// with a warning. By default they are refused.
        ignore_unsupported(ignore: bool);
        /// The job's working directory. The default is the submitter's.
        cwd(path: impl Into<PathBuf>);
        /// Whether to do without srun, for a command that calls mpirun or srun itself.
        no_srun(no_srun: bool);
        /// A bash script that runs once on each node, before any of its ranks. If it fails, so does the attempt.
        ///
        /// The `NAME=VALUE` lines that it appends to the file `$SENDOFF_ENV` reach the task.
        node_prolog(script: impl Into<String>);
        /// A bash script that runs once on each node, after all of its ranks, however they ended.
        ///
        /// `$SENDOFF_ENDING` tells it how.
        node_epilog(script: impl Into<String>);
        /// Like [`node_prolog`](Self::node_prolog), but after it and once for each rank.
        rank_prolog(script: impl Into<String>);
        /// Like [`node_epilog`](Self::node_epilog), but before it and once for each rank.
        rank_epilog(script: impl Into<String>);
        /// How long each prolog and epilog may take before it is killed. The default is 5 minutes.
        hook_timeout(limit: Duration);
        /// Whether standard error goes to the log of standard output.
        merge_stderr(merge: bool);
        /// How captures, checkpoints and results are encoded. The default is MessagePack.
        codec(codec: Codec);
        /// Declares that the job saves its state when it is told to stop, and resumes from it.
        ///
        /// A closure becomes resumable anyway once it calls `restore`, `checkpoint` or `save`.
        resumable(resumable: bool);
        /// What a resumable command is sent when it should save and exit. The default is TERM.
        stop_signal(signal: Signal);
        /// How often `checkpoint` saves while nothing stops the job. The default is 10 minutes.
        checkpoint_interval(interval: Duration);
        /// How long before its time limit a resumable job is told to stop.
        ///
        /// The default is 90 seconds, or half the limit if that is less.
        warning_lead(lead: Duration);
        /// How often a resumable job is requeued at its time limit. The default is 3.
        max_timeouts(count: u32);
        /// How many preemptions and node failures a run survives. By default there is no limit.
        max_requeues(count: u32);
        /// How often a failed attempt is tried again. The default is 0.
        retries(count: u32);
        /// How often a run is requeued for its exit code, held or not. The default is 10.
        max_exit_requeues(count: u32);
        /// Starts from another job's last checkpoint.
        resume_from(job: impl Into<JobId>);
        /// Runs a map's items in this many scheduler jobs, instead of one job for each.
        workers(count: u32);
        /// How many items each of the [`workers`](Self::workers) runs at once. The default is 1.
        slots(count: u32);
        /// The most scheduler jobs of one map that run at once.
        max_running(count: u32);
        /// The most scheduler jobs that one map may queue. The default is 10,000.
        max_jobs(count: u64);
        /// Takes the job out of the queue, and fails it, if it has not started in this time.
        max_pending(limit: Duration);
    }

    appenders! {
        /// Adds a bash line to run before the job, such as `"module load cuda"`.
        ///
        /// What it exports reaches the job. If it fails, the job fails without starting.
        setup(line: impl Into<String>);
        /// Adds a bash line to run after each attempt, however that ended.
        teardown(line: impl Into<String>);
        /// Adds a job that must complete before this one starts. If it does not, this one fails.
        after(job: impl Into<JobId>);
        /// Adds a job that must end, in any way, before this one starts.
        after_any(job: impl Into<JobId>);
    }

    /// Adds a licence or a hierarchical resource that the job must have to start.
    pub fn license(mut self, license: License) -> Self {
        self.0.licenses.get_or_insert_default().push(license);
        self
    }

    /// Sets all of the job's licences. An empty list takes back an earlier request.
    pub fn licenses(mut self, licenses: impl IntoIterator<Item = License>) -> Self {
        self.0.licenses = Some(licenses.into_iter().collect());
        self
    }

    /// Adds a component to a heterogeneous job: ranks with `resources` on top of the job's options.
    ///
    /// Components are numbered from 0, and ranks run through them in that order.
    pub fn component(mut self, resources: Options) -> Self {
        self.0.components.get_or_insert_default().push(resources.into());
        self
    }

    /// Exit codes after which the job is requeued, at most
    /// [`max_exit_requeues`](Self::max_exit_requeues) times.
    pub fn requeue_on_exit(mut self, codes: impl IntoIterator<Item = u8>) -> Self {
        self.0.requeue_on_exit = Some(codes.into_iter().collect());
        self
    }

    /// Like [`requeue_on_exit`](Self::requeue_on_exit), but the job is then held until it is released.
    pub fn hold_on_exit(mut self, codes: impl IntoIterator<Item = u8>) -> Self {
        self.0.hold_on_exit = Some(codes.into_iter().collect());
        self
    }

    /// The Kafka brokers, each as `HOST:PORT`, to which the site's Slurm publishes its job records.
    ///
    /// Whoever waits for the job then hears of changes at once, and asks Slurm less often. It needs
    /// the cargo feature `kafka`, and [`kafka_topics`](Self::kafka_topics). An empty list turns it off.
    pub fn kafka_brokers(mut self, brokers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.kafka_brokers = Some(brokers.into_iter().map(Into::into).collect());
        self
    }

    /// The topics that hold those records.
    pub fn kafka_topics(mut self, topics: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.kafka_topics = Some(topics.into_iter().map(Into::into).collect());
        self
    }

    /// Has the scheduler mail `user` at the events in `types`, such as `"END,FAIL"`.
    pub fn mail(self, user: impl Into<String>, types: impl Into<String>) -> Self {
        self.mail_user(user).mail_type(types)
    }

    /// Sets a variable for the job, on top of the submitter's environment.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.env.get_or_insert_default().insert(name.into(), value.into());
        self
    }

    /// Sets any other sbatch option by its long name. An empty value makes it a flag.
    pub fn sbatch(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let name = name.into();
        let name = name.strip_prefix("--").unwrap_or(&name).to_owned();
        self.0.sbatch.get_or_insert_default().insert(name, value.into());
        self
    }

    /// The words to put before the task or command, such as `["apptainer", "exec", "image.sif"]`.
    ///
    /// The launcher must pass on standard input, and show the job folder at the same path.
    pub fn launcher(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.launcher = Some(words.into_iter().map(Into::into).collect());
        self
    }

    /// More arguments for srun, such as `["--cpu-bind=cores"]`.
    pub fn srun_args(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.srun_args = Some(words.into_iter().map(Into::into).collect());
        self
    }

    /// Files or folders to copy into the job folder, so that later edits do not reach the job.
    ///
    /// The job finds each by its file name under `$SENDOFF_SNAPSHOT`. A command's argument that
    /// names one of them is pointed at the copy.
    pub fn snapshot(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.0.snapshot = Some(paths.into_iter().map(Into::into).collect());
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_layer_wins_field_by_field() {
        let site = Options::new().partition("low").memory(Memory::gib(1)).gpus(2).gpu_type("a100");
        let site = site.env("A", "1").env("B", "1").sbatch("--nice", "5").setup("one");
        let mine = Options::new()
            .memory_per_cpu(Memory::mib(5))
            .gpus_per_node(1)
            .env("B", "2")
            .setup("two");
        let both = mine.clone().partition("low").gpu_type("a100").env("A", "1").sbatch("nice", "5");
        assert_eq!(site.clone().merge(mine), both);
        assert_eq!(site.clone().merge(Options::new()), site);
        Settings::from(site.merge(Options::new().gpus(0))).validate().unwrap();
    }

    #[test]
    fn debug_shows_what_is_set_and_no_secret() {
        let options = Options::new().cpus(2).env("TOKEN", "secret");
        assert_eq!(format!("{options:?}"), r#"Options {"cpus":2,"env":{"TOKEN":".."}}"#);
    }

    #[test]
    fn options_are_one_flat_record() {
        let options = Options::new().timeout(Duration::from_secs(90)).memory(Memory::gib(7));
        let text = r#"{"timeout":"1m30s","memory":"7G"}"#;
        assert_eq!(serde_json::to_string(&options).unwrap(), text);
        assert_eq!(serde_json::from_str::<Options>(text).unwrap(), options);
    }
}
