//! What a task's process and its parent say to each other, over a socket that starts as its standard
//! input. The parent is a supervisor or a pool's worker, and is the same build.

use std::{net::TcpListener, path::PathBuf, time::Duration};

use jiff::Timestamp;
use sendoff_backend::{RankInfo, SchedulerId, Settings};
use sendoff_job::{StoredJob, variables};
use sendoff_store::{Attempt, Ending, Failure, JobId, process::host};
use serde::{Deserialize, Serialize};

pub(crate) const TASK_ROLE: &str = "task";

/// The most bytes of one task with its captures, one input or one result, in a pool.
pub const MAX_VALUE_BYTES: usize = 256 << 20;
/// A frame holds one value of the largest size, and the small ones that may share its batch.
pub const MAX_FRAME_BYTES: u64 = MAX_VALUE_BYTES as u64 + (4 << 20);

/// The parent's first message. It travels as JSON, since `Settings` skips its unset fields.
#[derive(Clone, Serialize, Deserialize)]
pub struct TaskSetup {
    pub folder: PathBuf,
    pub job: JobId,
    pub unit: u64,
    pub settings: Settings,
    pub attempt: Attempt,
    pub rank: RankInfo,
    /// Which of a worker's processes this is, and the CPUs that are its share.
    pub slot: u32,
    pub cpus: u32,
    pub is_in_slurm: bool,
    /// True if the scheduler takes the supervisor for the job's batch process.
    pub is_batch_step: bool,
}

impl TaskSetup {
    /// The setup of a task that is started by hand, as one rank on this machine.
    pub(crate) fn alone(job: &StoredJob, unit: u64, settings: Settings, attempt: u32) -> Self {
        let rank =
            RankInfo::alone(SchedulerId { id: String::new(), cluster: None }, host().to_owned());
        Self {
            folder: job.folder.root().into(),
            job: job.spec.id,
            unit,
            cpus: settings.cpus.unwrap_or(1),
            settings,
            attempt: new_attempt(attempt, &rank),
            rank,
            slot: 0,
            is_in_slurm: false,
            is_batch_step: false,
        }
    }

    /// The variables that tell a command or a hook its attempt and its rank.
    pub(crate) fn variables(&self, attempt: u32) -> [(&'static str, String); 4] {
        [
            (variables::ATTEMPT, attempt.to_string()),
            (variables::RANK, self.rank.rank.to_string()),
            (variables::WORLD_SIZE, self.attempt.world_size.to_string()),
            (variables::COMPONENT, self.settings.component_of(self.rank.rank).0.to_string()),
        ]
    }
}

/// The record of an attempt in a unit's first run, which these ranks begin now.
pub(crate) fn new_attempt(number: u32, rank: &RankInfo) -> Attempt {
    let free = TcpListener::bind(("127.0.0.1", 0)).and_then(|listener| listener.local_addr());
    Attempt {
        number,
        run: 1,
        generation: 1,
        submission: 0,
        scheduler_id: rank.id.id.clone(),
        cluster: rank.id.cluster.clone(),
        script: String::new(),
        restarts: rank.restarts,
        hosts: rank.hosts.clone(),
        world_size: rank.world_size,
        rendezvous: (rank.address.clone(), free.map_or(0, |address| address.port())),
        link: None,
        parents: None,
        time: Timestamp::now(),
    }
}

/// A supervisor's later messages. A pool's worker has its own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum ToTask {
    /// Save and end.
    Stop,
    /// The attempt has to end, so a command gets SIGTERM even if it cannot save.
    CutShort,
    /// The batch process has had this signal, which is meant for the command.
    PassOn(i32),
    /// The answer to [`FromTask::AskIfSignalled`].
    Answered(bool),
    TimeLeft(Option<Duration>),
    /// Another rank may have opened a vote.
    Look,
    /// Run the items of this range, under the claim with this number, up to this place.
    Range(usize, u32, usize),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromTask<P = ()> {
    Resumable,
    Saved,
    /// It has opened a vote on a save, which the other ranks have to join.
    Voted,
    /// A command has exited, perhaps of a signal that has not yet reached the job's other processes.
    AskIfSignalled,
    /// A command's output shows that one of its steps has had SIGTERM.
    StepStopped,
    /// The steps that a command has started with srun are to get this signal.
    SignalSteps(i32),
    /// A thread has panicked. If the process then aborts, this is why.
    Panicked(Failure),
    /// The task's error came from a closed connection, so another rank may have failed first.
    ConnectionLost,
    /// A slot has loaded its task, or has nothing more to do in its range.
    Idle,
    /// The process is about to exit. For a slot, `Completed` means that it is between items.
    Ended(Ending),
    /// News of a pool's calls.
    Pool(P),
}
