//! What passes between a pool's client and its hub. It all serialises, since ssh may lie between.

use std::{net::SocketAddr, path::PathBuf};

use sendoff_backend::BackendKind;
use sendoff_store::SentError;
use serde::{Deserialize, Serialize};

use crate::{Blob, Needs, PoolEvent, PoolStatus, ResolvedProfile};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HubConfig {
    pub folder: PathBuf,
    pub backend: BackendKind,
    pub listen: SocketAddr,
    /// The host that workers dial, or `None` for the name of the hub's machine.
    pub advertise: Option<String>,
    pub profiles: Vec<ResolvedProfile>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HubRequest {
    /// A map's task, before its first call.
    Define(u64, Blob),
    /// The map gets no more calls.
    Release(u64),
    /// Answered by one `Finished`. `bytes` is an input of `map`, or else a whole task.
    Submit {
        call: u64,
        map: Option<u64>,
        bytes: Blob,
        needs: Needs,
    },
    Cancel(Vec<u64>),
    /// Answered by one `Status`.
    Status,
    /// Answered by `Closed`.
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HubEvent {
    /// A call's encoded result, or its failure and the error's message.
    Finished(u64, Result<Blob, Box<SentError>>),
    Status(Box<PoolStatus>),
    Happened(Box<PoolEvent>),
    /// The last event, which also answers every request that is still open.
    Closed(Result<(), String>),
}
