//! Heterogeneous jobs: components with resources of their own, whose ranks are numbered in turn.

use sendoff_store::{Result, error};

use crate::Settings;

/// Slurm takes no more.
const MAX_COMPONENTS: usize = 128;

/// What components may differ in. The rest is the whole job's.
const OWN: &[&str] = &[
    "partition",
    "constraint",
    "cpus",
    "memory",
    "memory_per_cpu",
    "memory_per_gpu",
    "gpus",
    "gpus_per_node",
    "gpus_per_task",
    "gpu_type",
    "gres",
    "nodes",
    "tasks_per_node",
    "account",
    "qos",
    "reservation",
    "nodelist",
    "exclude",
    "exclusive",
    "licenses",
    "sbatch",
];

impl Settings {
    pub fn is_heterogeneous(&self) -> bool {
        self.components.as_ref().is_some_and(|components| !components.is_empty())
    }

    /// The whole settings of each component; for a plain job, of the job.
    pub fn each_component(&self) -> Vec<Settings> {
        let shared = Settings { components: None, ..self.clone() };
        if !self.is_heterogeneous() {
            return vec![shared];
        }
        let complete = |(at, own): (usize, &Settings)| {
            let mut settings = shared.clone();
            // The job needs its licences once, not once for each component.
            settings.licenses.take_if(|_| at > 0);
            settings.overlay(own.clone());
            settings
        };
        self.components.iter().flatten().enumerate().map(complete).collect()
    }

    /// The component that `rank` is in, and its settings.
    pub fn component_of(&self, rank: u32) -> (u32, Settings) {
        let mut end = 0_u32;
        let found = (0..).zip(self.each_component()).find(|(_, component)| {
            end = end.saturating_add(component.ranks());
            rank < end
        });
        found.unwrap_or_else(|| (0, self.clone()))
    }

    /// A scheduler would apply `changes` to every component, even one that has a value of its own.
    pub fn validate_update(&self, changes: &Settings) -> Result<()> {
        match changes.names().iter().find(|name| OWN.contains(name)) {
            Some(name) if self.is_heterogeneous() => Err(error::invalid(format!(
                "{name} cannot change in a queued job that has components; cancel it, and restart \
                 it with new ones"
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn validate_components(&self) -> Result<()> {
        let refuse = |why: String| Err(error::invalid(format!("the option components {why}")));
        let components = self.components.as_deref().unwrap_or_default();
        if components.len() > MAX_COMPONENTS {
            return refuse(format!("has more than {MAX_COMPONENTS}; join those that are alike"));
        }
        for (at, component) in components.iter().enumerate() {
            if let Some(name) = component.names().iter().find(|name| !OWN.contains(name)) {
                return refuse(format!(
                    "sets {name} in component {at}, which only the whole job has; set it there"
                ));
            }
        }
        for (name, is_set) in
            [("workers", self.workers.is_some()), ("no_srun", self.no_srun == Some(true))]
        {
            if is_set {
                return refuse(format!("conflicts with {name}; set only one"));
            }
        }
        self.each_component().iter().enumerate().try_for_each(|(at, component)| {
            component.validate().map_err(|why| error::invalid(format!("in component {at}, {why}")))
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::{License, Options, Settings};

    #[test]
    fn a_component_lies_over_the_job() {
        let new = Options::new;
        let job = new().partition("a").cpus(2).license(License::new("solo"));
        let job = job.component(new().nodes(2).tasks_per_node(2)).component(new().cpus(8));
        let job = Settings::from(job);
        job.validate().unwrap();
        assert_eq!(job.ranks(), 5);
        assert_eq!([0, 3, 4].map(|rank| job.component_of(rank).0), [0, 0, 1]);
        assert_eq!(job.component_of(4).1, new().partition("a").cpus(8).into());
    }

    #[test]
    fn each_fault_is_named() {
        let new = Options::new;
        for (options, words) in [
            (new().component(new().retries(1)), "sets retries in component 0"),
            (new().component(new().component(new())), "sets components in"),
            (new().component(new()).component(new().cpus(0)), "in component 1, the option cpus"),
            (new().component(new()).workers(2), "conflicts with workers"),
            ((0..129).fold(new(), |job, _| job.component(new())), "more than 128"),
        ] {
            let message = Settings::from(options).validate().expect_err(words).to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
