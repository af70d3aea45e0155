//! A pool whose hub runs in the agent.
//!
//! The hub ends with its agent. So the client keeps the requests that have no answer, and after a
//! dropped connection gives them to a new hub, where they run as they would after a dead worker.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::{Arc, Condvar, Mutex, PoisonError, mpsc},
    thread,
    time::Duration,
};

use sendoff_pool::{Hub, HubConfig, HubEvent, HubRequest};
use sendoff_store::{IoContext, JobId, Result, id, lock};
use serde_bytes::ByteBuf;

use super::{
    forward::{AgentClient, forward},
    wire::{decode, encode},
};

/// The agent holds a request for events this long while there are none.
const LONG_POLL: Duration = Duration::from_secs(30);

type HostedHub = Arc<(Hub, Mutex<mpsc::Receiver<Vec<HubEvent>>>)>;

/// The agent's hubs, each under an id that its client has made up.
static HUBS: Mutex<BTreeMap<JobId, HostedHub>> = Mutex::new(BTreeMap::new());

forward! {
    OPERATIONS: AgentClient as () =>
    fn start_hub(name: JobId, config: HubConfig) -> () [Files, Rerun] {
        let (sender, events) = mpsc::channel();
        let hub = Hub::start(config, move |events| drop(sender.send(events)))?;
        lock(&HUBS).insert(name, Arc::new((hub, Mutex::new(events))));
        Ok(())
    }
    fn send_to_hub(name: JobId, requests: Vec<ByteBuf>) -> () [Files, Rerun] {
        let hosted = lock(&HUBS).get(&name).cloned();
        hosted.map_or(Ok(()), |hosted| {
            requests.iter().try_for_each(|bytes| decode(bytes).map(|request| hosted.0.send(request)))
        })
    }
    /// The hub's next events, or `None` if this agent does not have the hub.
    fn hub_events(name: JobId) -> Option<Vec<HubEvent>> [HubEvents, Rerun] { Ok(next_events(name)) }
}

fn next_events(name: JobId) -> Option<Vec<HubEvent>> {
    let hosted = lock(&HUBS).get(&name).cloned()?;
    let receiver = lock(&hosted.1);
    let mut events = receiver.recv_timeout(LONG_POLL).unwrap_or_default();
    events.extend(receiver.try_iter().flatten());
    if matches!(events.last(), Some(HubEvent::Closed(_))) {
        lock(&HUBS).remove(&name);
    }
    Some(events)
}

/// Returns once every hub of this agent has cancelled its workers.
pub(crate) fn close_hubs() {
    let hubs = std::mem::take(&mut *lock(&HUBS));
    hubs.values().for_each(|hosted| hosted.0.send(HubRequest::Close));
    hubs.values().for_each(|hosted| lock(&hosted.1).iter().for_each(drop));
}

/// The requests that a new hub would have to be sent.
#[derive(Default)]
struct OpenRequests {
    /// Each map's encoded task, and its number of unfinished calls plus one until it is released.
    maps: BTreeMap<u64, (ByteBuf, usize)>,
    released: BTreeSet<u64>,
    /// Each unfinished call's encoded request, and its map.
    calls: BTreeMap<u64, (ByteBuf, Option<u64>)>,
    cancelled: Vec<u64>,
    statuses: usize,
    is_closing: bool,
}

impl OpenRequests {
    fn add(&mut self, request: &HubRequest, bytes: &ByteBuf) {
        match *request {
            HubRequest::Define(map, _) => drop(self.maps.insert(map, (bytes.clone(), 1))),
            HubRequest::Release(map) => {
                self.released.insert(map);
                self.count_use(Some(map), -1);
            }
            HubRequest::Submit { call, map, .. } => {
                self.count_use(map, 1);
                self.calls.insert(call, (bytes.clone(), map));
            }
            HubRequest::Cancel(ref calls) => self.cancelled.extend(calls),
            HubRequest::Status => self.statuses += 1,
            HubRequest::Close => self.is_closing = true,
        }
    }

    fn count_use(&mut self, map: Option<u64>, change: isize) {
        if let Some(map) = map
            && let Some((_, uses)) = self.maps.get_mut(&map)
        {
            *uses = uses.saturating_add_signed(change);
            if *uses == 0 {
                self.maps.remove(&map);
                self.released.remove(&map);
            }
        }
    }

    fn remove_answered(&mut self, events: &[HubEvent]) {
        for event in events {
            match event {
                HubEvent::Finished(call, _) => {
                    let map = self.calls.remove(call).and_then(|(_, map)| map);
                    self.count_use(map, -1);
                }
                HubEvent::Status(_) => self.statuses = self.statuses.saturating_sub(1),
                _ => {}
            }
        }
        self.cancelled.retain(|call| self.calls.contains_key(call));
    }

    /// They are sent together, so a cancelled call is cancelled again before a worker can take it.
    fn replay(&self) -> Result<Vec<ByteBuf>> {
        let maps = self.maps.values().map(|(bytes, _)| Ok(bytes.clone()));
        let calls = self.calls.values().map(|(bytes, _)| Ok(bytes.clone()));
        let rest = (self.released.iter().map(|map| HubRequest::Release(*map)))
            .chain([HubRequest::Cancel(self.cancelled.clone())])
            .chain((0..self.statuses).map(|_| HubRequest::Status))
            .chain(self.is_closing.then_some(HubRequest::Close));
        maps.chain(calls).chain(rest.map(|request| encode(&request).map(ByteBuf::from))).collect()
    }
}

#[derive(Default)]
struct RelayState {
    /// The hub that `unsent` is for. It is `None` once the pool has closed.
    hub: Option<JobId>,
    unsent: Vec<ByteBuf>,
    open: OpenRequests,
}

/// The client's side: one thread sends the requests, and another receives the events.
pub(crate) struct Relay {
    agent: AgentClient,
    config: HubConfig,
    state: Mutex<RelayState>,
    has_changed: Condvar,
}

impl Relay {
    /// Like [`Hub::start`].
    pub fn start(
        agent: AgentClient,
        config: HubConfig,
        mut emit: impl FnMut(Vec<HubEvent>) + Send + 'static,
    ) -> Result<Arc<Self>> {
        let (state, has_changed) = Default::default();
        let relay = Arc::new(Self { agent, config, state, has_changed });
        let hub = relay.start_hub()?;
        let (sender, receiver) = (relay.clone(), relay.clone());
        let receive = move || {
            if let Err(error) = receiver.receive_all(hub, &mut emit) {
                emit(vec![HubEvent::Closed(Err(error.to_string()))]);
            }
            lock(&receiver.state).hub = None;
            receiver.has_changed.notify_one();
        };
        let named = || thread::Builder::new().name("sendoff-relay".into());
        let started = named().spawn(move || sender.send_all()).and_then(|_| named().spawn(receive));
        started.doing("start", Path::new("the pool")).map(|_| relay)
    }

    pub fn send(&self, request: &HubRequest) {
        // A request is plain data, which always encodes.
        let bytes = ByteBuf::from(encode(request).unwrap_or_default());
        let mut state = lock(&self.state);
        state.open.add(request, &bytes);
        state.unsent.push(bytes);
        self.has_changed.notify_one();
    }

    fn start_hub(&self) -> Result<JobId> {
        let hub = id::generate();
        self.agent.start_hub(hub, self.config.clone())?;
        let mut state = lock(&self.state);
        (state.hub, state.unsent) = (Some(hub), state.open.replay()?);
        self.has_changed.notify_one();
        Ok(hub)
    }

    fn send_all(&self) {
        let is_idle = |state: &mut RelayState| state.hub.is_some() && state.unsent.is_empty();
        loop {
            let waited = self.has_changed.wait_while(lock(&self.state), is_idle);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(hub) = state.hub else { return };
            let requests = std::mem::take(&mut state.unsent);
            drop(state);
            // If these do not arrive, the hub is gone, and `receive_all` starts another.
            let _ = self.agent.send_to_hub(hub, requests);
        }
    }

    fn receive_all(&self, mut hub: JobId, emit: &mut impl FnMut(Vec<HubEvent>)) -> Result<()> {
        loop {
            let Some(events) = self.agent.hub_events(hub)? else {
                hub = self.start_hub()?;
                continue;
            };
            lock(&self.state).open.remove_answered(&events);
            let is_last = matches!(events.last(), Some(HubEvent::Closed(_)));
            emit(events);
            if is_last {
                return Ok(());
            }
        }
    }
}
