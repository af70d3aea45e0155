//! How a handle reaches its job: in this process, or through the agent on a login node.

use std::{
    ops::Range,
    pin::pin,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use sendoff_backend::{Control, Settings};
use sendoff_job::{Batch, Encoded, JobSpec, StoredJob, Waiting, value};
use sendoff_store::Selection;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Counts, Event, Info, JobId, Paths, Result, State, Stream, Value,
    ssh::{self, RemoteJob},
    watcher::{self, Watch},
};

#[derive(Clone)]
pub(crate) enum Link {
    Here(Arc<StoredJob>),
    There(Arc<RemoteJob>),
}

/// Makes each method of `StoredJob` one of `Link`, and a `Call` by which an agent is asked to run it.
macro_rules! calls {
    ($($variant:ident: $changes:literal fn $method:ident($($name:ident: $kind:ty),*) -> $reply:ty;)*) => {
        #[derive(Serialize, Deserialize)]
        pub(crate) enum Call {
            $($variant { $($name: $kind),* },)*
        }

        impl Call {
            /// Whether doing it twice differs from doing it once.
            pub fn changes_something(&self) -> bool {
                match self {
                    $(Self::$variant { .. } => $changes,)*
                }
            }

            pub fn answer(self, core: &Arc<StoredJob>) -> Result<Vec<u8>> {
                match self {
                    $(Self::$variant { $($name),* } => ssh::encode(&core.$method($($name),*)?),)*
                }
            }
        }

        impl Link {$(
            pub fn $method(&self, $($name: $kind),*) -> Result<$reply> {
                match self {
                    Self::Here(core) => core.$method($($name),*),
                    Self::There(job) => job.call(Call::$variant { $($name),* }),
                }
            }
        )*}
    };
}

calls! {
    State: false fn state(item: Option<u64>) -> State;
    Info: false fn info(item: Option<u64>) -> Info;
    Events: false fn events(item: Option<u64>) -> Vec<Event>;
    Counts: false fn counts() -> Counts;
    SchedulerId: false fn scheduler_id(item: u64) -> Option<String>;
    Paths: false fn paths(item: u64) -> Paths;
    ReadLog: false fn read_log(item: u64, stream: Stream, rank: u32, offset: u64) -> serde_bytes::ByteBuf;
    Ranks: false fn ranks(item: u64) -> u32;
    Strides: false fn strides() -> Vec<Range<u64>>;
    FailedItems: false fn failed_items() -> Selection;
    Inputs: false fn inputs(first: u64) -> Vec<Result<Value, ssh::SentError>>;
    Control: true fn control(item: Option<u64>, control: Control) -> ();
    Restart: true fn restart(items: Selection, changes: Box<Settings>) -> Vec<Batch>;
}

impl Link {
    pub fn spec(&self) -> &JobSpec {
        match self {
            Self::Here(core) => &core.spec,
            Self::There(job) => &job.spec,
        }
    }

    /// Restarts the items, and runs them now if the job is an inline one.
    pub fn run_again(&self, items: Selection, changes: Settings) -> Result<()> {
        let batches = self.restart(items, Box::new(changes))?;
        match self {
            Self::Here(job) => {
                batches.iter().try_for_each(|batch| sendoff_runner::inline::run(job, batch))
            }
            Self::There(_) => Ok(()),
        }
    }

    pub fn is_array(&self) -> bool {
        self.spec().shape.is_array()
    }

    pub fn id(&self, item: Option<u64>) -> JobId {
        let id = self.spec().id;
        item.filter(|_| self.is_array()).map_or(id, |index| id.item(index))
    }

    /// One item, or all.
    pub fn items(&self, item: Option<u64>) -> Range<u64> {
        item.map_or(0..self.spec().len, |index| index..index + 1)
    }

    /// For each span, its first item not known to have an outcome, or its end. It does not block.
    pub fn first_unfinished(&self, spans: &[Range<u64>]) -> Result<Vec<u64>> {
        match self {
            Self::Here(core) => core.first_unfinished(spans),
            Self::There(job) => job.first_unfinished(spans),
        }
    }

    /// For a job on a login node, the agent does this while it is being polled.
    pub fn begin_waiting(&self) -> Option<Waiting> {
        match self {
            Self::Here(core) => Some(core.begin_waiting()),
            Self::There(_) => None,
        }
    }

    /// The results of some of the first items, up to one that has no outcome, as `rank` has them.
    pub fn outcomes(&self, items: Range<u64>, rank: u32) -> Vec<Result<Encoded>> {
        match self {
            Self::Here(core) => core.results(items, rank),
            Self::There(job) => job.outcomes(items, rank),
        }
    }

    pub fn decode<R: DeserializeOwned>(&self, item: u64, encoded: Result<Encoded>) -> Result<R> {
        let what = value::Of("result", self.id(Some(item)));
        match encoded? {
            Encoded::Bytes(bytes) => value::decode(&self.spec().result, &bytes[..], &what),
            Encoded::File(file) => value::decode(&file.label, file.body, &what),
        }
    }

    pub fn wait(&self, item: Option<u64>, timeout: Duration) -> Result<Option<State>> {
        let (began, items) = (Instant::now(), self.items(item));
        let finished = || Ok(Some(self.state(item)?).filter(|state| state.is_finished()));
        let mut waiting = None;
        loop {
            let (link, mut left) = (self.clone(), [items.clone()]);
            let mut is_over = move || -> Result<bool> {
                left[0].start = link.first_unfinished(&left)?[0];
                Ok(left[0].is_empty())
            };
            if !is_over()? {
                waiting.get_or_insert_with(|| self.begin_waiting());
                let fault = Arc::new(OnceLock::new());
                let found = fault.clone();
                let watch = pin!(Watch::new(
                    move || is_over().unwrap_or_else(|error| found.set(error).is_ok())
                ));
                if watcher::block_for(watch, timeout.saturating_sub(began.elapsed())).is_none() {
                    // The agent's answer may take longer than a short timeout.
                    let is_unasked = matches!(self, Self::There(job) if job.is_connected());
                    return if is_unasked { finished() } else { Ok(None) };
                }
                fault.get().cloned().map_or(Ok(()), Err)?;
            }
            // It may have been restarted in this very moment.
            if let Some(state) = finished()? {
                return Ok(Some(state));
            }
        }
    }
}
