//! A pool whose hub runs in the agent.
//!
//! The hub ends with its agent. So the client keeps the requests that have no answer, and after a
//! dropped connection gives them to a new hub, where they run as they would after a dead worker.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::{Arc, Condvar, Mutex, PoisonError, mpsc},
    thread,
    time::Duration,
};

use sendoff_pool::{Hub, HubConfig as Plan, HubEvent as Event, HubRequest as Request};
use sendoff_store::{error::Doing, id, lock};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{
    Errand, Site,
    wire::{decode, encode},
};
use crate::{JobId, Result};

/// How long the agent holds a request for events while there are none.
const LONG_POLL: Duration = Duration::from_secs(30);

/// A hub is named by an id that its client has made up.
#[derive(Serialize, Deserialize)]
pub(crate) enum HubErrand {
    Start(JobId, Box<Plan>),
    Send(JobId, Vec<ByteBuf>),
    /// Gives its next events, or `None` if this agent does not have it.
    Listen(JobId),
}

type Hosted = Arc<(Hub, Mutex<mpsc::Receiver<Vec<Event>>>)>;

/// The agent's side.
#[derive(Default)]
pub(super) struct Hubs(Mutex<HashMap<JobId, Hosted>>);

impl Hubs {
    pub fn run(&self, errand: HubErrand) -> Result<Vec<u8>> {
        let find = |name| lock(&self.0).get(&name).cloned();
        match errand {
            HubErrand::Start(name, plan) => {
                let (tell, told) = mpsc::channel();
                let hub = Hub::start(*plan, move |events| drop(tell.send(events)))?;
                lock(&self.0).insert(name, Arc::new((hub, Mutex::new(told))));
                encode(&())
            }
            HubErrand::Send(name, requests) => {
                if let Some(hosted) = find(name) {
                    requests.iter().try_for_each(|bytes| {
                        decode(bytes).map(|request| hosted.0.send(request))
                    })?;
                }
                encode(&())
            }
            HubErrand::Listen(name) => encode(&find(name).map(|hosted| {
                let told = lock(&hosted.1);
                let first = told.recv_timeout(LONG_POLL).unwrap_or_default();
                let events: Vec<Event> =
                    first.into_iter().chain(told.try_iter().flatten()).collect();
                if matches!(events.last(), Some(Event::Closed(_))) {
                    lock(&self.0).remove(&name);
                }
                events
            })),
        }
    }

    /// Returns once every hub has cancelled its workers.
    pub fn close(&self) {
        let hubs = std::mem::take(&mut *lock(&self.0));
        hubs.values().for_each(|hosted| hosted.0.send(Request::Close));
        hubs.values().for_each(|hosted| lock(&hosted.1).iter().for_each(drop));
    }
}

/// What a new hub would have to be told.
#[derive(Default)]
struct Backlog {
    /// Each map's task, and how many things still need it: its calls, and its being open.
    maps: BTreeMap<u64, (ByteBuf, usize)>,
    released: Vec<u64>,
    calls: BTreeMap<u64, (ByteBuf, Option<u64>)>,
    cancelled: Vec<u64>,
    statuses: usize,
    is_closing: bool,
}

impl Backlog {
    fn note(&mut self, request: &Request, bytes: &ByteBuf) {
        match request {
            Request::Define(map, _) => drop(self.maps.insert(*map, (bytes.clone(), 1))),
            Request::Release(map) => {
                self.released.push(*map);
                self.let_go_of(*map);
            }
            Request::Submit { call, map, .. } => {
                map.and_then(|map| self.maps.get_mut(&map))
                    .into_iter()
                    .for_each(|(_, uses)| *uses += 1);
                self.calls.insert(*call, (bytes.clone(), *map));
            }
            Request::Cancel(calls) => self.cancelled.extend(calls),
            Request::Status => self.statuses += 1,
            Request::Close => self.is_closing = true,
        }
    }

    fn let_go_of(&mut self, map: u64) {
        if let Some((_, uses)) = self.maps.get_mut(&map) {
            *uses -= 1;
            if *uses == 0 {
                self.maps.remove(&map);
                self.released.retain(|released| *released != map);
            }
        }
    }

    fn hear(&mut self, events: &[Event]) {
        for event in events {
            match event {
                Event::Finished(call, _) => {
                    self.calls
                        .remove(call)
                        .and_then(|(_, map)| map)
                        .into_iter()
                        .for_each(|map| self.let_go_of(map));
                }
                Event::Status(_) => self.statuses = self.statuses.saturating_sub(1),
                _ => {}
            }
        }
        self.cancelled.retain(|call| self.calls.contains_key(call));
    }

    /// It is sent as one batch, so a cancelled call is cancelled again before a worker is there for it.
    fn replay(&self) -> Result<Vec<ByteBuf>> {
        let kept = self
            .maps
            .values()
            .map(|(bytes, _)| bytes)
            .chain(self.calls.values().map(|(bytes, _)| bytes));
        let rest = self.released.iter().map(|map| Request::Release(*map));
        let rest = rest.chain([Request::Cancel(self.cancelled.clone())]);
        let rest = rest
            .chain((0..self.statuses).map(|_| Request::Status))
            .chain(self.is_closing.then_some(Request::Close));
        kept.cloned()
            .map(Ok)
            .chain(rest.map(|request| encode(&request).map(ByteBuf::from)))
            .collect()
    }
}

struct State {
    /// The hub that `outbox` is for; `None` once the pool has closed.
    hub: Option<JobId>,
    outbox: Vec<ByteBuf>,
    backlog: Backlog,
}

/// The client's side.
pub(crate) struct Relay {
    site: Site,
    plan: Plan,
    state: Mutex<State>,
    has_mail: Condvar,
}

impl Relay {
    /// Like [`Hub::start`].
    pub fn start(
        site: Site,
        plan: Plan,
        mut tell: impl FnMut(Vec<Event>) + Send + 'static,
    ) -> Result<Arc<Self>> {
        let state =
            Mutex::new(State { hub: None, outbox: Vec::new(), backlog: Backlog::default() });
        let relay = Arc::new(Self { site, plan, state, has_mail: Condvar::new() });
        let hub = relay.start_hub()?;
        let (sender, listener) = (relay.clone(), relay.clone());
        let listen = move || {
            if let Err(error) = listener.listen(hub, &mut tell) {
                tell(vec![Event::Closed(Err(error.to_string()))]);
            }
            lock(&listener.state).hub = None;
            listener.has_mail.notify_one();
        };
        let named = || thread::Builder::new().name("sendoff-relay".into());
        let started = named().spawn(move || sender.deliver()).and_then(|_| named().spawn(listen));
        started.doing("start", Path::new("the pool")).map(|_| relay)
    }

    pub fn send(&self, request: &Request) {
        // A request is plain data, which always encodes.
        let bytes = ByteBuf::from(encode(request).unwrap_or_default());
        let mut state = lock(&self.state);
        state.backlog.note(request, &bytes);
        state.outbox.push(bytes);
        self.has_mail.notify_one();
    }

    fn start_hub(&self) -> Result<JobId> {
        let hub = id::generate();
        self.site.ask::<()>(Errand::Hub(HubErrand::Start(hub, self.plan.clone().into())))?;
        let mut state = lock(&self.state);
        (state.hub, state.outbox) = (Some(hub), state.backlog.replay()?);
        self.has_mail.notify_one();
        Ok(hub)
    }

    fn deliver(&self) {
        loop {
            let waited = self.has_mail.wait_while(lock(&self.state), |state| {
                state.hub.is_some() && state.outbox.is_empty()
            });
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            let (Some(hub), requests) = (state.hub, std::mem::take(&mut state.outbox)) else {
                return;
            };
            drop(state);
            // If these do not arrive the hub is gone, which the listener finds and mends.
            let _ = self.site.ask::<()>(Errand::Hub(HubErrand::Send(hub, requests)));
        }
    }

    fn listen(&self, mut hub: JobId, tell: &mut impl FnMut(Vec<Event>)) -> Result<()> {
        loop {
            let Some(events) =
                self.site.ask::<Option<Vec<Event>>>(Errand::Hub(HubErrand::Listen(hub)))?
            else {
                hub = self.start_hub()?;
                continue;
            };
            lock(&self.state).backlog.hear(&events);
            let is_last = matches!(events.last(), Some(Event::Closed(_)));
            tell(events);
            if is_last {
                return Ok(());
            }
        }
    }
}
