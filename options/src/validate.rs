//! The checks that concern several options, and need no knowledge of a scheduler.
//!
//! `sendoff_backend::validate` runs them all, and adds those that do.

use sendoff_store::{Result, err};

use crate::{GPU_COUNTS, MEMORY_AMOUNTS, OPTIONS, OptionScope, Settings, refuse};

/// No scheduler that has components takes more.
const MAX_COMPONENTS: usize = 128;

fn is_per_component(name: &str) -> bool {
    OPTIONS.iter().any(|row| row.name == name && row.scope == OptionScope::Component)
}

impl Settings {
    /// Refuses a wrong value. This also holds for a layer that is not complete, such as a profile.
    pub fn check_values(&self) -> Result<()> {
        self.check_each_value()?;
        if self.nodes.unwrap_or(1).checked_mul(self.tasks_per_node.unwrap_or(1)).is_none() {
            return refuse("tasks_per_node", "times nodes is too many ranks; ask for fewer");
        }
        if self.workers.is_some() && self.hold_on_exit.iter().flatten().next().is_some() {
            return refuse("hold_on_exit", "cannot hold one item of a worker; unset workers");
        }
        Ok(())
    }

    /// Runs `check` on a plain job, or on each component's complete settings.
    pub fn check_each_component(&self, check: impl Fn(&Settings) -> Result<()>) -> Result<()> {
        if !self.is_heterogeneous() {
            return check(self);
        }
        self.each_component().iter().enumerate().try_for_each(|(at, component)| {
            check(component).map_err(|why| err!("in component {at}, {why}"))
        })
    }

    /// Refuses an update of what components may differ in, since a scheduler would change them all.
    pub fn validate_update(&self, changes: &Settings) -> Result<()> {
        match changes.names().into_iter().find(|name| is_per_component(name)) {
            Some(name) if self.is_heterogeneous() => Err(err!(
                "{name} cannot change in a queued job that has components; cancel it, and restart \
                 it with new ones"
            )),
            _ => Ok(()),
        }
    }

    /// Refuses components that no job can have. Their values are checked one by one afterwards.
    pub fn check_components(&self) -> Result<()> {
        let components = self.components.as_deref().unwrap_or_default();
        let misplaced = components.iter().enumerate().find_map(|(at, component)| {
            Some((at, component.names().into_iter().find(|name| !is_per_component(name))?))
        });
        let why = if components.len() > MAX_COMPONENTS {
            format!("has more than {MAX_COMPONENTS}; join those that are alike")
        } else if let Some((at, name)) = misplaced {
            format!("sets {name} in component {at}, which only the whole job has; set it there")
        } else if self.max_memory.is_some() && !components.is_empty() {
            "conflicts with max_memory, which cannot tell whose memory to double; set only one"
                .into()
        } else if self.workers.is_some() && !components.is_empty() {
            "conflicts with workers; set only one".into()
        } else {
            return Ok(());
        };
        refuse("components", why)
    }

    /// Refuses options that contradict each other in a plain job, or in one complete component.
    pub fn check_conflicts(&self) -> Result<()> {
        let set = self.names();
        for kinds in [MEMORY_AMOUNTS, GPU_COUNTS] {
            let mut given = kinds.iter().filter(|kind| set.contains(kind));
            if let (Some(one), Some(other)) = (given.next(), given.next()) {
                return refuse(one, format_args!("conflicts with {other}; set only one"));
            }
        }
        self.check_growth()?;
        if self.gpu_type.is_some() && !self.counts_gpus() && self.gpus_per_slot.is_none() {
            let why = "has no GPUs to describe; set gpus, gpus_per_node or gpus_per_task";
            return refuse("gpu_type", why);
        }
        if self.slots.is_some() && self.workers.is_none() {
            return refuse("slots", "counts the items that a worker runs at once; set workers too");
        }
        if self.workers.is_some() && self.ranks() > 1 {
            return refuse("workers", "runs each item as one rank; unset nodes and tasks_per_node");
        }
        if let Some(each) = self.gpus_per_slot {
            let needed = each.saturating_mul(self.slots.unwrap_or(1));
            let asked = self.gpus.or(self.gpus_per_node).or(self.gpus_per_task);
            if self.workers.is_none() {
                return refuse("gpus_per_slot", "divides a worker's GPUs; set workers, or gpus");
            } else if let Some(asked) = asked.filter(|asked| *asked < needed) {
                let why = format!("needs {needed} GPUs for all slots, and a worker has {asked}");
                return refuse("gpus_per_slot", why + "; ask for more, or for fewer slots");
            }
        }
        if self.run_in_snapshot == Some(true) && self.snapshot.iter().all(Vec::is_empty) {
            return refuse("run_in_snapshot", "has no copy to run in; set snapshot, such as to .");
        }
        if self.error.is_some() && self.merge_stderr == Some(true) {
            return refuse("error", "conflicts with merge_stderr; set only one");
        }
        for (option, pattern) in [("output", &self.output), ("error", &self.error)] {
            let is_shared = |pattern: &String| {
                let plain = pattern.replace(|c: char| c.is_ascii_digit(), "");
                pattern != "/dev/null" && !plain.contains("%t")
            };
            if self.ranks() > 1 && pattern.as_ref().is_some_and(is_shared) {
                return refuse(option, "names one file for several ranks; put %t in it");
            }
        }
        match (self.warning_lead, self.timeout) {
            (Some(lead), Some(limit)) if lead >= limit => {
                let why = format!("is {lead}, which leaves nothing of the timeout of {limit}");
                refuse("warning_lead", why + "; make it shorter")
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Memory, Options, Signal};

    impl Settings {
        pub(crate) fn check_all(&self) -> Result<()> {
            self.check_components()?;
            self.check_each_component(|job| job.check_values().and_then(|()| job.check_conflicts()))
        }
    }

    #[test]
    fn each_fault_is_named() {
        let (new, gib, minute) = (Options::new, Memory::gib(1), Duration::from_secs(60));
        for (options, words) in [
            (new().timeout(Duration::ZERO), "timeout is zero"),
            (new().memory(Memory::mib(0)), "memory is zero"),
            (new().nodes(u32::MAX).tasks_per_node(2), "too many ranks"),
            (new().memory(gib).memory_per_cpu(gib), "memory conflicts with memory_per_cpu"),
            (new().gpus(1).gpus_per_node(1), "gpus conflicts with gpus_per_node"),
            (new().gpu_type("a100"), "gpu_type has no GPUs"),
            (new().slots(2), "set workers"),
            (new().max_memory(gib), "set memory"),
            (new().max_timeout(minute), "set timeout"),
            (new().gpus_per_slot(1), "set workers"),
            (new().workers(1).slots(3).gpus_per_slot(2).gpus(4), "needs 6 GPUs"),
            (new().run_in_snapshot(true), "set snapshot"),
            (new().nodes(2).output("%j.out"), "put %t in it"),
            (new().error("e").merge_stderr(true), "conflicts with merge_stderr"),
            (new().open_mode("keep"), "append or truncate"),
            (new().array("3-1"), "must count upwards"),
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
        ] {
            let message = Settings::from(options).check_all().expect_err(words).to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
