//! Heterogeneous jobs: components with resources of their own, whose ranks are numbered in turn.

use crate::Settings;

impl Settings {
    pub fn is_heterogeneous(&self) -> bool {
        self.components.as_ref().is_some_and(|components| !components.is_empty())
    }

    /// The complete settings of each component. A plain job counts as one component.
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

    /// How many ranks one attempt has.
    pub fn ranks(&self) -> u32 {
        if self.is_stepless() { 1 } else { self.tasks() }
    }

    /// How many tasks the job has room for. Without srun, its command starts them itself.
    pub fn tasks(&self) -> u32 {
        if self.is_heterogeneous() {
            return self.each_component().iter().map(Self::tasks).fold(0, u32::saturating_add);
        }
        self.nodes.unwrap_or(1).saturating_mul(self.tasks_per_node.unwrap_or(1))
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
        job.check_all().unwrap();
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
            let message = Settings::from(options).check_all().expect_err(words).to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
