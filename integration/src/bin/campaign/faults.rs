//! The faults, and how each finds its victim.

use std::{
    collections::HashSet, fmt, process::Command, sync::Mutex, thread::sleep, time::Duration,
};

use anyhow::Result;
use nix::sys::signal::Signal;
use sendoff::JobId;
use sendoff_integration::{until, until_some};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::{self, Daemon, attempt},
    conductor::Submitter,
    ledger::{Ledger, Line, Start},
    plan::{PARTITIONS, Shape},
    shim::Misdeed,
    work::Chore,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fault {
    /// In that one of [`PARTITIONS`].
    Preempt(usize),
    Requeue,
    Cancel,
    Scancel,
    ScancelWhilePreempted,
    KillTask,
    KillSupervisor,
    KillSubmitter,
    KillSlurmd,
    CrashNode,
    RestartController,
    Command(Misdeed),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Preempt(partition) => {
                return write!(f, "preemption in {}", PARTITIONS[*partition]);
            }
            Self::Requeue => "scontrol requeue",
            Self::Cancel => "job.cancel()",
            Self::Scancel => "scancel",
            Self::ScancelWhilePreempted => "scancel during a preemption",
            Self::KillTask => "SIGKILL of a task",
            Self::KillSupervisor => "SIGKILL of a supervisor",
            Self::KillSubmitter => "SIGKILL of the submitter",
            Self::KillSlurmd => "SIGKILL of a slurmd",
            Self::CrashNode => "crash of a node",
            Self::RestartController => "restart of the controller",
            Self::Command(Misdeed::Hang) => "a command hangs",
            Self::Command(Misdeed::Fail) => "a command fails",
            Self::Command(Misdeed::Disown) => "a command works and reports failure",
        })
    }
}

/// A unit that has no outcome, and the Slurm job that it was last known to have.
#[derive(Clone)]
pub struct Target {
    pub unit: usize,
    pub job: JobId,
    pub scheduler_id: Option<String>,
}

/// Who there is to hit.
#[derive(Clone)]
pub struct Victims {
    pub running: Vec<Start>,
    pub unfinished: Vec<Target>,
}

impl Victims {
    pub fn has_one_for(&self, fault: Fault) -> bool {
        self.running.iter().any(|start| fault.can_hit(start))
    }
}

impl Fault {
    fn can_hit(self, start: &Start) -> bool {
        !matches!(self, Self::Preempt(partition) if start.partition != PARTITIONS[partition])
    }
}

pub struct Saboteur<'a> {
    pub ledger: &'a Ledger,
    pub chores: &'a [Chore],
    pub submitter: &'a Submitter,
    /// The nodes whose slurmd is down, and `None` while the controller is.
    pub down: Mutex<HashSet<Option<String>>>,
}

impl Saboteur<'_> {
    /// `false` if it found no victim, or Slurm did not answer, and is to be tried again.
    pub fn inflict(&self, fault: Fault, mut victims: Victims, seed: u64) -> Result<bool> {
        let mut random = fastrand::Rng::with_seed(seed);
        victims.running.retain(|start| fault.can_hit(start));
        let Some(task) = random.choice(&victims.running) else { return Ok(false) };
        let running =
            Target { unit: task.unit, job: task.job, scheduler_id: Some(task.launch.id.clone()) };
        let any = random.choice(&victims.unfinished).filter(|_| random.bool()).unwrap_or(&running);
        let pause = Duration::from_millis(random.u64(..4000));
        let has_hit = match fault {
            Fault::Preempt(_) => preempt(&task.node),
            Fault::Requeue => {
                attempt(&["scontrol", "requeue", "Incomplete", &task.launch.id]).is_some()
            }
            Fault::Cancel => self.cancel(any)?,
            Fault::Scancel => self.scancel(any),
            Fault::ScancelWhilePreempted => {
                preempt(&task.node) && {
                    sleep(pause);
                    self.scancel(&running)
                }
            }
            Fault::KillTask => self.kill(task.pid),
            Fault::KillSupervisor => self.kill(task.supervisor),
            Fault::KillSubmitter => self.submitter.kill_and_rerun(pause)?,
            Fault::KillSlurmd => self.outage(Some(&task.node), Signal::SIGKILL, || sleep(pause))?,
            Fault::CrashNode => self.crash(&task.node, &victims.running, pause)?,
            Fault::RestartController => self.outage(None, Signal::SIGTERM, || sleep(pause))?,
            // It counts when a command takes it up.
            Fault::Command(misdeed) => return misdeed.arm(self.ledger, &mut random).map(|()| true),
        };
        if has_hit {
            self.ledger.write(Line::Fault(fault));
        }
        Ok(has_hit)
    }

    fn kill(&self, pid: u32) -> bool {
        cluster::is_marked(self.ledger, pid) && {
            self.ledger.write(Line::Killing { pid });
            cluster::send(pid, Signal::SIGKILL)
        }
    }

    /// In a process of its own, since a handle here would be a second watcher.
    fn cancel(&self, target: &Target) -> Result<bool> {
        let last = target.scheduler_id.as_deref().and_then(cluster::launch_of);
        self.ledger.write(Line::Cancelling { unit: target.unit });
        let mut cancel: Command = self.submitter.command("cancel")?;
        cancel.arg(target.job.to_string());
        until("the cancel succeeds", || cancel.status().is_ok_and(|status| status.success()));
        self.ledger.write(Line::Cancelled { unit: target.unit, last });
        Ok(true)
    }

    fn scancel(&self, target: &Target) -> bool {
        // A map whose workers are all cancelled has no items left to suffer faults.
        let is_spared =
            |id: &&str| self.chores[target.unit].shape == Shape::Packed && !id.ends_with("_0");
        let id = target.scheduler_id.as_deref().filter(|id| !is_spared(id));
        let Some(last) = id.and_then(cluster::launch_of) else { return false };
        self.ledger.write(Line::Cancelling { unit: target.unit });
        // It exits 0 for a job that is ending already, and only says so if it is verbose.
        let Some(said) = attempt(&["scancel", "--verbose", &last.id]) else { return false };
        let is_taken = !said.contains("error");
        let taken = Line::Scancelled { unit: target.unit, last };
        self.ledger.write(if is_taken { taken } else { Line::ScancelRefused });
        is_taken
    }

    pub fn outage(
        &self,
        node: Option<&str>,
        signal: Signal,
        meanwhile: impl FnOnce(),
    ) -> Result<bool> {
        let name = node.map(String::from);
        if !self.down.lock().unwrap().insert(name.clone()) {
            return Ok(false);
        }
        Daemon(node).stop(signal)?;
        meanwhile();
        Daemon(node).start()?;
        self.down.lock().unwrap().remove(&name);
        Ok(true)
    }

    /// The node is marked down by hand, as the controller would after SlurmdTimeout.
    fn crash(&self, node: &str, running: &[Start], pause: Duration) -> Result<bool> {
        let set = |state: &[&str]| {
            attempt(&[&["scontrol", "update", &format!("NodeName={node}")], state].concat())
        };
        let on_node = running.iter().filter(|start| start.node == node);
        let pids: Vec<u32> = on_node.flat_map(|start| [start.supervisor, start.pid]).collect();
        let has_hit = self.outage(Some(node), Signal::SIGKILL, || {
            // Stopped first, since a node that dies does not report how its tasks ended.
            for &pid in pids.iter().filter(|pid| cluster::is_marked(self.ledger, **pid)) {
                cluster::send(pid, Signal::SIGSTOP);
            }
            until_some("the node is down", || set(&["State=DOWN", "Reason=campaign"]));
            pids.iter().for_each(|pid| _ = self.kill(*pid));
            sleep(pause);
        })?;
        // It may be back by itself, and Slurm then refuses this.
        set(&["State=RESUME"]);
        Ok(has_hit)
    }
}

fn preempt(node: &str) -> bool {
    let job = ["--output=/dev/null", "--chdir=/", "--no-requeue", "--wrap=true"];
    attempt(&[&["sbatch", "-p", "high", "-w", node, "-c", "4"], &job[..]].concat()).is_some()
}
