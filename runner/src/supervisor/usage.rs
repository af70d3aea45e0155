//! Writing down what a running job uses, for `status`.

use std::time::{Duration, Instant};

use nix::unistd::{SysconfVar, sysconf};
use sendoff_backend::tree;
use sendoff_store::{Stat, files};

use super::state::{Supervisor, UsageMeter};
use crate::child;

/// The pause before a measurement grows with the job's age, between these.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];
const PAUSES_ON_A_SERVER: [Duration; 2] = [Duration::from_secs(15), Duration::from_secs(60)];

impl Supervisor<'_> {
    pub fn write_usage_if_due(&mut self) {
        let UsageMeter { began, last: (then, earlier), pause } = self.meter;
        if !self.is_leader()
            || self.processes.is_empty()
            || then.elapsed() < pause.unwrap_or(PAUSES[0])
        {
            return;
        }
        let [shortest, longest] =
            if self.job.folder.is_shared() { PAUSES_ON_A_SERVER } else { PAUSES };
        if then.elapsed() < shortest {
            return;
        }
        let mut processes = tree::described();
        if self.setup.is_batch_step {
            processes.extend(child::tasks_of_own_steps(
                self.job.item_id(self.setup.unit),
                self.setup.attempt.number,
            ));
        }
        let ticks: u64 = processes.iter().map(|it: &Stat| it.ticks + it.ticks_of_children).sum();
        let per_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100) as f64;
        let cpus = ticks.saturating_sub(earlier) as f64 / per_second / then.elapsed().as_secs_f64();
        let _ = self
            .unit
            .write_usage(&sendoff_job::measured(cpus, tree::resident_bytes_of(&processes)));
        let pause = Some((began.elapsed() / 2).clamp(shortest, longest));
        self.meter = UsageMeter { began, last: (Instant::now(), ticks), pause };
    }

    pub fn remove_usage(&self) {
        if self.meter.pause.is_some() {
            let _ = files::remove(&self.unit.usage());
        }
    }
}
