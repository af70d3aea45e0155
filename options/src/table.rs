//! The table of options. It gives the fields of `Settings`, the builder methods of `Options`, the
//! command's flags, the keys of `sendoff.toml`, and what each back end does with each option.
//!
//! ```text
//! /// The builder method's documentation.
//! NAME: TYPE = STORE(ARGUMENTS), CHECK,
//!     SCOPE, [a Support for each back end], "SPELLINGS", FLAG_VALUE, "The flag's help";
//! ```
//!
//! `STORE` is the function in `row.rs` that puts the method's arguments in the field, and `CHECK` is
//! the one in `checks.rs` that refuses a wrong value. `row.rs` describes the other parts.

use std::{path::PathBuf, time::Duration};

use sendoff_store::{Codec, JobId};
use serde::{Deserialize, Serialize};

use crate::{
    License, Memory, Signal, Span,
    row::{FlagValue::*, Support::*, *},
};

/// What a job asks for, and how it is run.
///
/// An option that is not set is not sent to the scheduler, so the site's default holds. No method
/// here fails: a wrong value or a conflict is reported, by name, when a job is submitted.
///
/// ```
/// # use {sendoff_options::{Memory, Options}, std::time::Duration};
/// let site = Options::new().partition("low").timeout(Duration::from_secs(900));
/// let mine = Options::new().partition("gpu").gpus(1).memory(Memory::gib(32));
/// let both = serde_json::to_string(&site.merge(mine)).unwrap();
/// assert_eq!(both, r#"{"partition":"gpu","timeout":"15m","memory":"32G","gpus":1}"#);
/// ```
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
#[must_use = "options do nothing until an executor is given them"]
pub struct Options(pub(crate) Box<Settings>);

const TIME: FlagValue = Text("TIME");
const SIZE: FlagValue = Text("SIZE");
const SCRIPT: FlagValue = Text("SCRIPT");
const NAME: FlagValue = Text("NAME");
const FILE: FlagValue = Text("FILE");

option_table! {
    columns: [Slurm "Slurm", Flux "Flux", Pbs "PBS", GridEngine "Grid Engine", Local "the local executor", Inline "the inline executor"];

    "Resources and placement" {
        /// The job's name, in sendoff's listings and the scheduler's.
        name: String = set(name: impl Into<String>), label,
            Job, [Update, Honour, Honour, Honour, Update, Honour], "J job-name", NAME, "The job's name";
        /// The partition, or several with commas between.
        partition: String = set(partition: impl Into<String>), label,
            Component, [Update, Update, Honour, Honour, Ignore, Unused], "p", NAME, "The partition";
        /// The features that the nodes must have, such as `"pascal|volta"`.
        constraint: String = set(constraint: impl Into<String>), label,
            Component, [Update, Honour, Honour, Honour, Ignore, Unused], "C", Text("FEATURES"), "Features that the nodes must have";
        /// The time limit of each attempt. `Duration::MAX` asks for none.
        timeout: Span = set(limit: Duration), positive,
            Job, [Update, Update, Update, Update, Update, Unused], "t time", TIME, "The limit of each attempt: 90 (minutes), 1-12:00:00, 2h30m, 45s";
        /// CPUs for each rank.
        cpus: u32 = set(count: u32), positive,
            Component, [Honour, Honour, Honour, Honour, Update, Unused], "c cpus-per-task", Count, "CPUs for each rank";
        /// Memory on each node.
        memory: Memory = set(amount: Memory), size,
            Component, [Update, Refuse, Honour, Honour, Update, Unused], "mem", SIZE, "Memory on each node: 512M, 7G, 1.5GB";
        /// Memory for each CPU, instead of [`memory`](Self::memory).
        memory_per_cpu: Memory = set(amount: Memory), size,
            Component, [Update, Refuse, Honour, Honour, Update, Unused], "mem-per-cpu", SIZE, "Memory for each CPU";
        /// Memory for each GPU, instead of [`memory`](Self::memory).
        memory_per_gpu: Memory = set(amount: Memory), size,
            Component, [Honour, Refuse, Refuse, Refuse, Ignore, Unused], "mem-per-gpu", SIZE, "Memory for each GPU";
        /// GPUs for the whole job. 0 asks for none, which undoes an earlier layer's request.
        gpus: u32 = set(count: u32), any,
            Component, [Honour, Honour, Honour, Honour, Ignore, Unused], "G", Gpus, "GPUs for the whole job";
        /// GPUs on each node, instead of [`gpus`](Self::gpus).
        gpus_per_node: u32 = set(count: u32), any,
            Component, [Honour, Honour, Honour, Honour, Ignore, Unused], "", Gpus, "GPUs on each node";
        /// GPUs for each rank, instead of [`gpus`](Self::gpus).
        gpus_per_task: u32 = set(count: u32), any,
            Component, [Honour, Honour, Honour, Honour, Ignore, Unused], "", Gpus, "GPUs for each rank";
        /// The type of the GPUs asked for, such as `"a100"`.
        gpu_type: String = set(name: impl Into<String>), gpu_type,
            Component, [Honour, Refuse, Refuse, Refuse, Ignore, Unused], "", Text("TYPE"), "The type of those GPUs";
        /// Generic resources on each node, such as `"gpu:a100:2"`.
        gres: String = set(resources: impl Into<String>), label,
            Component, [Honour, Refuse, Refuse, Refuse, Ignore, Unused], "", Text("LIST"), "Generic resources on each node";
        /// How many nodes the job runs on. The default is 1.
        nodes: u32 = set(count: u32), positive,
            Component, [Honour, Honour, Honour, Honour, Honour, Honour], "N", Count, "Nodes";
        /// How many ranks run on each node. The default is 1.
        tasks_per_node: u32 = set(count: u32), positive,
            Component, [Honour, Honour, Honour, Honour, Honour, Honour], "ntasks-per-node", Count, "Ranks on each node";
        /// The account to charge.
        account: String = set(account: impl Into<String>), label,
            Component, [Update, Honour, Honour, Honour, Ignore, Unused], "A", NAME, "The account to charge";
        /// The quality of service.
        qos: String = set(qos: impl Into<String>), label,
            Component, [Update, Refuse, Refuse, Refuse, Ignore, Unused], "q", NAME, "The quality of service";
        /// The reservation to run in.
        reservation: String = set(name: impl Into<String>), label,
            Component, [Update, Refuse, Refuse, Honour, Ignore, Unused], "", NAME, "The reservation to run in";
        /// The nodes to run on, such as `"n[1-2]"`.
        nodelist: String = set(nodes: impl Into<String>), label,
            Component, [Update, Honour, Honour, Honour, Ignore, Unused], "w", Text("NODES"), "Nodes to run on";
        /// The nodes to stay off.
        exclude: String = set(nodes: impl Into<String>), label,
            Component, [Update, Honour, Refuse, Honour, Ignore, Unused], "x", Text("NODES"), "Nodes to stay off";
        /// Whether the job has its nodes to itself.
        exclusive: bool = set(exclusive: bool), any,
            Component, [Honour, Honour, Honour, Refuse, Ignore, Unused], "", Switch, "Share no node";
        /// A comment for the scheduler to keep with the job.
        comment: String = set(text: impl Into<String>), label,
            Job, [Update, Honour, Refuse, Refuse, Update, Unused], "", Text("TEXT"), "A note that the scheduler keeps";
        /// Who gets the scheduler's mail.
        mail_user: String = set(address: impl Into<String>), label,
            Job, [Honour, Refuse, Honour, Honour, Ignore, Unused], "", Text("ADDRESS"), "Who gets the scheduler's mail";
        /// When the scheduler sends mail, such as `"END,FAIL"`.
        mail_type: String = set(types: impl Into<String>), label,
            Job, [Honour, Refuse, Honour, Honour, Ignore, Unused], "", Joined("TYPES"), "When mail is sent, such as END,FAIL";
        /// The earliest start, as sbatch takes it: `"now+1hour"`, `"16:00"`, `"2030-01-20T12:00"`.
        begin: String = set(time: impl Into<String>), label,
            Job, [Update, Honour, Honour, Honour, Update, Unused], "b", Text("WHEN"), "The earliest start, such as now+1hour";
        /// Whether the job is held from the start, until it is released.
        hold: bool = set(hold: bool), any,
            Job, [Honour, Update, Honour, Honour, Update, Unused], "H", Switch, "Wait until released";
        /// Sets all of the job's licences. An empty list takes back an earlier request.
        licenses: Vec<License> = collect(licenses: impl IntoIterator<Item = License>), licenses,
            Component, [Update, Refuse, Refuse, Refuse, Ignore, Unused], "L", Commas("LICENSES"), "Licences or hierarchical resources, such as matlab:2,power:full";
        /// Adds a component to a heterogeneous job: ranks with `resources` on top of the job's options.
        ///
        /// Components are numbered from 0, and ranks run through them in that order.
        components as component: Vec<Settings> = push(resources: Options), any,
            Job, [Honour, Forbid, Forbid, Forbid, Honour, Honour], "component", Flags, "A component of a heterogeneous job, as flags: '-N 2 --mem 4G'";
        /// Whether options that the back end cannot honour, such as memory on Flux, are ignored
        /// with a warning. By default they are refused.
        ignore_unsupported: bool = set(ignore: bool), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Switch, "Go on without the options that the scheduler lacks";
        /// Sets any other sbatch option by its long name. An empty value makes it a flag.
        sbatch: TextMap = insert_long(name: impl Into<String>, value: impl Into<String>), any,
            Component, [Honour, Refuse, Refuse, Refuse, Ignore, Unused], "", LongOptions, "Any other sbatch option, by its long name";
    }

    "How the job runs" {
        /// Works through ssh on this login node, given as `user@host` or as a host of ssh's configuration.
        ///
        /// The executor's folder and the job's directory are then paths there, and a relative one
        /// starts at the login's home.
        login: String = set(destination: impl Into<String>), destination,
            Job, [Honour, Honour, Honour, Honour, Honour, Forbid];
        /// Sets a variable for the job, on top of the submitter's environment.
        env: TextMap = insert(name: impl Into<String>, value: impl Into<String>), variables,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Pairs, "A variable, on top of your environment";
        /// The job's working directory. The default is the submitter's.
        cwd: PathBuf = set(path: impl Into<PathBuf>), path,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "D chdir", Text("DIR"), "The working directory";
        /// Adds a bash line to run before the job, such as `"module load cuda"`.
        ///
        /// What it exports reaches the job. If it fails, the job fails without starting.
        setup: Vec<String> = push(line: impl Into<String>), shell_lines,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", List("LINE"), "A bash line before the job, such as 'module load cuda'";
        /// Adds a bash line to run after each attempt, however that ended.
        teardown: Vec<String> = push(line: impl Into<String>), shell_lines,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", List("LINE"), "A bash line after each attempt";
        /// A bash script that runs once on each node, before any of its ranks. If it fails, so does the attempt.
        ///
        /// The `NAME=VALUE` lines that it appends to the file `$SENDOFF_ENV` reach the task.
        node_prolog: String = set(script: impl Into<String>), hook,
            Job, [Honour, Honour, Honour, Honour, Honour, Forbid], "", SCRIPT, "Bash to run on each node before its ranks";
        /// A bash script that runs once on each node, after all of its ranks, however they ended.
        ///
        /// `$SENDOFF_ENDING` tells it how.
        node_epilog: String = set(script: impl Into<String>), hook,
            Job, [Honour, Honour, Honour, Honour, Honour, Forbid], "", SCRIPT, "Bash to run on each node after its ranks, however they ended";
        /// Like [`node_prolog`](Self::node_prolog), but after it and once for each rank.
        rank_prolog: String = set(script: impl Into<String>), hook,
            Job, [Honour, Honour, Honour, Honour, Honour, Forbid], "", SCRIPT, "Bash to run before each rank";
        /// Like [`node_epilog`](Self::node_epilog), but before it and once for each rank.
        rank_epilog: String = set(script: impl Into<String>), hook,
            Job, [Honour, Honour, Honour, Honour, Honour, Forbid], "", SCRIPT, "Bash to run after each rank";
        /// How long each prolog and epilog may take before it is killed. The default is 5 minutes.
        hook_timeout: Span = set(limit: Duration), positive,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", TIME, "The limit of each prolog and epilog [default: 5m]";
        /// The words to put before the task or command, such as `["apptainer", "exec", "image.sif"]`.
        ///
        /// The launcher must pass on standard input, and show the job folder at the same path.
        launcher: Vec<String> = collect(words: impl IntoIterator<Item = impl Into<String>>), command,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Words, "Words before the command, such as 'apptainer exec image.sif'";
        /// More arguments for srun, such as `["--cpu-bind=cores"]`.
        srun_args: Vec<String> = collect(words: impl IntoIterator<Item = impl Into<String>>), words,
            Job, [Honour, Refuse, Refuse, Refuse, Ignore, Unused], "", Words, "More arguments for srun";
        /// Whether to do without srun, for a command that calls mpirun or srun itself.
        ///
        /// The command then runs once, however many `nodes` and `tasks_per_node` the job has.
        no_srun: bool = set(no_srun: bool), any,
            Job, [Honour, Unused, Honour, Honour, Unused, Unused], "", Switch, "Do without srun, for a command that calls mpirun or srun";
        /// Whether standard error goes to the log of standard output.
        merge_stderr: bool = set(merge: bool), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Switch, "One log for both streams";
        /// A file that gets a command's standard output too, named by a pattern such as `"%x-%j.out"`.
        ///
        /// As under sbatch, it also gets standard error, unless [`error`](Self::error) is set.
        output: String = set(pattern: impl Into<String>), label,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "o", FILE, "A file that gets the output too, such as %x-%j.out";
        /// Like [`output`](Self::output), for standard error.
        error: String = set(pattern: impl Into<String>), label,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "e", FILE, "A file that gets standard error too";
        /// The file that is a command's standard input, named like [`output`](Self::output).
        input: String = set(pattern: impl Into<String>), label,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "i", FILE, "A file to read as standard input";
        /// Whether each attempt is to `"append"` to `output` and `error`, or to `"truncate"` them.
        ///
        /// By default the first attempt does as the site's sbatch does, and later ones append.
        open_mode: String = set(mode: impl Into<String>), open_mode,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Text("MODE"), "Whether to append to those files, or to truncate them";
        /// Files or folders to copy into the job folder, so that later edits do not reach the job.
        ///
        /// The job finds each by its file name under `$SENDOFF_SNAPSHOT`. A command's argument that
        /// names one of them is pointed at the copy.
        snapshot: Vec<PathBuf> = collect(paths: impl IntoIterator<Item = impl Into<PathBuf>>), paths,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", List("PATH"), "Run a copy of this file or folder, so that later edits do not reach the job";
        /// Whether the job's directory is the [`snapshot`](Self::snapshot)'s copy of it, so that
        /// `python -m` and relative paths use the copy. What the job writes by such a path is there too.
        run_in_snapshot: bool = set(run_in_snapshot: bool), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Switch, "Work in that copy, so that python -m and relative paths use it";
        /// How captures, checkpoints and results are encoded. The default is MessagePack.
        codec: Codec = set(codec: Codec), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", NAME, "The encoding of a closure's values; commands do not use it";
    }

    "Interruptions" {
        /// Declares that the job saves its state when it is told to stop, and resumes from it.
        ///
        /// A closure becomes resumable anyway once it calls `restore`, `checkpoint` or `save`.
        resumable: bool = set(resumable: bool), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Switch, "The command saves in $SENDOFF_DIR when signalled, and resumes from there";
        /// What a resumable command is sent when it should save and exit. The default is TERM.
        stop_signal: Signal = set(signal: Signal), catchable,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Text("SIGNAL"), "What tells it to save and exit; with another than TERM, its processes are shielded from TERM [default: TERM]";
        /// How often `checkpoint` saves while nothing stops the job. The default is 10 minutes.
        checkpoint_interval: Span = set(interval: Duration), positive,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", TIME, "The time between a closure's periodic saves";
        /// How long before its time limit a resumable job is told to stop.
        ///
        /// The default is 90 seconds, or half the limit if that is less.
        warning_lead: Span = set(lead: Duration), positive,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", TIME, "How long before its limit it is signalled [default: 90s]";
        /// How often a resumable job is requeued at its time limit. The default is 3.
        max_timeouts: u32 = set(count: u32), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", Count, "Requeues at the time limit [default: 3]";
        /// How many preemptions and node failures a run survives. By default there is no limit.
        max_requeues: u32 = set(count: u32), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", Count, "Preemptions and node failures that it survives [default: any preemptions, 5 node failures]";
        /// How often a failed attempt is tried again. The default is 0.
        retries: u32 = set(count: u32), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Count, "Further tries after a failure";
        /// After running out of memory, the job tries again with double, up to this.
        ///
        /// It is a limit on [`memory`](Self::memory) or [`memory_per_cpu`](Self::memory_per_cpu), whichever is set.
        max_memory: Memory = set(amount: Memory), size,
            Job, [Honour, Refuse, Honour, Honour, Honour, Unused], "", SIZE, "After running out of memory, try again with double, up to this";
        /// After reaching its [`timeout`](Self::timeout), the job tries again with double, up to this.
        max_timeout: Span = set(limit: Duration), positive,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", TIME, "After reaching its time limit, try again with double, up to this";
        /// Exit codes after which the job is requeued, at most
        /// [`max_exit_requeues`](Self::max_exit_requeues) times.
        requeue_on_exit: Vec<u8> = collect(codes: impl IntoIterator<Item = u8>), exit_codes,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Codes, "Exit codes after which it is requeued";
        /// Like [`requeue_on_exit`](Self::requeue_on_exit), but the job is then held until it is released.
        hold_on_exit: Vec<u8> = collect(codes: impl IntoIterator<Item = u8>), exit_codes,
            Job, [Honour, Honour, Honour, Honour, Honour, Forbid], "", Codes, "Exit codes after which it is requeued and held";
        /// How often a run is requeued for its exit code, held or not. The default is 10.
        max_exit_requeues: u32 = set(count: u32), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Count, "Requeues for those codes [default: 10]";
        /// Starts from another job's last checkpoint. From an array, each item takes the one with its input.
        resume_from: JobId = set(job: impl Into<JobId>), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", OneJob, "Start from what this job saved";
    }

    "Sweeps and pipelines" {
        /// Runs a map's items in this many scheduler jobs, instead of one job for each.
        workers: u32 = set(count: u32), positive,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", Count, "Pack the items into this many scheduler jobs";
        /// How many items each of the [`workers`](Self::workers) runs at once. The default is 1.
        slots: u32 = set(count: u32), positive,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", Count, "Items that each worker runs at once";
        /// How many of a worker's GPUs each of its [`slots`](Self::slots) has to itself.
        ///
        /// If no other option asks for GPUs, each worker asks for as many as its slots need.
        gpus_per_slot: u32 = set(count: u32), positive,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", Count, "GPUs that each of those items has to itself";
        /// The numbers of an array's commands, as sbatch takes them: `"1-10"`, `"1,5,9"` or `"0-90:10%4"`.
        ///
        /// Each command finds its own in `$SENDOFF_INDEX` and `$SLURM_ARRAY_TASK_ID`.
        array: String = set(numbers: impl Into<String>), numbers,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour];
        /// The most scheduler jobs of one map that run at once.
        max_running: u32 = set(count: u32), positive,
            Job, [Honour, Honour, Honour, Honour, Update, Unused], "", Count, "The most scheduler jobs that run at once";
        /// The most scheduler jobs that one map may queue. The default is 10,000.
        max_jobs: u64 = set(count: u64), positive,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", Count, "The most scheduler jobs to queue [default: 10000]";
        /// Adds a job that must complete before this one starts. If it does not, this one fails.
        after: Vec<JobId> = push(job: impl Into<JobId>), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Jobs, "Start once this job has completed; fail if it does not";
        /// Adds a job that must end, in any way, before this one starts.
        after_any: Vec<JobId> = push(job: impl Into<JobId>), any,
            Job, [Honour, Honour, Honour, Honour, Honour, Honour], "", Jobs, "Start once this job has ended in any way";
        /// Takes the job out of the queue, and fails it, if it has not started in this time.
        max_pending: Span = set(limit: Duration), positive,
            Job, [Honour, Honour, Honour, Honour, Honour, Unused], "", TIME, "Fail the job if it has not started in this time";
    }

    "PBS and Grid Engine" {
        /// More arguments for `qsub`, which come after sendoff's own.
        qsub_args: Vec<String> = collect(words: impl IntoIterator<Item = impl Into<String>>), words,
            Job, [Refuse, Refuse, Honour, Honour, Ignore, Unused], "", Words, "More arguments for qsub";
        /// Grid Engine's parallel environment for a job with several CPUs or ranks on one node.
        parallel_environment: String = set(name: impl Into<String>), label,
            Job, [Unused, Unused, Unused, Honour, Unused, Unused], "", NAME, "The site's parallel environment for one node";
        /// The same for a job on several nodes.
        multi_node_environment: String = set(name: impl Into<String>), label,
            Job, [Unused, Unused, Unused, Honour, Unused, Unused], "", NAME, "The site's parallel environment for several nodes";
        /// The site's name for the resource that counts GPUs. On PBS it is `ngpus` by default.
        gpu_resource: String = set(name: impl Into<String>), label,
            Job, [Unused, Unused, Honour, Honour, Unused, Unused], "", NAME, "The site's resource for GPUs [default on PBS: ngpus]";
        /// The site's name for the resource that reserves memory. On PBS it is `mem` by default.
        memory_resource: String = set(name: impl Into<String>), label,
            Job, [Unused, Unused, Honour, Honour, Unused, Unused], "", NAME, "The site's resource for memory [default on PBS: mem]";
    }

    "Slurm's records in Kafka, in a build with the feature `kafka`" {
        /// The Kafka brokers, each as `HOST:PORT`, to which the site's Slurm publishes its job records.
        ///
        /// Whoever waits for the job then hears of changes at once, and asks Slurm less often. It needs
        /// the cargo feature `kafka`, and [`kafka_topics`](Self::kafka_topics). An empty list turns it off.
        kafka_brokers: Vec<String> = collect(brokers: impl IntoIterator<Item = impl Into<String>>), any,
            Job, [Honour, Unused, Unused, Unused, Ignore, Unused], "", Commas("HOST:PORT,..."), "The site's brokers, so that whoever waits hears of changes at once";
        /// The topics that hold those records.
        kafka_topics: Vec<String> = collect(topics: impl IntoIterator<Item = impl Into<String>>), any,
            Job, [Honour, Unused, Unused, Unused, Ignore, Unused], "", Commas("TOPICS"), "The topics that Slurm publishes to";
    }
}
