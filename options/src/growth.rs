//! Doubling the memory or the time limit of a job that has run out.

use sendoff_store::{Cause, Ending, Failure, Result};

use crate::{Memory, Settings, Span, refuse};

impl Settings {
    /// The one setting that is doubled after an attempt that ended in this way, if it may be.
    pub fn growth_after(&self, ending: &Ending) -> Option<Settings> {
        let memory = |now: Option<Memory>| {
            let (now, most) = now.zip(self.max_memory).filter(|(now, most)| now < most)?;
            Some(Memory::bytes(now.as_bytes().saturating_mul(2)).min(most))
        };
        let growth = match ending {
            Ending::Failed(Failure::OutOfMemory) => Settings {
                memory: memory(self.memory),
                memory_per_cpu: memory(self.memory_per_cpu),
                ..Settings::default()
            },
            Ending::Interrupted(Cause::TimeLimit) => {
                let (now, most) = self.timeout.zip(self.max_timeout).filter(|it| it.0 < it.1)?;
                let timeout = Some(Span(now.0.saturating_mul(2)).min(most));
                Settings { timeout, ..Settings::default() }
            }
            _ => return None,
        };
        (growth != Settings::default()).then_some(growth)
    }

    /// Whether `max_memory` or `max_timeout` is set.
    pub fn may_grow(&self) -> bool {
        self.max_memory.is_some() || self.max_timeout.is_some()
    }

    /// These settings once they have grown as far as they may.
    pub fn fully_grown(&self) -> Settings {
        let most = |now: Option<Memory>| now.map(|now| self.max_memory.unwrap_or(now).max(now));
        Settings {
            memory: most(self.memory),
            memory_per_cpu: most(self.memory_per_cpu),
            timeout: self.timeout.max(self.max_timeout),
            ..self.clone()
        }
    }

    /// Refuses a limit on what is not set.
    pub(crate) fn check_growth(&self) -> Result<()> {
        if self.max_memory.is_some() && self.memory.or(self.memory_per_cpu).is_none() {
            return refuse("max_memory", "has no amount to double; set memory or memory_per_cpu");
        }
        if self.max_timeout.is_some() && self.timeout.is_none() {
            return refuse("max_timeout", "has no limit to double; set timeout");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Options;

    #[test]
    fn each_doubles_up_to_its_limit_and_only_for_its_own_cause() {
        let hours = |hours: u64| Duration::from_secs(hours * 3600);
        let options = Options::new().memory_per_cpu(Memory::gib(2)).max_memory(Memory::gib(7));
        let first = Settings::from(options.timeout(hours(1)).max_timeout(hours(2)));
        let steps = |ending: Ending| {
            let next = |now: &Settings| {
                let mut next = now.clone();
                now.growth_after(&ending).map(|growth| next.overlay(growth)).map(|()| next)
            };
            let all = std::iter::successors(next(&first), next);
            Vec::from_iter(
                all.map(|it| format!("{} {}", it.memory_per_cpu.unwrap(), it.timeout.unwrap())),
            )
        };
        assert_eq!(steps(Ending::Failed(Failure::OutOfMemory)), ["4G 1h", "7G 1h"]);
        assert_eq!(steps(Ending::Interrupted(Cause::TimeLimit)), ["2G 2h"]);
        assert!(steps(Ending::Interrupted(Cause::Preempted)).is_empty());
    }
}
