//! Refusing settings that no scheduler could honour.

use sendoff_store::{Result, error};

use crate::{Memory, Settings, Signal, Span, environment, license, slurm::kafka};

/// sbatch options that sendoff must control, each with what to do instead.
const RESERVED: &[(&str, &str)] = &[
    ("output", "read the job's logs in its folder"),
    ("error", "read the job's logs in its folder, or set merge_stderr"),
    ("open-mode", "remove it: logs are appended to, so that a requeue keeps them"),
    ("array", "submit a map"),
    ("wrap", "submit a command"),
    ("wait", "wait on the job's handle"),
    ("export", "set env"),
    ("export-file", "set env"),
    ("get-user-env", "set env, or add a setup line"),
    ("chdir", "set cwd"),
    ("test-only", "call check"),
    ("requeue", "remove it: it is sent unless no-requeue is given"),
    ("parsable", "remove it"),
    ("quiet", "remove it"),
    ("help", "remove it"),
    ("usage", "remove it"),
    ("version", "remove it"),
];

/// A hook is one argument of bash, and the kernel takes none of 128 KiB.
const MAX_HOOK_BYTES: usize = 64 << 10;

const MEMORY: &[&str] = &["memory", "memory_per_cpu", "memory_per_gpu"];
const GPUS: &[&str] = &["gpus", "gpus_per_node", "gpus_per_task"];

/// sbatch options, each with the typed options that it would fight.
const TYPED: &[(&str, &[&str])] = &[
    ("job-name", &["name"]),
    ("partition", &["partition"]),
    ("constraint", &["constraint"]),
    ("time", &["timeout"]),
    ("cpus-per-task", &["cpus"]),
    ("mem", MEMORY),
    ("mem-per-cpu", MEMORY),
    ("mem-per-gpu", MEMORY),
    ("gpus", GPUS),
    ("gpus-per-node", GPUS),
    ("gpus-per-task", GPUS),
    ("gres", &["gres"]),
    ("nodes", &["nodes"]),
    ("ntasks", &["nodes", "tasks_per_node", "gpus_per_task"]),
    ("ntasks-per-node", &["tasks_per_node"]),
    ("account", &["account"]),
    ("qos", &["qos"]),
    ("reservation", &["reservation"]),
    ("nodelist", &["nodelist"]),
    ("exclude", &["exclude"]),
    ("exclusive", &["exclusive"]),
    ("comment", &["comment"]),
    ("mail-user", &["mail_user"]),
    ("mail-type", &["mail_type"]),
    ("begin", &["begin"]),
    ("hold", &["hold"]),
    ("licenses", &["licenses"]),
    ("dependency", &["after", "after_any"]),
];

/// Options that sendoff looks for by their full name.
const WATCHED: &[&str] = &["no-requeue", "clusters"];

fn refuse(option: &str, why: impl std::fmt::Display) -> Result<()> {
    Err(error::invalid(format!("the option {option} {why}")))
}

fn plain(option: &str, text: &str) -> Result<()> {
    let shell = matches!(option, "setup" | "teardown");
    match text.chars().find(|&c| c.is_control() && !(shell && c == '\t')) {
        Some('\n') if shell => refuse(option, "holds a newline; add each line by itself"),
        Some('\n') => refuse(option, format_args!("holds a newline in {text:?}; remove it")),
        Some(c) => refuse(option, format_args!("holds the control character {c:?}; remove it")),
        None => Ok(()),
    }
}

impl Settings {
    /// Refuses the first wrong value or conflict, by name.
    pub fn validate(&self) -> Result<()> {
        self.validate_values()?;
        kafka::validate(self)?;
        if self.is_heterogeneous() {
            return self.validate_components();
        }
        self.validate_conflicts()
    }

    /// The checks that also hold for a layer that is not complete.
    pub fn validate_values(&self) -> Result<()> {
        self.validate_amounts()?;
        self.validate_text()?;
        self.validate_hooks_and_codes()?;
        license::validate(self.licenses.as_deref().unwrap_or_default())?;
        kafka::validate_values(self)?;
        self.validate_sbatch()
    }

    fn validate_amounts(&self) -> Result<()> {
        let no_time = |span: Option<Span>| span.is_some_and(|span| span.0.is_zero());
        let no_memory = |memory| memory == Some(Memory::bytes(0));
        let zeros = [
            ("timeout", no_time(self.timeout)),
            ("checkpoint_interval", no_time(self.checkpoint_interval)),
            ("warning_lead", no_time(self.warning_lead)),
            ("hook_timeout", no_time(self.hook_timeout)),
            ("max_pending", no_time(self.max_pending)),
            ("memory", no_memory(self.memory)),
            ("memory_per_cpu", no_memory(self.memory_per_cpu)),
            ("memory_per_gpu", no_memory(self.memory_per_gpu)),
            ("cpus", self.cpus == Some(0)),
            ("nodes", self.nodes == Some(0)),
            ("tasks_per_node", self.tasks_per_node == Some(0)),
            ("workers", self.workers == Some(0)),
            ("slots", self.slots == Some(0)),
            ("max_running", self.max_running == Some(0)),
            ("max_jobs", self.max_jobs == Some(0)),
        ];
        if let Some((option, _)) = zeros.into_iter().find(|&(_, zero)| zero) {
            return refuse(
                option,
                "is zero; give more than that, or leave it unset for the default",
            );
        }
        if self.nodes.unwrap_or(1).checked_mul(self.tasks_per_node.unwrap_or(1)).is_none() {
            return refuse("tasks_per_node", "times nodes is too many ranks; ask for fewer");
        }
        match self.stop_signal {
            Some(signal @ (Signal::KILL | Signal::STOP)) => refuse(
                "stop_signal",
                format_args!(
                    "is {signal}, which no program can catch; choose one such as TERM or USR1"
                ),
            ),
            _ => Ok(()),
        }
    }

    fn validate_text(&self) -> Result<()> {
        for (option, text) in [
            ("name", &self.name),
            ("partition", &self.partition),
            ("constraint", &self.constraint),
            ("gpu_type", &self.gpu_type),
            ("gres", &self.gres),
            ("account", &self.account),
            ("qos", &self.qos),
            ("reservation", &self.reservation),
            ("nodelist", &self.nodelist),
            ("exclude", &self.exclude),
            ("comment", &self.comment),
            ("login", &self.login),
            ("mail_user", &self.mail_user),
            ("mail_type", &self.mail_type),
            ("begin", &self.begin),
        ] {
            match text {
                Some(text) if text.trim().is_empty() => {
                    refuse(option, "is empty; leave it unset instead")?
                }
                Some(text) => plain(option, text)?,
                None => {}
            }
        }
        if self.login.as_ref().is_some_and(|login| login.starts_with('-') || login.contains(' ')) {
            return refuse(
                "login",
                "is not one destination; give user@host, and put ssh's options in ~/.ssh/config",
            );
        }
        if self.gpu_type.as_ref().is_some_and(|name| name.contains([':', ','])) {
            return refuse(
                "gpu_type",
                "holds more than a type; give one such as a100, and the count in gpus",
            );
        }
        for (option, words) in [
            ("setup", &self.setup),
            ("teardown", &self.teardown),
            ("launcher", &self.launcher),
            ("srun_args", &self.srun_args),
        ] {
            words.iter().flatten().try_for_each(|word| plain(option, word))?;
        }
        if self.launcher.iter().flatten().next().is_some_and(String::is_empty) {
            return refuse("launcher", "starts with an empty word; start it with a program");
        }
        let copies = self.snapshot.iter().flatten().map(|path| ("snapshot", path));
        for (option, path) in self.cwd.iter().map(|path| ("cwd", path)).chain(copies) {
            match path.to_str() {
                Some("") => refuse(option, "holds an empty path; name a file or folder")?,
                Some(text) => plain(option, text)?,
                None => {
                    refuse(option, format_args!("holds {path:?}, which is not UTF-8; rename it"))?
                }
            }
        }
        self.env.iter().flatten().try_for_each(|(name, value)| environment::validate(name, value))
    }

    fn validate_hooks_and_codes(&self) -> Result<()> {
        for (option, script) in self.hooks() {
            if script.contains('\0') {
                return refuse(option, "holds a zero byte; remove it");
            }
            if script.len() > MAX_HOOK_BYTES {
                return refuse(option, "is longer than 64 KiB; put it in a file, and call that");
            }
        }
        for (option, codes) in
            [("requeue_on_exit", &self.requeue_on_exit), ("hold_on_exit", &self.hold_on_exit)]
        {
            if codes.iter().flatten().any(|&code| code == 0) {
                return refuse(option, "holds 0, which is success; give codes from 1 to 255");
            }
        }
        if self.workers.is_some() && self.hold_on_exit.iter().flatten().next().is_some() {
            return refuse("hold_on_exit", "cannot hold one item of a worker; unset workers");
        }
        Ok(())
    }

    fn validate_sbatch(&self) -> Result<()> {
        let set = self.names();
        for (name, value) in self.sbatch.iter().flatten() {
            let option = &format!("sbatch {name:?}");
            let word =
                name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
            if !word || name.len() < 2 || name.starts_with('-') {
                return refuse(
                    option,
                    "is no long name; give one such as \"nice\", and its value apart",
                );
            }
            plain(option, value)?;
            if let Some((full, cure)) =
                RESERVED.iter().find(|(full, _)| full.starts_with(name.as_str()))
            {
                return refuse(
                    option,
                    format_args!("is --{full}, which sendoff must control; {cure}"),
                );
            }
            // sbatch takes a name for itself before it takes it for an abbreviation.
            let exact = TYPED.iter().any(|(full, _)| full == name);
            let meant =
                |full: &str| if exact { full == name } else { full.starts_with(name.as_str()) };
            let mut rivals =
                TYPED.iter().filter(|(full, _)| meant(full)).flat_map(|(_, typed)| *typed);
            if let Some(typed) = rivals.find(|typed| set.contains(typed)) {
                return refuse(
                    option,
                    format_args!("conflicts with the option {typed}; set only one"),
                );
            }
            let mut known = WATCHED.iter().chain(TYPED.iter().map(|(full, _)| full));
            if let Some(full) = known.find(|&full| full != name && meant(full)) {
                return refuse(option, format_args!("abbreviates --{full}; write it in full"));
            }
        }
        Ok(())
    }

    fn validate_conflicts(&self) -> Result<()> {
        let set = self.names();
        for kinds in [MEMORY, GPUS] {
            let mut given = kinds.iter().filter(|kind| set.contains(kind));
            if let (Some(one), Some(other)) = (given.next(), given.next()) {
                return refuse(one, format_args!("conflicts with {other}; set only one"));
            }
        }
        let gres = self.gres.as_deref().or(self.by_name("gres")).is_some_and(names_gpus);
        if gres && self.counts_gpus() {
            return refuse("gres", "asks for GPUs, and so does a gpus option; set only one");
        }
        if self.gpu_type.is_some() && !self.counts_gpus() {
            return refuse(
                "gpu_type",
                "has no GPUs to describe; set gpus, gpus_per_node or gpus_per_task",
            );
        }
        let named = self.sbatch.iter().flatten().any(|(name, _)| name.starts_with("gpus"));
        if self.memory_per_gpu.is_some() && !(self.counts_gpus() || gres || named) {
            return refuse(
                "memory_per_gpu",
                "has no GPUs to count; ask for some, or set memory instead",
            );
        }
        if self.no_srun == Some(true) && self.ranks() > 1 {
            let cure =
                "for a command that starts its own, give sbatch \"nodes\" and \"ntasks\" by name";
            return refuse(
                "no_srun",
                format_args!("cannot start the ranks of nodes or tasks_per_node; {cure}"),
            );
        }
        if self.no_srun == Some(true)
            && self.srun_args.as_ref().is_some_and(|words| !words.is_empty())
        {
            return refuse("no_srun", "conflicts with srun_args; set only one");
        }
        if self.slots.is_some() && self.workers.is_none() {
            return refuse("slots", "counts the items that a worker runs at once; set workers too");
        }
        if self.workers.is_some() && self.ranks() > 1 {
            return refuse("workers", "runs each item as one rank; unset nodes and tasks_per_node");
        }
        match (self.warning_lead, self.timeout) {
            (Some(lead), Some(limit)) if lead >= limit => refuse(
                "warning_lead",
                format_args!(
                    "is {lead}, which leaves nothing of the timeout of {limit}; make it shorter"
                ),
            ),
            _ => Ok(()),
        }
    }
}

/// Whether a `--gres` value asks for GPUs.
pub(crate) fn names_gpus(gres: &str) -> bool {
    gres.split(',')
        .any(|entry| entry.split([':', '/', '=']).find(|&part| part != "gres") == Some("gpu"))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Options;

    #[test]
    fn each_fault_is_named() {
        let (new, gib, minute) = (Options::new, Memory::gib(1), Duration::from_secs(60));
        for (options, words) in [
            (new().timeout(Duration::ZERO), "timeout is zero"),
            (new().memory(Memory::mib(0)), "memory is zero"),
            (new().nodes(u32::MAX).tasks_per_node(2), "too many ranks"),
            (new().memory(gib).memory_per_cpu(gib), "memory conflicts with memory_per_cpu"),
            (new().gpus(1).gpus_per_node(1), "gpus conflicts with gpus_per_node"),
            (new().gpus(1).gres("tmp:1,gpu:a100:1"), "gres asks for GPUs"),
            (new().gpu_type("a100"), "gpu_type has no GPUs"),
            (new().memory_per_gpu(gib), "memory_per_gpu has no GPUs"),
            (new().no_srun(true).nodes(2), "no_srun cannot"),
            (new().no_srun(true).srun_args(["-l"]), "srun_args"),
            (new().slots(2), "set workers"),
            (new().requeue_on_exit([3, 0]), "requeue_on_exit holds 0"),
            (new().hold_on_exit([3]).workers(2), "cannot hold one item"),
            (new().node_prolog("x".repeat(70_000)), "node_prolog is longer"),
            (new().workers(2).nodes(2), "workers runs"),
            (new().timeout(minute).warning_lead(minute), "warning_lead is 1m"),
            (new().stop_signal(Signal::KILL), "stop_signal is KILL"),
            (new().name("a\n#SBATCH -p high"), "name holds a newline"),
            (new().partition(""), "partition is empty"),
            (new().setup("a\0"), "setup holds the control character"),
            (new().env("A=B", ""), "no variable's name"),
            (new().env("A", "\0"), "zero byte"),
            (new().env("RANDOM", "7"), "RANDOM, which the job's shell"),
            (new().env("A", "x".repeat(128 << 10)), "gives A 128 KiB"),
            (new().env("A".repeat(256), ""), "no variable's name"),
            (new().sbatch("nice=5", ""), "no long name"),
            (new().sbatch("nice", "5\r"), "control character"),
            (new().sbatch("out", "x"), "is --output"),
            (new().sbatch("part", "x").partition("y"), "conflicts with the option partition"),
            (new().sbatch("mem", "0").memory_per_cpu(gib), "memory_per_cpu"),
            (new().sbatch("no-req", ""), "abbreviates --no-requeue"),
        ] {
            let message = Settings::from(options).validate().expect_err(words).to_string();
            assert!(message.contains(words), "{message}");
        }
    }

    #[test]
    fn the_unusual_is_not_refused() {
        let new = Options::new;
        for options in [
            new().name("run(4,2*7)#1 \"é\"").env("A", "two\nlines").setup("a\tb"),
            new().sbatch("mem", "0").sbatch("no-requeue", "").sbatch("wait-all-nodes", "1"),
            new().timeout(Duration::MAX).sbatch("time-min", "5").gres("gpumem:1").gpus(1),
            new().gres("gpu:2").memory_per_gpu(Memory::gib(1)),
            new().no_srun(true).sbatch("nodes", "2").sbatch("ntasks", "8"),
        ] {
            Settings::from(options).validate().unwrap();
        }
    }
}
