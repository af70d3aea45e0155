//! The typed API of a pool. The crate `sendoff_pool` does the work.

mod call;
mod config;
mod file;

use std::{fmt, marker::PhantomData, sync::Arc};

use sendoff_backend::Settings;
use sendoff_pool::{
    Blob, Hub, HubClient, HubRequest, MAX_VALUE_BYTES, ResolvedProfile, smallest_covering,
};
use sendoff_runner::Closure;
use sendoff_store::{Label, bail};
use serde::Serialize;

use crate::{Codec, Executor, MapTask, Result, Task, ssh::relay::Relay};

pub use call::{Call, CallFuture, Calls};
pub use config::{PoolConfig, WorkerProfile};
pub use sendoff_pool::{Needs, PoolEvent, PoolEventKind, PoolStatus, ProfileStatus, WorkerStatus};

/// Warm workers that the scheduler provides on demand, for calls that cannot wait in a queue.
///
/// Calls last only as long as this process. For work that must outlive it, use [`Executor::map`].
/// A clone is the same pool, and dropping the last one [closes](Self::close) it.
/// It needs the cargo feature `pool`.
///
/// ```
/// use sendoff::{Executor, Needs, Pool, PoolConfig, WorkerProfile, task};
///
/// sendoff::init();
/// # let folder = tempfile::tempdir()?;
/// let config = PoolConfig::new().profile(WorkerProfile::new("small").cpus(2));
/// let pool = Pool::new(&Executor::local(&folder)?, config)?;
///
/// let (a, b) = (5, 7);
/// assert_eq!(pool.submit(task!([a, b], |_| Ok(a + b)), Needs::new())?.result()?, 12);
///
/// let squares = pool.map(1..=3, task!(|_, n| Ok(n * n)), Needs::new())?;
/// assert_eq!(squares.results().collect::<Result<Vec<i32>, _>>()?, [1, 4, 9]);
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<OpenPool>);

struct OpenPool {
    client: Arc<HubClient>,
    profiles: Vec<ResolvedProfile>,
    codec: Codec,
}

impl Drop for OpenPool {
    fn drop(&mut self) {
        if let Err(error) = self.client.close() {
            sendoff_store::warn!("{error}");
        }
    }
}

impl Pool {
    /// Opens a pool whose workers are jobs of `executor`. None is asked for until a call needs it.
    ///
    /// # Errors
    ///
    /// If a profile is wrong, the folder cannot be written or the address cannot be listened on.
    pub fn new(executor: &Executor, config: PoolConfig) -> Result<Self> {
        let config = config.resolve(executor)?;
        let profiles = config.profiles.clone();
        let client = Arc::new(match executor.target().agent {
            Some(agent) => HubClient::connect(|emit| {
                Relay::start(agent, config, emit).map(|relay| move |request| relay.send(&request))
            }),
            None => HubClient::connect(|emit| {
                Hub::start(config, emit).map(|hub| move |request| hub.send(request))
            }),
        }?);
        let codec = Settings::from(executor.options()).codec.unwrap_or_default();
        Ok(Self(Arc::new(OpenPool { client, profiles, codec })))
    }

    /// Runs a closure on a worker that has what it needs, and asks the scheduler for one if none is free.
    ///
    /// # Errors
    ///
    /// If no profile covers `needs`, the task is over 256 MiB or has a key or a cache, or the pool is closed.
    pub fn submit<R>(&self, task: Task<R>, needs: Needs) -> Result<Call<R>> {
        smallest_covering(&self.0.profiles, &needs)?;
        self.send(None, self.encode(task.into())?, needs)
    }

    /// Runs a closure once for each input, each call with `needs`. The captures go to each worker once.
    ///
    /// # Errors
    ///
    /// As for [`submit`](Self::submit), and if an input does not encode. The calls are then cancelled.
    pub fn map<I: Serialize, R>(
        &self,
        inputs: impl IntoIterator<Item = I>,
        task: MapTask<I, R>,
        needs: Needs,
    ) -> Result<Calls<R>> {
        smallest_covering(&self.0.profiles, &needs)?;
        let (client, label) = (&self.0.client, Label::of::<I>(self.0.codec));
        let (map, mut calls) = (client.number(), Calls(Vec::new()));
        client.send(HubRequest::Define(map, self.encode(task.into())?));
        let sent = inputs.into_iter().try_for_each(|input| {
            let mut bytes = Vec::new();
            label.encode(&input, &mut bytes)?;
            calls.0.push(self.send(Some(map), within_limit("an input", bytes)?, needs.clone())?);
            Ok(())
        });
        client.send(HubRequest::Release(map));
        sent.or_else(|error| calls.cancel().and(Err(error))).map(|()| calls)
    }

    fn encode(&self, closure: Closure) -> Result<Blob> {
        if let Some(key) = &closure.key {
            bail!(
                "the task has the key {key:?}, and a pool keeps nothing to attach to; use an executor"
            );
        }
        if let Some(name) = &closure.cache {
            bail!("the task has the cache {name:?}, and a pool keeps no results; use an executor");
        }
        let mut bytes = Vec::with_capacity(64);
        closure.append_to(&mut bytes, self.0.codec)?;
        within_limit("the task with its captures", bytes)
    }

    fn send<R>(&self, map: Option<u64>, bytes: Blob, needs: Needs) -> Result<Call<R>> {
        let client = self.0.client.clone();
        let id = client.number();
        let answer = client.expect(id)?;
        client.send(HubRequest::Submit { call: id, map, bytes, needs });
        Ok(Call { id, answer, client, codec: self.0.codec, result: PhantomData })
    }

    /// The calls, the workers and what has been asked of the scheduler, with its words if it refused.
    pub fn status(&self) -> Result<PoolStatus> {
        self.0.client.status()
    }

    /// What has happened to the workers, in order: the last 10,000 events.
    pub fn events(&self) -> Vec<PoolEvent> {
        self.0.client.events()
    }

    /// Cancels the calls that have not ended, and the workers' jobs. Results that have come stay readable.
    ///
    /// # Errors
    ///
    /// If a job could not be cancelled. Its worker then leaves when it finds the hub gone.
    pub fn close(&self) -> Result<()> {
        self.0.client.close()
    }
}

fn within_limit(what: &str, bytes: Vec<u8>) -> Result<Blob> {
    if bytes.len() > MAX_VALUE_BYTES {
        let limit = MAX_VALUE_BYTES >> 20;
        bail!(Data, "{what} is over the pool's limit of {limit} MiB; pass a file's path");
    }
    Ok(bytes.into())
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let profiles: Vec<&str> =
            self.0.profiles.iter().map(|one| one.spec.name.as_str()).collect();
        f.debug_struct("Pool").field("profiles", &profiles).finish_non_exhaustive()
    }
}
