//! A scheduler as seen from inside a job: where am I, why was I stopped, queue me again.

use std::time::Duration;

use sendoff_store::{Cause, Result};
use serde::{Deserialize, Serialize};

use crate::SchedulerId;

/// The scheduler job that this process is a rank of. Every call has a deadline of a few seconds.
pub trait Allocation: Send + Sync {
    fn rank_info(&self) -> &RankInfo;

    /// Asks the scheduler what it is doing with this job. A signal never says why it was sent.
    fn ask(&self) -> Result<AllocationStatus>;

    /// The same question, from a job that nothing is stopping and that does not know its limit yet.
    fn ask_for_limit(&self) -> Result<AllocationStatus> {
        self.ask()
    }

    /// The job's time limit, if the scheduler told it at the start.
    fn limit_at_start(&self) -> Option<AllocationStatus> {
        None
    }

    /// How long the scheduler lets the job run past its limit. `Duration::MAX` is for ever.
    fn overtime(&self) -> Result<Duration> {
        Ok(Duration::ZERO)
    }

    /// Has the scheduler run this job again under the same id, if it still runs. `Ok(false)` if it
    /// will not. It leaves a job that is ending alone, with no race, and may still answer `true`.
    fn requeue(&self, hold: bool) -> Result<bool>;

    /// Whether the job, which is being requeued from outside, is then to be held.
    fn holds_successor(&self) -> bool {
        false
    }

    /// Whether the scheduler signalled the ranks, while the job still ran, because one had failed.
    fn was_aborted(&self) -> bool {
        false
    }

    /// Whether the job, which is being requeued, had been cancelled before that.
    fn was_cancelled_first(&self) -> bool {
        false
    }

    /// What the scheduler stops a job with, beside SIGTERM.
    fn more_stop_signals(&self) -> &'static [i32] {
        &[]
    }

    /// Tells it of a stop signal before it is asked why. A handler of its own might not have run by then.
    fn note_stop_signal(&self) {}

    /// A warning that has come since the last call, from a scheduler whose warnings are no signal to the supervisor.
    fn take_warning(&self) -> Option<Warning> {
        None
    }

    /// Whether the scheduler leaves it to the supervisor to pass a user's signal on to the task.
    fn signals_only_the_supervisor(&self) -> bool {
        false
    }

    /// Whether the supervisor is the job's batch process, and the task starts the job's steps.
    ///
    /// The scheduler's notices then go to those steps, and pass the supervisor by.
    fn is_batch_step(&self) -> bool {
        false
    }

    /// Sends a signal to the steps that the task has started.
    fn signal_steps(&self, _signal: i32) -> Result<()> {
        Ok(())
    }

    /// False only if the task has certainly started no step.
    fn may_have_had_steps(&self) -> bool {
        false
    }

    /// The time that the scheduler leaves between SIGTERM and SIGKILL.
    fn kill_wait(&self) -> Duration {
        Duration::from_secs(5)
    }

    /// The CPUs that the scheduler has given this rank, if it says.
    fn cpus(&self) -> Option<u32> {
        None
    }

    /// Whether the scheduler leaves it to the supervisor to hold the job to its memory.
    fn leaves_memory_unwatched(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Warning {
    /// The job is about to be suspended. One that can save does better to leave, and go on elsewhere.
    Suspension,
    /// It is about to be killed, which counts as a stop signal.
    Kill,
}

/// A rank's place in its job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankInfo {
    /// The id that the submission's receipt gives for this slot.
    pub id: SchedulerId,
    /// How often the scheduler has requeued this job.
    pub restarts: u32,
    /// 0 in a plain job.
    pub slot: u64,
    pub rank: u32,
    pub local_rank: u32,
    pub world_size: u32,
    /// How many ranks are on this node.
    pub local_size: u32,
    /// This node's position in `hosts`.
    pub node_rank: u32,
    /// The scheduler's names for the nodes; rank 0 is on the first.
    pub hosts: Vec<String>,
    /// A name or address at which other ranks reach this node.
    pub address: String,
}

impl RankInfo {
    /// The one rank of a plain job that has not been requeued.
    pub fn alone(id: SchedulerId, host: String) -> Self {
        Self {
            id,
            restarts: 0,
            slot: 0,
            rank: 0,
            local_rank: 0,
            world_size: 1,
            local_size: 1,
            node_rank: 0,
            hosts: vec![host],
            address: "127.0.0.1".into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllocationStatus {
    pub state: AllocationState,
    /// The job's time limit and what is left of it, both by the scheduler's clock.
    pub limit: Option<Duration>,
    pub left: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AllocationState {
    /// The scheduler is not stopping the job.
    Running,
    /// The job still runs, but its grace time before a preemption has begun.
    Notice,
    /// The scheduler is ending the job, and will run it again by itself.
    Requeueing(Cause),
    /// The scheduler is ending the job for good.
    Ending(Cause),
    /// The scheduler is ending the job, and it cannot be told whether for a cancel or a preemption.
    /// The job must not be requeued from inside. A watcher decides by the state that it ends in.
    Undecided,
}
