//! A scheduler as seen from outside a job: submit, query, control.

use std::{ffi::OsString, path::PathBuf, sync::Arc, time::Duration};

use sendoff_options::BackendColumn;
use sendoff_store::{JobId, Result};
use serde::{Deserialize, Serialize};

use crate::{Notifications, Program, SchedulerId, Settings};

/// Drives one scheduler. Every call has a deadline.
pub trait Backend: Send + Sync {
    /// Says what is missing, if this process has no way to submit.
    fn require(&self, _settings: &Settings) -> Result<()> {
        Ok(())
    }

    /// Its column in the table of options, which says what it does with each option.
    fn column(&self) -> BackendColumn;

    /// Refuses a value that this scheduler cannot take, of an option that it honours.
    fn accept_values(&self, settings: &Settings) -> Result<()>;

    /// Refuses, by name, what this scheduler cannot honour, and gives notice of what it ignores.
    fn accept(&self, settings: &Settings) -> Result<()> {
        self.accept_values(settings)?;
        self.column().accept(settings)
    }

    /// The most slots that one submission may have.
    fn max_slots(&self) -> Result<u64>;

    /// An array's elements can have numbers of the user's choice, if all are below this.
    fn element_numbers_end(&self) -> Result<u64> {
        Ok(0)
    }

    /// Whether the site appends to a job's output file, unless the job says otherwise.
    fn appends_to_output(&self) -> Result<bool> {
        Ok(false)
    }

    /// Whether `max_running` holds across all of a map's submissions, and not only within each.
    fn throttles_whole_maps(&self) -> bool {
        false
    }

    fn script_extension(&self) -> &'static str {
        "sh"
    }

    /// The text of the script for a submission.
    fn render(&self, launch: &Launch) -> Result<String>;

    /// Asks whether the scheduler would take the submission, and gives its words. Queues nothing.
    fn check(&self, launch: &Launch) -> Result<String>;

    /// Like [`check`](Self::check), but a queue that is full for now is no refusal.
    fn would_take(&self, launch: &Launch) -> Result<()> {
        self.check(launch).map(drop)
    }

    /// Queues the script, which is already at `launch.script`.
    ///
    /// After an error of the kind `Refused` or `Invalid` nothing is queued. After any other it may be.
    fn submit(&self, launch: &Launch) -> Result<Submitted>;

    /// Looks for a submission whose receipt was lost.
    fn find(&self, launch: &Launch) -> Result<Option<Receipt>>;

    /// One report per job, from a number of calls that does not grow with the jobs.
    ///
    /// Unless `fresh`, a listing up to [`pace`](Self::pace) old may answer, and a job that it lacks
    /// is `Unseen`. An error means that nothing is known.
    fn query(&self, jobs: &[Queued], fresh: bool) -> Result<Vec<Report>>;

    /// Whether the end of a failed job's log shows that the scheduler could not start its ranks,
    /// through no fault of the job.
    fn is_launch_failure(&self, _log: &str) -> bool {
        false
    }

    /// Whether a job's log shows that it was ended in the way that a cancel ends it.
    fn may_have_been_cancelled(&self, _log: &str) -> bool {
        false
    }

    /// Whether the end of a failed job's log shows that the scheduler killed it for its memory.
    fn is_out_of_memory(&self, _log: &str) -> bool {
        false
    }

    /// Whether one submission can follow many jobs, since it has no use for [`Launch::follows`].
    fn joins_successors(&self) -> bool {
        false
    }

    /// Whether a queued job's dependencies can be taken from it.
    fn can_unblock(&self) -> bool {
        false
    }

    /// Whether it can apply `control` at all. With `is_one_element`, that is to one element of an array alone.
    ///
    /// If not, a signal goes through the folder, and an element is replaced by a job of its own.
    fn can_control(&self, _control: &Control, _is_one_element: bool) -> bool {
        true
    }

    /// Whether a job with this status will never run, and yet stays in the queue until it is cancelled.
    fn is_stuck(&self, _status: &Status) -> bool {
        false
    }

    /// The id of one element of an array. A back end that gives no [`Receipt::Array`] has none.
    fn element_id(&self, _array: &SchedulerId, _slot: u64) -> Option<SchedulerId> {
        None
    }

    /// The notifications about `owner`'s jobs, if these settings name a source of them.
    /// `wake` is called when some have come, and when the source fails or recovers.
    fn subscribe(&self, _: &Settings, _owner: u32, _wake: fn()) -> Option<Arc<dyn Notifications>> {
        None
    }

    /// Whether the job will change its state soon, with no notification of that.
    fn changes_unannounced(&self, _status: &Status) -> bool {
        false
    }

    /// The shortest time between two routine queries.
    fn pace(&self) -> Duration;

    /// Applies `control` to each job, in few calls. Cancelling a job that has ended is no error.
    fn control(&self, jobs: &[Queued], control: &Control) -> Result<()>;

    /// For `doctor`: the site's facts that bear on jobs with these settings, under the checks
    /// `scheduler`, `accounting`, `limits` and `preemption`. An error means that it did not answer.
    fn examine(&self, _settings: &Settings) -> Result<Vec<crate::finding::Finding>> {
        Ok(Vec::new())
    }
}

/// One submission: a plain job, or an array whose elements are called slots.
#[derive(Clone, Debug)]
pub struct Launch {
    pub settings: Settings,
    /// Where the script is kept. No two submissions share this path.
    pub script: PathBuf,
    /// An existing folder for what the scheduler, the script and the supervisor print,
    /// in a file `ID.log` for each [`SchedulerId::id`].
    pub log_dir: PathBuf,
    /// `Some(n)` for an array of the slots `0..n`.
    pub slots: Option<u64>,
    /// The slots' numbers in the scheduler, if they are those of the option `array`.
    pub numbers: Option<Vec<u64>>,
    /// What the scheduler shows for a job that has no name.
    pub default_name: Option<String>,
    /// The job, with the index of slot 0's item or worker if it is an array.
    pub first_unit: JobId,
    /// The snapshot.
    pub program: Program,
    /// The role that makes `program` the supervisor, to be started once per rank.
    pub role: Vec<String>,
    /// A shell line that sets `$sendoff_dir` from `$sendoff_slot`: the folder, perhaps not yet made,
    /// whose `stdout.log` and `stderr.log` take what setup and teardown lines print.
    pub locate: String,
    /// The job's whole environment. It may hold secrets, so it is never in the script.
    pub env: Vec<(OsString, OsString)>,
    /// A 0600 file that holds `env` as `NAME=VALUE` entries, each ended by a zero byte.
    pub env_file: PathBuf,
    pub cwd: PathBuf,
    /// Start only once these jobs, or whole arrays, have ended in any way. They may be long gone.
    pub after: Vec<SchedulerId>,
    /// The job whose run this one continues. It goes to the same cluster.
    pub follows: Option<SchedulerId>,
}

impl Launch {
    /// The receipt of a scheduler that gives one id for a whole submission.
    pub(crate) fn receipt(&self, id: SchedulerId) -> Receipt {
        match (self.slots, &self.numbers) {
            (None, _) => Receipt::Jobs(vec![id]),
            (Some(_), None) => Receipt::Array(id),
            (Some(_), Some(numbers)) => Receipt::Numbered(id, numbers.clone()),
        }
    }
}

/// What a scheduler gave for a submission.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Receipt {
    /// An id for each slot; a plain job has one. If the last slots have none, they are not queued.
    Jobs(Vec<SchedulerId>),
    /// One id for all slots. [`Backend::element_id`] gives the id of each.
    Array(SchedulerId),
    /// The same, with the number that each slot has in the scheduler.
    Numbered(SchedulerId, Vec<u64>),
}

impl Receipt {
    /// The fewest ids that stand for the whole submission.
    pub fn all(&self) -> &[SchedulerId] {
        match self {
            Self::Jobs(ids) => ids,
            Self::Array(array) | Self::Numbered(array, _) => std::slice::from_ref(array),
        }
    }
}

#[derive(Debug)]
pub enum Submitted {
    Accepted(Receipt),
    /// A limit on queued jobs is in the way; fewer slots, or the same later, may pass.
    QueueFull(String),
}

/// A job or an element, with what tells it from a stranger that was given the same id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Queued {
    pub id: SchedulerId,
    pub script: std::sync::Arc<std::path::Path>,
    /// The uid that submitted it.
    pub owner: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    Known(Status),
    /// Nothing can be said yet.
    Unseen,
    /// The scheduler answered just now, and does not know the job.
    Gone,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    pub phase: Phase,
    /// The scheduler's own word for the state.
    pub state: String,
    pub reason: Option<String>,
    /// How often the scheduler has requeued the job, if it says.
    pub restarts: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Pending,
    Held,
    /// Starting, running or winding down, or in a state never seen before.
    Active,
    Suspended,
    /// None of its processes runs, and the scheduler will not start it again.
    Ended(End),
}

/// These names are kept in job folders, and in the local queue's log of ended jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    /// The script ended by itself, with this code, or 128 plus the signal that killed it.
    Exited(i32),
    Cancelled,
    TimedOut,
    Preempted,
    NodeFailure,
    OutOfMemory,
    /// A scheduler that cannot requeue has ended it, so that a new job may follow.
    Requeued {
        hold: bool,
    },
    /// The scheduler gave up on starting it.
    NeverStarted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Control {
    Cancel,
    Hold,
    Release,
    /// Stops a running job and queues it again. It never revives one that has ended.
    Requeue {
        hold: bool,
    },
    /// Sends a signal to every process that the supervisor has started, and to the supervisor.
    Signal(i32),
    /// Changes what is set here, all or nothing, in a job that has not started.
    Update(Box<Settings>),
    /// Lets a job that waits start without the jobs in its [`Launch::after`]. A hold stays.
    /// It is for a back end that [can](Backend::can_unblock).
    Unblock,
}
