//! What a hub, its workers and their callers say to each other. All are the same build.

use std::{ops::Deref, path::PathBuf, sync::Arc, time::Duration};

use sendoff_store::{Cause, Failure, JobId};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// How often each side shows that it is alive.
pub const HEARTBEAT: Duration = Duration::from_secs(5);
/// After so many beats of its own without a word from the other, a side takes it for dead. Beats
/// are counted, and not seconds, so that a side that was itself paused blames nobody.
pub const SILENT_HEARTBEATS: u32 = 12;

/// Encoded code or data, which is cheap to keep for another attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blob(Arc<Vec<u8>>);

impl From<Vec<u8>> for Blob {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Arc::new(bytes))
    }
}

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        serde_bytes::deserialize::<Vec<u8>, D>(deserializer).map(Self::from)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallSpec {
    pub id: u64,
    pub attempt: u32,
    /// The map whose input `bytes` is. Without one, `bytes` is a whole task.
    pub map: Option<u64>,
    pub bytes: Blob,
}

/// From the hub to a worker. The first three go on to its callers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToWorker {
    /// A map's task, before the first of its calls.
    Define(u64, Blob),
    Forget(u64),
    Run {
        gpus: u32,
        calls: Vec<CallSpec>,
    },
    Cancel(u64),
    Heartbeat,
    /// The worker has no calls, and will get none.
    Dismiss,
    /// The pool has cancelled the worker's job.
    Closed,
}

/// From a worker to the hub.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromWorker {
    Hello(Box<Hello>),
    /// The first call of a batch has ended, after so many microseconds.
    Ended(u64, CallOutcome, u64),
    /// This call and the rest of its batch have not started, and will not.
    Returned(u64),
    /// The worker wants no more calls, for this reason, and waits to be dismissed.
    Draining(String),
    /// The worker's job is being stopped, which is no fault of its calls.
    Stopping(Cause),
    Heartbeat,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CallOutcome {
    Value(Blob),
    /// With the last lines of the worker's log.
    Failed(Box<Failure>, String),
    Interrupted(Cause),
}

/// Who a worker is, and what it has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    /// The hub's number for the request that the worker answers.
    pub worker_id: u64,
    pub job: JobId,
    pub node: String,
    pub log: PathBuf,
    pub cpus: u32,
    pub gpus: u32,
    pub memory: u64,
    pub time_left: Option<Duration>,
}
