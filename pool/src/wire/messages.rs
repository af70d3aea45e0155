//! What a hub, its workers and their task processes say to each other. All are the same build.

use std::{ops::Deref, path::PathBuf, sync::Arc, time::Duration};

use sendoff_store::{Cause, Failure, JobId, TypedError};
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

/// From the hub to a worker. The first three go on to its task processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToWorker {
    /// A map's task, before the first of its calls.
    Define(u64, Blob),
    Forget(u64),
    /// A batch, after the numbers of CPUs and GPUs that each of its calls needs.
    Run((u32, u32), Vec<CallSpec>),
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
    Failed(Box<Failure>, FailureDetail),
    Interrupted(Cause),
}

/// What a failure itself does not say.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FailureDetail {
    /// The last lines of the worker's log.
    pub lines: String,
    pub typed: Option<Box<TypedError>>,
}

/// Who a worker is, and what it has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    /// The hub's number for the request that the worker answers.
    pub worker_id: u64,
    pub job: JobId,
    pub node: String,
    pub log: PathBuf,
    /// All that it has, whether in use or not.
    pub whole: crate::needs::Resources,
    pub time_left: Option<Duration>,
}

#[cfg(test)]
mod tests {
    use sendoff_runner::wire::MAX_FRAME_BYTES;
    use sendoff_store::FrameBuffer;
    use serde::de::DeserializeOwned;

    use super::*;

    /// Damages messages within their frames, and the stream around them.
    fn fuzz_as<T: Serialize + DeserializeOwned>(messages: &[T]) {
        let samples: Vec<_> = messages.iter().map(|it| rmp_serde::to_vec(it).unwrap()).collect();
        // serde reserves up to 1 MiB for a list whose length it is told.
        sendoff_testing::fuzz_bytes(&samples, 2 << 20, |body| {
            let framed = [&(body.len() as u64).to_le_bytes(), body].concat();
            for stream in [&framed[..], &framed[1..], body] {
                let mut frames = FrameBuffer::new(MAX_FRAME_BYTES);
                frames.buffer().extend(stream);
                while let Ok(Some(message)) = frames.pop::<T>() {
                    let mut again = FrameBuffer::new(MAX_FRAME_BYTES);
                    again.push(&message).unwrap();
                    assert!(again.pop::<T>().unwrap().is_some() && again.is_empty());
                }
            }
        });
    }

    #[test]
    fn fuzz_the_orders() {
        let call = CallSpec { id: 7, attempt: 1, map: Some(2), bytes: vec![1, 2, 3].into() };
        let run = ToWorker::Run((1, 1), vec![call; 2]);
        fuzz_as(&[
            run,
            ToWorker::Define(2, vec![9; 40].into()),
            ToWorker::Cancel(7),
            ToWorker::Heartbeat,
        ]);
    }

    #[test]
    fn fuzz_the_reports() {
        let hello = Hello {
            worker_id: 1,
            job: sendoff_store::id::generate(),
            node: "n1".into(),
            log: "/logs/1.log".into(),
            whole: crate::needs::Resources { cpus: 4, gpus: 0, memory: 1 << 33 },
            time_left: Some(std::time::Duration::MAX),
        };
        let failure = Failure::Task { chain: vec!["outer".into(), "inner".into()] };
        fuzz_as(&[
            FromWorker::Hello(hello.into()),
            FromWorker::Ended(7, CallOutcome::Value(vec![1; 20].into()), 300),
            FromWorker::Ended(7, CallOutcome::Failed(failure.into(), Default::default()), 300),
            FromWorker::Stopping(Cause::Preempted),
        ]);
    }
}
